"""The parts of a streamed source that can be read on their own, as passages of a few documents."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from ...data.corpus.blocks import Block
from ...data.corpus.documents import batch_documents
from ...data.corpus.hold_out import HoldOut
from ...data.corpus.sources import SkipCounter, block_rows
from ...trainer_resume.adapters.datasets_reader import DatasetsReader, open_reader
from ...trainer_resume.data.randomness import Noise, derive_seed
from .outages import through_outages


@dataclass(frozen=True)
class Passage:
    """The `number`th of its shard. With `mark`, the shard can be opened right after it."""

    number: int
    documents: list[str]
    mark: Any = None


class Shards(Protocol):
    sizes: list[float]

    def describe(self) -> str:
        """What must stay the same for a saved place to fit."""

    def read(self, index: int, epoch: int, characters: int, number: int, mark: Any) -> Iterator[Passage]:
        """The passages from `number` on, if `mark` is that of the one before it, and otherwise from the first."""


class FileShards:
    """The blocks of local files. Reading one up to a place costs too little to need a mark."""

    def __init__(self, name: str, blocks: list[Block], hold_out: HoldOut | None) -> None:
        self.blocks, self.hold_out, self._skipped = blocks, hold_out, SkipCounter(name, len(blocks))
        self.sizes = [block.size for block in blocks]

    def describe(self) -> str:
        fields = sorted({block.field for block in self.blocks})
        return f"{derive_seed(self.sizes, fields, self.hold_out and self.hold_out.percentage):x}"

    def read(self, index: int, epoch: int, characters: int, number: int, mark: Any) -> Iterator[Passage]:
        texts = (row["text"] for row in block_rows([self.blocks[index]], self._skipped))
        kept = (text for text in texts if self.hold_out is None or not self.hold_out.holds_out(text))
        return (Passage(*each) for each in enumerate(batch_documents(kept, characters)))


class StreamShards:
    """The shards of a `datasets` stream, which are taken to be of one size. A mark spares it the user's own `map`."""

    def __init__(self, texts: Any, seed: int) -> None:
        self.texts, self._noise = texts.with_format(None), Noise(texts, seed)
        self.sizes = [1.0] * texts.num_shards
        self._source = open_reader(self.texts, self._noise, 0)

    def describe(self) -> str:
        return f"{len(self.sizes)} shards of {self._source.describe()}"

    def read(self, index: int, epoch: int, characters: int, number: int, mark: Any) -> Iterator[Passage]:
        def read_after(last: Passage | None) -> Iterator[Passage]:
            start = (number, mark) if last is None else (last.number + 1, last.mark)
            return (each for each in self._read(index, epoch, characters, *start) if each.number >= start[0])

        return through_outages(read_after)

    def _read(self, index: int, epoch: int, characters: int, number: int, mark: Any) -> Iterator[Passage]:
        shard = self.texts.shard(len(self.sizes), index) if len(self.sizes) > 1 else self.texts.with_format(None)
        if is_exact := isinstance(self._source, DatasetsReader):
            from ...trainer_resume.adapters.datasets_steps import resumable_copy

            shard = resumable_copy(shard, self._noise, epoch, index)
        if is_marked := is_exact and mark is not None:
            shard.load_state_dict(mark)
        # Unlike `iter(shard)`, this does not share the rows out among a data loader's workers.
        passages = batch_documents((batch["text"][0] for batch in shard.iter(1)), characters)
        for each, documents in enumerate(passages, number if is_marked else 0):
            yield Passage(each, documents, shard.state_dict() if is_exact else None)
