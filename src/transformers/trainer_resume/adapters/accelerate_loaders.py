"""Puts a `Feed` under the training data loader, leaving accelerate to shard, dispatch and move the batches."""

from typing import Any

from accelerate import PartialState
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader, IterDataPipe, MapDataPipe

from ..feed import Feed, OpenSource
from ..sources import is_stateful


class Filler:
    """
    The first rows of an epoch, with which a dispatcher fills up its last batch.

    A resumed dispatcher would take the first rows that it sees. They are the first thing that it slices, so this
    stands in for its `slice_fn`.
    """

    def __init__(self, dispatcher: Any) -> None:
        self._slice, self._device = dispatcher.slice_fn, dispatcher.state.device
        self.begin()

    def begin(self) -> None:
        self.rows: Any = None
        self._is_first = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        rows = self._slice(*args, **kwargs)
        if self._is_first:
            self._is_first = False
            rows = self.rows = rows if self.rows is None else send_to_device(self.rows, self._device)
        return rows


def _find_state_problem(loader: Any, is_prepared: bool) -> str | None:
    name, dataset = type(loader).__name__, getattr(loader, "dataset", None)
    if not is_stateful(loader):
        return f"`{name}` has no `state_dict` and `load_state_dict`"
    if is_prepared and PartialState().num_processes > 1:
        return f"with several processes, accelerate's state of a `{name}` can be a batch off"
    if hasattr(dataset, "state_dict") and not is_stateful(dataset):
        return f"a `{name}` loses rows of this dataset, which a plain `DataLoader` would resume at once"
    return None


class TrackedLoader:
    """
    Attributes:
        loader: What to iterate over: `feed`, or a copy of `original` that reads from it, or else `original` itself.
        feed (`Feed`, *optional*): Missing if `original` is of a class whose workings we do not know.
        filler (`Filler`, *optional*): For a dispatcher that fills up its last batch.
        is_dispatched (`bool`): Whether the first process reads for all.
        fan_in (`int`): How many of the feed's batches make one of the loader's.
        problem (`str`, *optional*): Why `original`'s own `state_dict` cannot take the place of a missing feed.
    """

    def __init__(
        self, original: Any, seed: int, rank: int, open_source: OpenSource, leave_alone: bool = False
    ) -> None:
        self.loader = original
        self.feed: Feed | None = None
        self.filler: Filler | None = None
        self.is_dispatched, self.fan_in = False, 1
        self.problem: str | None = None
        if leave_alone:
            self.problem = "the loader is left alone"
            return

        is_prepared = type(original) in (DataLoaderShard, DataLoaderDispatcher)
        base = original.base_dataloader if is_prepared else original
        if type(base) is not DataLoader or isinstance(base.dataset, IterDataPipe | MapDataPipe):
            self.problem = _find_state_problem(base, is_prepared)
            return
        self.feed = Feed(base, seed, rank, open_source)
        if not is_prepared:
            self.loader = self.feed
            return
        self.loader = object.__new__(type(original))
        vars(self.loader).update(vars(original), base_dataloader=self.feed)
        if type(original) is DataLoaderDispatcher and original.state.num_processes > 1:
            self.is_dispatched = True
            if not original.split_batches and not getattr(original, "submesh_tp", None):
                self.fan_in = original.state.num_processes
            if not original._drop_last:
                self.filler = self.loader.slice_fn = Filler(original)

    def begin(self, epoch: int) -> None:
        if self.feed is not None:
            self.feed.begin(epoch)
            self.loader.end_of_dataloader = False
        if self.filler is not None:
            self.filler.begin()

    def commit(self, batches: int) -> None:
        if self.feed is not None:
            self.feed.commit(batches * self.fan_in)
