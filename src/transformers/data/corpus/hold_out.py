"""Keep some documents out of training. A hash of the text decides, so all copies of a document fall on one side."""

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from .arguments import CorpusArguments
from .documents import hashed_bytes
from .sources import Split, is_stream, text_features


# In a table of fewer documents, chance could leave a side far short of its share.
_SMALL = 10_000
_INTERLEAVED_SHARDS = 8


def _hashes(table: Any) -> np.ndarray:
    return np.array([zlib.crc32(hashed_bytes(text)) for text in table["text"].to_pylist()], dtype=np.int64)


@dataclass(frozen=True)
class HoldOut:
    """Holds out the documents whose hash is among the lowest `percentage` or is `added`, unless it is `spared`."""

    percentage: float
    added: tuple[int, ...] = ()
    spared: tuple[int, ...] = ()

    @classmethod
    def for_sources(cls, sources: list[Split], percentage: float) -> "HoldOut":
        """A rule that takes just its share of each small table's different documents, and leaves it one to train on."""
        small = [texts for texts in sources if not is_stream(texts) and 0 < len(texts) < _SMALL]
        groups = [np.unique(np.concatenate([_hashes(part) for part in _batches(texts)])) for texts in small]
        if len(small) == len(sources) and all(len(hashes) == 1 for hashes in groups):
            groups = [np.unique(np.concatenate(groups))]
        added, spared = [], []
        for hashes in groups:
            lowest, rest = np.split(hashes, [_count(len(hashes), percentage)])
            added += lowest.tolist()
            spared += [*rest[rest < percentage / 100 * 2**32].tolist(), int(rest[-1])]
        return cls(percentage, tuple(added), tuple(spared))

    def holds_out(self, text: str) -> bool:
        """Of a stream."""
        return zlib.crc32(hashed_bytes(text)) < self.percentage / 100 * 2**32

    def split(self, texts: Split, args: CorpusArguments) -> tuple[Split, Split]:
        """The documents to train on, and those held out, in an order whose start comes from all through `texts`."""
        if is_stream(texts):
            kept, held_out = (
                texts.filter(_is_on_side, input_columns="text", fn_kwargs={"rule": self, "held_out": side})
                for side in (False, True)
            )
            if args.hold_out == "head":
                return kept, held_out
            return kept, held_out.shuffle(seed=0, buffer_size=16, max_buffer_input_shards=_INTERLEAVED_SHARDS)
        if args.hold_out == "head":
            return split_head(texts, self.percentage)
        kept, held_out = (self._side(texts, side, not args.overwrite_cache) for side in (False, True))
        return kept, held_out.shuffle(seed=0) if len(held_out) else held_out

    def _side(self, texts: Any, held_out: bool, uses_cache: bool) -> Any:
        # `filter` would keep an index to each row, through which reading is several times slower.
        side = texts.with_format("arrow").map(
            _rows_on_side,
            fn_kwargs={"rule": self, "held_out": held_out},
            batched=True,
            batch_size=rows_in_a_batch(texts),
            features=text_features(),
            load_from_cache_file=uses_cache,
            desc="Holding out validation text",
        )
        return side.with_format(None)


def rows_in_a_batch(texts: Any) -> int:
    return int(2**20 * len(texts.data) / max(texts.data.nbytes, 1)) + 1


def _batches(texts: Any) -> Any:
    return texts.with_format("arrow").iter(rows_in_a_batch(texts))


def _count(documents: int, percentage: float) -> int:
    return min(max(round(documents * percentage / 100), 1), documents - 1)


def split_head(texts: Any, percentage: float) -> tuple[Split, Split]:
    count = _count(len(texts), percentage)
    return texts.select(range(count, len(texts))), texts.select(range(count))


def _is_on_side(text: str, rule: HoldOut, held_out: bool) -> bool:
    return rule.holds_out(text) == held_out


def _rows_on_side(table: Any, rule: HoldOut, held_out: bool) -> Any:
    hashes = _hashes(table)
    is_held_out = (hashes < rule.percentage / 100 * 2**32) | np.isin(hashes, rule.added)
    return table.filter((is_held_out & ~np.isin(hashes, rule.spared)) == held_out)
