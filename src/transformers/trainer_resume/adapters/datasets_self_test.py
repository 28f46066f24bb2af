"""Tries everything that `datasets_steps.py` assumes of `datasets` on small streams, before a user's stream depends on it."""

import functools
import random
from collections.abc import Iterator
from itertools import islice
from typing import Any

import datasets
import datasets.iterable_dataset as steps
import pyarrow as pa
from datasets.distributed import split_dataset_by_node

from ..data.randomness import Noise, preserved_globals
from ..data.serialization import Frozen
from . import datasets_steps as ours


_STRATEGIES = ("first_exhausted", "all_exhausted", "all_exhausted_without_replacement")
_FEATURES = datasets.Features({"n": datasets.Value("int64")})


def _draw(noise: int) -> int:
    return random.randrange(noise) if noise else 0


class Generator:
    """Named as the builder behind `from_generator`, which would make folders in the cache."""

    def __init__(self, noise: int) -> None:
        self.noise = noise

    def rows(self, shards: list[int]) -> Iterator[tuple[int, dict[str, int]]]:
        for shard in shards:
            yield from ((0, {"n": 10 * shard + row + _draw(self.noise)}) for row in range(3 + shard))


def _tables(shards: list[int]) -> Iterator[tuple[int, pa.Table]]:
    return ((0, pa.table({"n": range(10 * shard, 10 * shard + 7)})) for shard in shards)


def _stream(step: Any) -> Any:
    return datasets.IterableDataset(step, info=datasets.DatasetInfo(features=_FEATURES))


def _streams(noise: int) -> Iterator[Any]:
    def generated(*shards: int) -> Any:
        return _stream(steps.ExamplesIterable(Generator(noise).rows, {"shards": list(shards)}))

    def add(row: dict[str, int]) -> dict[str, int]:
        return {"n": row["n"] + 100 + _draw(noise)}

    def add_to_all(rows: dict[str, list[int]], indices: list[int]) -> dict[str, list[int]]:
        return {"n": [n + index + _draw(noise) for n, index in zip(rows["n"], indices)]}

    yield split_dataset_by_node(generated(0, 1, 2, 3).map(add).shuffle(seed=0, buffer_size=5), 1, 2)
    tables = _stream(steps.ArrowExamplesIterable(_tables, {"shards": [0, 1]})).shuffle(seed=0, buffer_size=5)
    yield tables.map(add_to_all, batched=True, batch_size=3, with_indices=True).repeat(2)
    for strategy in _STRATEGIES:
        yield datasets.interleave_datasets([generated(0), generated(2)], stopping_strategy=strategy)


def _copy(stream: Any) -> Any:
    return ours.resumable_copy(stream, Noise(None, 0), stream.epoch, 0)


def _reads_alike(stream: Any) -> bool:
    """Whether a copy has the stream's rows, and hands it a state that it can load."""
    ours.check_datasets(stream)
    ours.describe(stream)
    stream.set_epoch(1)
    copy = _copy(stream)
    if list(copy) != list(stream) or ours.has_own_start(stream):
        return False
    ours.publish_state(stream, copy.state_dict())
    stream.load_state_dict(stream.state_dict())
    return ours.has_own_start(stream)


def _resumes(stream: Any) -> bool:
    copy, resumed = _copy(stream), _copy(stream)
    rows = iter(copy)
    list(islice(rows, 4))
    resumed.load_state_dict(Frozen(copy.state_dict()).thaw())
    return list(resumed) == list(rows)


@functools.cache
def release_is_known() -> bool:
    """Whether copies yield the rows that `datasets` would, and resume exactly under noise. Another release may raise."""
    with preserved_globals():
        return all(map(_reads_alike, _streams(0))) and all(map(_resumes, _streams(10**9)))
