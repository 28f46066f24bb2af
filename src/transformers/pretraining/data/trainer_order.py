"""
The rows and batches of `--data_order trainer`, which goes through Trainer's own data loader. Only XLA, a few of
Trainer's flags and the runs that began this way need it. All others use lanes.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from ...data.corpus.arguments import CorpusArguments
from ...data.corpus.documents import batch_documents
from ...data.corpus.mixing import SourceShare, mix_streams
from ...data.corpus.rows import shuffle_stream
from ...data.corpus.sampling import sample_documents
from ...data.corpus.sources import Source, Split
from ...data.corpus.tokenizing import DocumentEncoder
from ...data.corpus.transforms import Transform, transform_documents
from ...data.denoising.seeded_collator import SeededCollatorMixin
from ...trainer_resume.data.randomness import derive_seed, preserved_globals, seed_globals
from ..objectives.base import Objective, make_batch
from .run_corpus import TransformingPacker


_CHARACTERS_PER_TOKEN = 4
# Rows are cut from this many passages in turn, so that one long document does not fill a batch.
_LANES = 16
_MEASURED_CHARACTERS = 2**20


def _passages(documents: list[str], characters: int) -> dict[str, list[list[str]]]:
    return {"documents": list(batch_documents(documents, characters))}


def _as_passages(texts: Any, length: int) -> Any:
    size = {"characters": _CHARACTERS_PER_TOKEN * length}
    return texts.map(_passages, fn_kwargs=size, input_columns="text", batched=True, remove_columns=["text"])


def _mixed_passages(sources: list[tuple[Source, SourceShare]], length: int, args: CorpusArguments, seed: int) -> Any:
    """A source whose passages make more tokens is drawn less often, so that the shares are those of the tokens."""
    streams, weights = [], []
    for source, each in sources:
        sample = sample_documents(source.texts, _MEASURED_CHARACTERS)
        passages_a_byte = len(list(batch_documents(sample, _CHARACTERS_PER_TOKEN * length))) / len(
            "".join(sample).encode()
        )
        passages = passages_a_byte * source.text_bytes
        streams.append(shuffle_stream(_as_passages(source.texts, length), args, seed, each.share, passages))
        weights.append(each.share * passages / max(each.tokens, 1))
    return mix_streams(streams, weights, seed)


class TransformedStream(IterableDataset):
    """
    Rows of `length` token ids, under a transform that is too slow to be run twice. Checkpoints hold this class's name.

    A plain stream shuffles finished rows, and a resume packs a batch of text again. This one shuffles passages of
    raw text, each about a row long, and transforms them only as they leave. Its state holds the tokens that have not
    gone into a row yet, so a resume transforms nothing that had been transformed for a trained row.
    """

    def __init__(
        self, passages: Any, transform: Transform, encoder: DocumentEncoder, length: int, limit: int | None, seed: int
    ) -> None:
        self.passages, self.transform, self.encoder = passages, transform, encoder
        self.length, self.limit, self.seed = length, limit, seed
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


class TrainerOrderPacker(TransformingPacker):
    def _rows(self, passages: Any) -> TransformedStream:
        limit = self.args.max_train_samples
        return TransformedStream(passages, self.run.transform, self.encoder, self.length, limit, self.seed)

    def stream(self, texts: Split) -> Any:
        if self.run.transform is None:
            return super().stream(texts)
        return self._rows(shuffle_stream(_as_passages(texts, self.length), self.args, self.seed))

    def mixed_stream(self, used: list[tuple[Source, SourceShare, int | None]]) -> Any:
        if self.run.transform is None:
            return super().mixed_stream(used)
        return self._rows(_mixed_passages([each[:2] for each in used], self.length, self.args, self.seed))


class ObjectiveCollator(SeededCollatorMixin):
    """Corrupts a batch. [`Trainer`] seeds it for each one, from the batch's place in the run."""

    def __init__(self, objective: Objective) -> None:
        self.objective, self.seed = objective, None

    def __call__(self, rows: Sequence[Any]) -> dict[str, torch.Tensor]:
        return make_batch(self.objective, rows, self.get_generator())
