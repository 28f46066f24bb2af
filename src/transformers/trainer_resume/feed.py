"""The stand-in for torch's data loader that reads iterable datasets too, and keeps the state of each worker."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from accelerate.data_loader import IterableDatasetShard
from torch.utils.data import DataLoader, IterableDataset

from .batches import Parcel, StreamBatches
from .indexed_feed import IndexedFeed
from .randomness import GLOBALS, Noise, Origin
from .serialization import Channel, Frozen, Unsaveable, encode
from .sources import Source


OpenSource = Callable[[Any, Noise, int | None], Source]


class Feed(IndexedFeed):
    """
    Yields the batches that `loader` would, seeded from their place in the run, and can start in the middle.

    Args:
        loader (`torch.utils.data.DataLoader`):
            The loader to stand in for. It is not changed.
        seed (`int`):
            The run's seed.
        rank (`int`):
            This process's share of the data. Processes that must see the same batches have the same one.
        open_source (`Callable`, *optional*):
            Makes the `Source` of an iterable dataset.
    """

    def __init__(self, loader: DataLoader, seed: int, rank: int, open_source: OpenSource = Source) -> None:
        self._open_source = open_source
        self._is_shared = isinstance(loader.dataset, IterableDatasetShard)
        self._states: dict[int, tuple[Frozen | str | None, bool]] = {}
        self._ran_out = self._is_restored = False
        self.source: Source | None = None
        super().__init__(loader, seed, rank)
        if isinstance(loader.dataset, IterableDataset):
            self.source = open_source(self._rows(), self._noises["rows"], None if self._is_shared else rank)
            self._batches = StreamBatches(loader, self.source, self._noises["collator"], rank)

    def _rows(self) -> Any:
        return super()._rows().dataset if self._is_shared else super()._rows()

    def _salts(self, origin: Origin) -> list[Any]:
        if not self._is_shared:
            return super()._salts(origin)
        # Processes that take turns at the same rows must draw alike, whatever their seeds.
        return [(origin.shifts or {}).get(name) for name in GLOBALS]

    def settings(self, is_dispatched: bool) -> dict[str, Any]:
        if self.source is None:
            return {}
        return {
            "the number of workers": self._loader.num_workers,
            "`dispatch_batches`": is_dispatched,
            "the dataset": self.source.describe(),
        }

    def begin(self, epoch: int) -> None:
        super().begin(epoch)
        self._states = {worker: (state, False) for worker, (state, _) in self._states.items() if self._ran_out}
        self._turn, self._ran_out = 0, False

    def commit(self, batches: int) -> None:
        if self.source is not None:
            for parcel in islice(self._pending, batches):
                earlier = self._states.get(parcel.worker, (None, False))[0]
                self._states[parcel.worker] = (parcel.state or earlier, parcel.is_last)
                self._turn = (parcel.worker + 1) % max(1, self._loader.num_workers)
        super().commit(batches)

    def position(self) -> dict[str, Any]:
        state = {**super().position(), "ran_out": self._ran_out and not self._pending, "turn": self._turn}
        problem = next((each for each, _ in self._states.values() if isinstance(each, str)), None)
        try:
            return {**state, "problem": problem, "workers": encode({} if problem else self._states)}
        except Unsaveable as error:
            return {**state, "problem": str(error), "workers": {}}

    def restore_workers(self, state: dict[str, Any]) -> None:
        """Makes each worker of a stream continue from its saved state."""
        self._states, self._turn, self._ran_out = dict(state["workers"]), state["turn"], state["ran_out"]
        self._is_restored = True

    def seek(self, batches: int, state: dict[str, Any]) -> bool:
        if self.source is None:
            return super().seek(batches, state)
        if "workers" in state:
            self.restore_workers(state)
        return "workers" in state

    def restore_finished(self, state: dict[str, Any]) -> None:
        if "workers" in state:
            self.restore_workers(state)

    def regrouped(self, state: dict[str, Any]) -> dict[str, Any]:
        return {**state, "next_batch": None} if state.get("workers") else {}

    def close(self) -> None:
        super().close()
        if self.source is not None:
            self.source.close()

    def _start(self) -> Iterator[Parcel]:
        if self.source is None:
            return self._receive(super()._start())
        if self._is_restored:
            self._batches.saved = (dict(self._states), self._turn)
        elif (old := self.source).is_outdated():
            self.source = self._batches.source = self._open_source(old.dataset, old.noise, old.rank)
        self._batches.epoch.fill_(self._epoch)
        parcels = super()._start()
        self._batches.saved, self._is_restored = ({}, 0), False
        return self._receive(parcels)

    def _receive(self, parcels: Iterator[Parcel | None]) -> Iterator[Parcel]:
        channels = [Channel() for _ in range(max(1, self._loader.num_workers))]
        for parcel in (each for each in parcels if each is not None):
            if isinstance(parcel.state, Frozen):
                channels[parcel.worker].receive(parcel.state)
            yield parcel
        self._ran_out = True
