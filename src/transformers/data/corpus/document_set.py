"""A set of documents that takes eight bytes for each, however long they are."""

from collections.abc import Iterable

import numpy as np

from .documents import hashed_bytes


def hash_documents(documents: Iterable[str]) -> np.ndarray:
    from xxhash import xxh3_64_intdigest

    return np.fromiter((xxh3_64_intdigest(hashed_bytes(text)) for text in documents), dtype=np.uint64)


class DocumentSet:
    """Holds the documents that have these `hashes`, which are sorted."""

    def __init__(self, hashes: np.ndarray) -> None:
        self.hashes = hashes

    @classmethod
    def of(cls, documents: Iterable[str]) -> "DocumentSet":
        return cls(np.unique(hash_documents(documents)))

    def holds(self, documents: Iterable[str]) -> np.ndarray:
        hashes = hash_documents(documents)
        return self.hashes.searchsorted(hashes) < self.hashes.searchsorted(hashes, "right")

    def __contains__(self, document: str) -> bool:
        return bool(self.holds([document])[0])
