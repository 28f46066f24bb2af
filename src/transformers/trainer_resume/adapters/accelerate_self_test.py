"""Tries what `DispatchingLoader` and `StreamBatches` assume of accelerate's loaders, before a run depends on it."""

import functools
import json
from collections.abc import Callable, Iterator
from typing import Any

from accelerate import PartialState
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard, IterableDatasetShard
from accelerate.utils import gather_object
from torch.utils.data import IterableDataset

from ..data.loader_tracker import LoaderTracker
from ..data.randomness import preserved_globals
from ..data.serialization import decode
from .accelerate_dispatcher import DispatchingLoader


class _Numbers(IterableDataset):
    def __init__(self, size: int) -> None:
        self.size, self.count = size, 0

    def __iter__(self) -> Iterator[int]:
        while self.count < self.size:
            self.count += 1
            yield self.count

    def state_dict(self) -> int:
        return self.count

    def load_state_dict(self, count: int) -> None:
        self.count = count


def _shard() -> Any:
    return DataLoaderShard(IterableDatasetShard(_Numbers(13), 2, num_processes=2, process_index=1), batch_size=2)


def _dispatcher() -> Any:
    # Three whole batches for each process, and one row that needs filling up.
    return DataLoaderDispatcher(_Numbers(6 * PartialState().num_processes + 1), batch_size=2)


def _resumes(make: Callable[[], Any]) -> bool:
    """All processes read each loader to its end, whatever they find, since a dispatcher's steps are collective."""
    expected = [batch.tolist() for batch in make()]
    first, second = (DispatchingLoader(make(), 0, 0) for _ in range(2))
    batches, ends = [], []
    for batch in first.loader:
        batches.append(batch.tolist())
        ends.append(first.loader.end_of_dataloader)
        first.commit(1)
        if len(batches) == 2:
            second.restore_workers(json.loads(json.dumps(first.state()), object_hook=decode))
            if first.filler is not None and second.filler is not None:
                second.filler.rows = first.filler.rows
    rest = [batch.tolist() for batch in second.loader]
    return batches == expected and ends == [False, False, False, True] and rest == expected[2:]


@functools.cache
def find_problem(kind: type) -> str | None:
    """Why a `StreamLoader` cannot go under loaders of this class, if it is one of accelerate's. All processes must call this."""
    make = {DataLoaderShard: _shard, DataLoaderDispatcher: _dispatcher}.get(kind)
    problem = f"this release of accelerate has a `{kind.__name__}` that Trainer does not know"
    try:
        with preserved_globals():
            return None if make is None or _resumes(make) else problem
    except Exception as error:  # Another release can fail in any way, and training must go on.
        return f"{problem} ({error!r})"


def track_after_self_test(loader: Any, seed: int, **options: Any) -> LoaderTracker:
    """Like `DispatchingLoader.track`, but leaves the loader alone if the installed accelerate works in another way."""
    problem = find_problem(type(loader))  # type: ignore[arg-type]
    if type(loader) is DataLoaderDispatcher:
        problem = next(filter(None, gather_object([problem])), None)
    return LoaderTracker(loader, left_alone=problem) if problem else DispatchingLoader.track(loader, seed, **options)
