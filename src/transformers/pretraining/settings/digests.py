"""Short names for what a run is made from, which are the same at every start."""

import hashlib
import os
from collections.abc import Iterable


_END_BYTES = 4096


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def ends_digest(paths: Iterable[str | os.PathLike]) -> str:
    """From each file's size and both its ends."""
    parts = []
    for path in paths:
        with open(path, "rb") as file:
            size, head = os.path.getsize(path), file.read(_END_BYTES)
            file.seek(max(size - _END_BYTES, 0))
            parts.append(digest(size, head, file.read()))
    return digest(parts)
