"""A stand-in for torch's data loader that knows how far the training loop has come, however far others read ahead."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import count, islice
from typing import Any

import torch
from accelerate.data_loader import IterableDatasetShard
from torch.utils.data import DataLoader, IterableDataset

from ..utils import logging
from .adapters.generator_search import find_generators, follows_seed_convention, is_library_code
from .batches import IndexedBatches, Parcel, StreamBatches
from .randomness import (
    Noise,
    Origin,
    PrivateGlobals,
    derive_seed,
    get_global_states,
    get_state,
    set_global_states,
    set_state,
)
from .serialization import Channel, Frozen, Unsaveable, encode, fingerprint
from .sources import Source


logger = logging.get_logger(__name__)

OpenSource = Callable[[Any, Noise, int | None], Source]
_LOADER_OPTIONS = (
    "num_workers pin_memory pin_memory_device timeout multiprocessing_context generator prefetch_factor "
    "persistent_workers in_order"
).split()


def _unchanged(parcel: Any) -> Any:
    return parcel


def _has_custom_code(sampler: Any) -> bool:
    inner = (getattr(sampler, name, None) for name in ("batch_sampler", "sampler"))
    return sampler is not None and (not is_library_code(type(sampler)) or any(map(_has_custom_code, inner)))


class _Keys:
    """Numbers a sampler's batches, and leaves out those already trained on."""

    def __init__(self, sampler: Any) -> None:
        self.sampler, self.epoch, self.skip = sampler, 0, 0

    def __iter__(self) -> Iterator[tuple[int, int, Any]]:
        return self._keys(zip(count(), iter(self.sampler)), self.epoch, self.skip)

    def _keys(self, numbered: Iterator[tuple[int, Any]], epoch: int, skip: int) -> Iterator[tuple[int, int, Any]]:
        first = next(numbered, None)
        # The library's samplers have drawn all they need by now. A user's may go on, in between the model's dropout.
        private = PrivateGlobals(get_global_states()) if _has_custom_code(self.sampler) else nullcontext()
        with private:
            item = next(islice(numbered, skip - 1, None), None) if skip else first
        while item is not None:
            yield epoch, *item
            with private:
                item = next(numbered, None)


class Feed:
    """
    Yields the batches that `loader` would, seeded from their place in the run, and can start in the middle.

    Args:
        loader (`torch.utils.data.DataLoader`):
            The loader to stand in for. It is not changed.
        seed (`int`):
            The run's seed.
        rank (`int`):
            This process's share of the data. Processes that must see the same batches have the same one.
        open_source (`Callable`):
            Makes the `Source` of an iterable dataset.
    """

    def __init__(self, loader: DataLoader, seed: int, rank: int, open_source: OpenSource) -> None:
        self._loader, self._open_source = loader, open_source
        dataset = loader.dataset
        is_shared = isinstance(dataset, IterableDatasetShard)
        rows: Any = dataset.dataset if is_shared else dataset  # type: ignore[attr-defined]
        self._noises = {"rows": Noise(rows, seed), "collator": Noise(loader.collate_fn, seed)}
        self._keys = _Keys(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)
        self.source: Source | None = None
        self._batches: IndexedBatches | StreamBatches
        if isinstance(dataset, IterableDataset):
            self.source = open_source(rows, self._noises["rows"], None if is_shared else rank)
            self._batches = StreamBatches(loader, self.source, self._noises["collator"], rank)
        else:
            self._batches = IndexedBatches(loader, self._noises["rows"], self._noises["collator"], rank)
        self._inner: DataLoader | None = None
        # Until the first batch is asked for, callbacks can still seed the generators.
        self._fresh: Origin | None = Origin()
        # The state that persistent workers got their seeds from, in the first epoch.
        self._worker_seeds: bytes | None = None
        self._states: dict[int, tuple[Frozen | str | None, bool]] = {}
        self._ran_out = self._is_restored = False
        self.begin(0)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_loader":
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def begin(self, epoch: int) -> None:
        """Prepares for the first batch of `epoch`."""
        self._states = {worker: (state, False) for worker, (state, _) in self._states.items() if self._ran_out}
        self._epoch, self._skip, self._turn, self._ran_out = epoch, 0, 0, False
        self._pending: deque[Parcel] = deque()
        self._epoch_start: dict[str, Any] | None = None
        self._expected: tuple[int, str] | None = None

    def commit(self, batches: int) -> None:
        """Notes that the next `batches` batches have been trained on."""
        for _ in range(min(batches, len(self._pending))):
            parcel = self._pending.popleft()
            if self.source is not None:
                earlier = self._states.get(parcel.worker, (None, False))[0]
                self._states[parcel.worker] = (parcel.state or earlier, parcel.is_last)
                self._turn = (parcel.worker + 1) % max(1, self._loader.num_workers)

    def _order_generators(self) -> dict[str, Any]:
        found = find_generators([self._keys.sampler, self._loader.generator], skip=[self._loader.dataset])
        return {path: each for path, each in found.items() if not follows_seed_convention(each)}

    def _order_states(self) -> dict[str, Any]:
        return {path: get_state(generator) for path, generator in self._order_generators().items()}

    def _restore_order(self, states: dict[str, Any]) -> None:
        for path, generator in self._order_generators().items():
            if path in states:
                set_state(generator, states[path])

    def position(self) -> dict[str, Any]:
        """The position after the last batch committed, in JSON's types."""
        state = encode(
            {
                "epoch_start": self._epoch_start,
                "order": self._order_states(),
                "worker_seeds": self._worker_seeds,
                "generators": {name: [noise.initial, noise.states()] for name, noise in self._noises.items()},
                "origin": None if self._fresh else vars(self._noises["rows"].origin),
                "next_batch": fingerprint(self._pending[0].batch) if self._pending else None,
                "ran_out": self._ran_out and not self._pending,
                "turn": self._turn,
            }
        )
        problem = next((each for each, _ in self._states.values() if isinstance(each, str)), None)
        try:
            return {**state, "problem": problem, "workers": encode({} if problem else self._states)}
        except Unsaveable as error:
            return {**state, "problem": str(error), "workers": {}}

    def restore_generators(self, state: dict[str, Any]) -> None:
        """Restores what does not depend on the position."""
        for name, (initial, current) in state["generators"].items():
            self._noises[name].start_from(initial)
            self._noises[name].restore(current)
        if (origin := state.get("origin", {})) is not None:
            self._fresh = None
            for noise in self._noises.values():
                noise.origin = Origin(**origin)
        self._restore_order(state["order"])
        self._worker_seeds = state["worker_seeds"]

    def start_afresh(self, step: int, epoch: int) -> None:
        """Instead of restoring anything, takes the generators as they are, and repeats no earlier noise."""
        self._fresh = Origin(step, epoch)

    def _take_generators(self, origin: Origin) -> None:
        # Processes that take turns at the same rows must draw alike, whatever their seeds.
        takes_turns = self.source is not None and self.source.rank is None
        origin.salts = [None if takes_turns else derive_seed(state) for state in get_global_states()]
        for noise in self._noises.values():
            noise.origin = origin
            noise.search_again()
            noise.start_from(noise.states())
        self._fresh = None

    def restore_workers(self, state: dict[str, Any]) -> None:
        """Makes each worker of a stream continue from its saved state."""
        self._states, self._turn, self._ran_out = dict(state["workers"]), state["turn"], state["ran_out"]
        self._is_restored = True

    def restore_epoch(self, state: dict[str, Any], next_batch: int | None) -> None:
        """Brings back the epoch's order. `next_batch` says which batch from here on must match the one saved."""
        self._epoch_start = state["epoch_start"]
        if next_batch is not None and state["next_batch"] and getattr(self._loader, "in_order", True):
            self._expected = next_batch, state["next_batch"]

    def skip(self, batches: int) -> None:
        """Makes a map-style dataset start after `batches` batches, without fetching them."""
        self._skip = batches

    def close(self) -> None:
        self._inner = None
        if self.source is not None:
            self.source.close()

    def _make_inner(self) -> DataLoader:
        options = {name: getattr(self._loader, name) for name in _LOADER_OPTIONS if hasattr(self._loader, name)}
        if self._loader.persistent_workers:
            # Only the first epoch draws a seed for the workers, and a later one must not shift the other draws.
            if self._epoch == 0 or self._worker_seeds is None:
                self._worker_seeds = get_state(self._loader.generator or torch.default_generator)
            if self._epoch > 0:
                options["generator"] = torch.Generator()
                set_state(options["generator"], self._worker_seeds)
        sampler = self._keys if self.source is None else None
        init = self._batches.init_worker
        return DataLoader(self._batches, None, sampler=sampler, collate_fn=_unchanged, worker_init_fn=init, **options)

    def __iter__(self) -> Iterator[Any]:
        # Samplers draw the epoch's order from these, exactly as they do in a plain data loader.
        if self._epoch_start is None:
            self._epoch_start = {"globals": get_global_states(), "order": self._order_states()}
        else:
            set_global_states(self._epoch_start["globals"])
            self._restore_order(self._epoch_start["order"])
        if self._fresh is not None:
            self._take_generators(self._fresh)
        self._batches.collate = self._loader.collate_fn
        if isinstance(self._batches, StreamBatches) and not self._is_restored:
            if (old := self._batches.source).is_outdated():
                self.source = self._batches.source = self._open_source(old.dataset, old.noise, old.rank)
        is_new = self._inner is None or not self._loader.persistent_workers
        if self._inner is None:
            self._inner = self._make_inner()
        self._keys.epoch, self._keys.skip = self._epoch, self._skip
        if is_new:
            self._batches.dataset_epoch = self._epoch
        if isinstance(self._batches, StreamBatches):
            self._batches.epoch.fill_(self._epoch)
            if self._is_restored:
                self._batches.saved = (dict(self._states), self._turn)
        parcels = iter(self._inner)
        if isinstance(self._batches, StreamBatches):
            self._batches.saved, self._is_restored = ({}, 0), False
        return self._unpack(parcels)

    def _unpack(self, parcels: Iterator[Parcel | None]) -> Iterator[Any]:
        channels = [Channel() for _ in range(max(1, self._loader.num_workers))]
        for index, parcel in enumerate(parcel for parcel in parcels if parcel is not None):
            if isinstance(parcel.state, Frozen):
                channels[parcel.worker].receive(parcel.state)
            if self._expected and index == self._expected[0] and fingerprint(parcel.batch) != self._expected[1]:
                logger.warning(
                    "The first batch after resuming is not the one that the interrupted run would have trained on "
                    "next. The dataset, its transforms or the collator have changed, or they keep state or draw "
                    "random numbers in a way that Trainer cannot restore. Rows may be repeated or missed."
                )
            self._pending.append(parcel)
            yield parcel.batch
        self._ran_out = True
