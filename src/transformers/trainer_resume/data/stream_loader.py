"""The stand-in for torch's data loader that reads iterable datasets too, and keeps the state of each worker."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from accelerate.data_loader import IterableDatasetShard
from torch.utils.data import IterableDataset

from ..adapters.accelerate_wrappers import is_dispatched
from .loader_tracker import unprepared
from .position import Batching
from .randomness import GLOBALS, Noise, Origin
from .seeded_batches import LoadedBatch
from .seeded_loader import SeededLoader
from .serialization import Channel, Frozen, Unsaveable, encode
from .stream_batches import StreamBatches
from .stream_reader import StreamReader


OpenReader = Callable[[Any, Noise, int | None], StreamReader]


class StreamLoader(SeededLoader):
    """A `SeededLoader` that takes an iterable dataset too, and reads it by what `open_reader` makes of it."""

    def __init__(self, loader: Any, seed: int, rank: int, open_reader: OpenReader = StreamReader) -> None:
        plain = unprepared(loader)
        self._open_reader = open_reader
        self._is_shared = isinstance(plain.dataset, IterableDatasetShard)
        self._states: dict[int, tuple[Frozen | str | None, bool]] = {}
        self._ran_out = self._is_restored = False
        self.reader: StreamReader | None = None
        super().__init__(loader, seed, rank)
        if isinstance(plain.dataset, IterableDataset):
            self.reader = open_reader(self._rows(), self._noises["rows"], None if self._is_shared else rank)
            self._batches = StreamBatches(plain, self.reader, self._noises["collator"], rank)

    @staticmethod
    def _can_follow(loader: Any) -> bool:
        return not is_dispatched(loader)

    def _rows(self) -> Any:
        return super()._rows().dataset if self._is_shared else super()._rows()

    def _salts(self, origin: Origin) -> list[Any]:
        if not self._is_shared:
            return super()._salts(origin)
        # Processes that take turns at the same rows must draw alike, whatever their seeds.
        return [(origin.shifts or {}).get(name) for name in GLOBALS]

    def settings(self) -> Batching:
        if self.reader is None:
            return {}
        return {
            "workers": self._plain.num_workers,
            "is_dispatched": self.is_dispatched,
            "dataset": self.reader.describe(),
        }

    def begin(self, epoch: int) -> None:
        super().begin(epoch)
        self._states = {worker: (state, False) for worker, (state, _) in self._states.items() if self._ran_out}
        self._turn, self._ran_out = 0, False

    def commit(self, batches: int) -> None:
        if self.reader is not None:
            for loaded in islice(self._pending, batches):
                earlier = self._states.get(loaded.worker, (None, False))[0]
                self._states[loaded.worker] = (loaded.state or earlier, loaded.is_last)
                self._turn = (loaded.worker + 1) % max(1, self._plain.num_workers)
        super().commit(batches)

    def state(self) -> dict[str, Any]:
        state = {**super().state(), "ran_out": self._ran_out and not self._pending, "turn": self._turn}
        problem = next((each for each, _ in self._states.values() if isinstance(each, str)), None)
        try:
            return {**state, "problem": problem, "workers": encode({} if problem else self._states)}
        except Unsaveable as error:
            return {**state, "problem": str(error), "workers": {}}

    def restore_workers(self, state: dict[str, Any]) -> None:
        if "workers" in state:
            self._states, self._turn, self._ran_out = dict(state["workers"]), state["turn"], state["ran_out"]
            self._is_restored = True

    def _start_after(self, batches: int, state: dict[str, Any]) -> bool:
        if self.reader is None:
            return super()._start_after(batches, state)
        self.restore_workers(state)
        return "workers" in state

    def regrouped(self, state: dict[str, Any]) -> dict[str, Any]:
        return {**state, "next_batch": None} if state.get("workers") else {}

    def close(self) -> None:
        super().close()
        if self.reader is not None:
            self.reader.close()

    def _start(self) -> Iterator[LoadedBatch]:
        if self.reader is None:
            return self._receive(super()._start())
        if self._is_restored:
            self._batches.saved = (dict(self._states), self._turn)
        elif (old := self.reader).is_outdated():
            self.reader = self._batches.reader = self._open_reader(old.dataset, old.noise, old.rank)
        self._batches.epoch.fill_(self._epoch)
        batches = super()._start()
        self._batches.saved, self._is_restored = ({}, 0), False
        return self._receive(batches)

    def _receive(self, batches: Iterator[LoadedBatch | None]) -> Iterator[LoadedBatch]:
        channels = [Channel() for _ in range(max(1, self._plain.num_workers))]
        for loaded in (each for each in batches if each is not None):
            if isinstance(loaded.state, Frozen):
                channels[loaded.worker].receive(loaded.state)
            yield loaded
        self._ran_out = True
