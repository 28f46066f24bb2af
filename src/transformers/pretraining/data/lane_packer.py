"""Packs a stream in lanes, so that its rows are the same on any number of processes."""

from functools import partial

import numpy as np

from ...data.corpus.arguments import DEFAULT_SHUFFLE_BUFFER_SIZE
from ...data.corpus.hold_out import HoldOut
from ...data.corpus.mixing import SourceShare
from ...data.corpus.rows import probe_stream
from ...data.corpus.sources import Source, Split
from ...data.corpus.tokenizing import DocumentEncoder
from ...data.corpus.transforms import Transform, transform_documents
from .lanes import LaneRows, LaneSource
from .run_corpus import TransformingPacker
from .shards import FileShards, Shards, StreamShards


def _encode(encoder: DocumentEncoder, transform: Transform | None, documents: list[str]) -> np.ndarray:
    return encoder(documents if transform is None else transform_documents(documents, transform))


class LanePacker(TransformingPacker):
    streams_from_the_start = False

    def _source(self, name: str, texts: Split, parts: list[Source], share: float, limit: int | None) -> LaneSource:
        if self.run.transform is None:
            probe_stream(texts, self.encoder, self.length, name)
        shards: Shards
        if blocks := [block for part in parts for block in part.blocks]:
            percentage = self.corpus.held_out_percentage
            shards = FileShards(name, blocks, HoldOut(percentage) if percentage else None)
        else:
            shards = StreamShards(texts, self.seed)
        return LaneSource(name, shards, share, limit, self.code_of(texts, "train"))

    def _lanes(self, sources: list[LaneSource]) -> LaneRows:
        encode = partial(_encode, self.encoder, self.run.transform)
        buffer = self.args.shuffle_buffer_size or DEFAULT_SHUFFLE_BUFFER_SIZE
        return LaneRows(sources, encode, self.length, self.run.settings.lanes, buffer, self.seed)

    def stream(self, texts: Split) -> LaneRows:
        parts, limit = self.corpus.sources("train"), self.args.max_train_samples
        return self._lanes([self._source(self.corpus.name, texts, parts, 1.0, limit)])

    def mixed_stream(self, used: list[tuple[Source, SourceShare, int | None]]) -> LaneRows:
        return self._lanes(
            [self._source(part.name, part.texts, [part], each.share, limit) for part, each, limit in used]
        )
