"""Puts a `StreamLoader` under any of accelerate's loaders, also one that reads in the first process and dispatches."""

from functools import partial
from typing import Any

from accelerate.utils import send_to_device

from ..data.position import Position
from ..data.serialization import Unsaveable, encode
from ..data.stream_loader import OpenReader, StreamLoader
from .feed_tracker import FeedTracker, is_dispatched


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


class TrackedLoader(FeedTracker):
    """
    A `FeedTracker` for every kind of dataset, which follows a dispatcher too.

    Attributes:
        filler (`Filler`, *optional*): For a dispatcher that fills up its last batch.
    """

    feed: StreamLoader | None

    def __init__(self, original: Any, seed: int, rank: int, open_reader: OpenReader) -> None:
        super().__init__(original, seed, rank, partial(StreamLoader, open_reader=open_reader))
        self.filler: Filler | None = None
        if self.feed is not None and is_dispatched(original):
            self.is_dispatched = True
            if not original.split_batches and not getattr(original, "submesh_tp", None):
                self.fan_in = original.state.num_processes
            if not original._drop_last:
                self.filler = self.loader.slice_fn = Filler(original)

    def _can_follow(self, original: Any) -> bool:
        return True

    def begin(self, epoch: int) -> None:
        super().begin(epoch)
        if self.filler is not None:
            self.filler.begin()

    def state(self) -> dict[str, Any]:
        state = super().state()
        if self.filler is not None and self.filler.rows is not None:
            try:
                state["filler"] = encode(self.filler.rows)
            except Unsaveable as problem:
                state["problem"] = str(problem)
        return state

    def seek(self, saved: Position, is_usable: bool) -> bool:
        if self.filler is not None:
            self.filler.rows = saved.loader.get("filler")
        return super().seek(saved, is_usable)
