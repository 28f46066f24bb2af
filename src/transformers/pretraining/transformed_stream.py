"""Packs a stream under a transform that is too slow to be run twice."""

from collections import deque
from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from ..data.corpus.arguments import CorpusArguments
from ..data.corpus.documents import batch_documents
from ..data.corpus.packing import shuffle_stream
from ..data.corpus.tokenizing import DocumentEncoder
from ..data.corpus.transforms import Transform, transform_documents
from ..trainer_resume.randomness import derive_seed, preserved_globals, seed_globals


_CHARACTERS_PER_TOKEN = 4
# Rows are cut from this many passages in turn, so that one long document does not fill a batch.
_LANES = 16


def _passages(documents: list[str], characters: int) -> dict[str, list[list[str]]]:
    return {"documents": list(batch_documents(documents, characters))}


class TransformedStream(IterableDataset):
    """
    Rows of `length` token ids.

    A plain stream shuffles finished rows, and a resume packs a batch of text again. This one shuffles passages of
    raw text, each about a row long, and transforms them only as they leave. Its state holds the tokens that have not
    gone into a row yet, so a resume transforms nothing that had been transformed for a trained row.
    """

    def __init__(
        self, texts: Any, transform: Transform, encoder: DocumentEncoder, length: int, args: CorpusArguments, seed: int
    ) -> None:
        size = {"characters": _CHARACTERS_PER_TOKEN * length}
        passages = texts.map(_passages, fn_kwargs=size, input_columns="text", batched=True, remove_columns=["text"])
        self.passages = shuffle_stream(passages, args, seed)
        self.transform, self.encoder, self.length, self.seed = transform, encoder, length, seed
        self.limit = args.max_train_samples
        self._lanes: deque[np.ndarray] = deque()
        self._rows = self._passages_read = 0
        self._is_restored = False

    def set_epoch(self, epoch: int) -> None:
        self.passages.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        counts = {"rows": self._rows, "passages_read": self._passages_read}
        return {"passages": self.passages.state_dict(), "lanes": list(self._lanes), **counts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.passages.load_state_dict(state["passages"])
        self._lanes, self._rows, self._passages_read = deque(state["lanes"]), state["rows"], state["passages_read"]
        self._is_restored = True

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        if not self._is_restored:
            self._lanes = deque(np.empty(0, dtype=np.int32) for _ in range(_LANES))
            self._rows = self._passages_read = 0
        self._is_restored = False
        return self._cut(iter(self.passages))

    def _cut(self, passages: Iterator[dict[str, list[str]]]) -> Iterator[dict[str, np.ndarray]]:
        info = get_worker_info()
        worker, workers = (0, 1) if info is None else (info.id, min(info.num_workers, self.passages.num_shards))
        share = count() if self.limit is None else range(worker + self._rows * workers, self.limit, workers)
        for _ in share:
            ids = self._lanes.popleft()
            while len(ids) < self.length:
                if (passage := next(passages, None)) is not None:
                    ids = np.concatenate([ids, self._encode(passage["documents"], worker)])
                elif self._lanes:
                    ids = np.concatenate([ids, self._lanes.popleft()])
                else:
                    return
            self._lanes.append(ids[self.length :])
            self._rows += 1
            yield {"input_ids": ids[: self.length]}

    def _encode(self, documents: list[str], worker: int) -> np.ndarray:
        self._passages_read += 1
        with preserved_globals():
            seed_globals(derive_seed(self.seed, self.passages.epoch, worker, self._passages_read))
            return self.encoder(transform_documents(documents, self.transform))
