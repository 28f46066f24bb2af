"""Follows accelerate's dispatcher, which reads in the first process for all and fills up the epoch's last batch."""

from dataclasses import replace
from typing import Any

from accelerate.utils import send_to_device

from ..data.position import Position
from ..data.serialization import Unsaveable, encode
from ..data.stream_loader import OpenReader, StreamLoader
from ..data.stream_reader import StreamReader
from .accelerate_wrappers import is_dispatched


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


class DispatchingLoader(StreamLoader):
    """
    A `StreamLoader` that can stand in for the loader inside a dispatcher too.

    Attributes:
        fan_in (`int`): How many of its batches make one of the dispatcher's.
        filler (`Filler`, *optional*): For a dispatcher that fills up its last batch.
    """

    def __init__(self, loader: Any, seed: int, rank: int, open_reader: OpenReader = StreamReader) -> None:
        self.fan_in = 1
        self.filler: Filler | None = None
        super().__init__(loader, seed, rank, open_reader)
        if is_dispatched(loader):
            self.is_dispatched = True
            if not loader.split_batches and not getattr(loader, "submesh_tp", None):
                self.fan_in = loader.state.num_processes
            if not loader._drop_last:
                self.filler = self.loader.slice_fn = Filler(loader)

    @staticmethod
    def _can_follow(loader: Any) -> bool:
        return True

    def commit(self, batches: int) -> None:
        super().commit(batches * self.fan_in)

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
        return super().seek(replace(saved, batches=saved.batches * self.fan_in), is_usable)
