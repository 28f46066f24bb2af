"""A stand-in for torch's data loader that knows how far the training loop has come, however far others read ahead."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import count, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, MapDataPipe

from ...utils import logging
from ..adapters.accelerate_wrappers import is_dispatched, rewrapped
from ..adapters.generator_search import find_generators, follows_seed_convention, is_library_code
from .loader_tracker import LoaderTracker, unprepared
from .position import Position
from .randomness import (
    Noise,
    Origin,
    PrivateGlobals,
    derive_seed,
    get_global_states,
    get_state,
    moved_globals,
    set_global_states,
    set_state,
)
from .seeded_batches import IndexedBatches, LoadedBatch
from .serialization import encode, fingerprint


logger = logging.get_logger(__name__)

_LOADER_OPTIONS = (
    "num_workers pin_memory pin_memory_device timeout multiprocessing_context generator prefetch_factor "
    "persistent_workers in_order"
).split()


def _unchanged(loaded: Any) -> Any:
    return loaded


def _has_custom_code(sampler: Any) -> bool:
    inner = (getattr(sampler, name, None) for name in ("batch_sampler", "sampler"))
    return sampler is not None and (not is_library_code(type(sampler)) or any(map(_has_custom_code, inner)))


class _Keys:
    """Numbers a sampler's batches, and leaves out those already trained on."""

    def __init__(self, sampler: Any) -> None:
        self.sampler, self.epoch, self.skip = sampler, 0, 0
        self.open: Callable[[Any], Iterator[Any]] = iter

    def __iter__(self) -> Iterator[tuple[int, int, Any]]:
        return self._keys(zip(count(), self.open(self.sampler)), self.epoch, self.skip)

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


class SeededLoader(LoaderTracker):
    """
    Yields the batches that `loader` would, seeded from their place in the run, and can start in the middle.

    Args:
        loader (`torch.utils.data.DataLoader`):
            The loader to stand in for, over a map-style dataset and prepared by accelerate or not. It is not changed.
        seed (`int`):
            The run's seed.
        rank (`int`):
            This process's share of the data. Processes that must see the same batches have the same one.
    """

    def __init__(self, loader: Any, seed: int, rank: int) -> None:
        super().__init__(loader)
        self._plain, self._seed = (plain := unprepared(loader)), seed
        self.loader = self if plain is loader else rewrapped(loader, self)
        self.problem, self._saves_itself = None, False
        self._noises = {"rows": Noise(self._rows(), seed), "collator": Noise(plain.collate_fn, seed)}
        self.keys = _Keys(plain.sampler if plain.batch_sampler is None else plain.batch_sampler)
        self._batches: Any = IndexedBatches(plain, self._noises["rows"], self._noises["collator"], rank)
        self._inner: DataLoader | None = None
        # Until the first batch is asked for, callbacks can still seed the generators.
        self._fresh: Origin | None = Origin()
        # The state that persistent workers got their seeds from, in the first epoch.
        self._worker_seeds: bytes | None = None
        self.begin(0)

    @classmethod
    def track(cls, loader: Any, seed: int, **options: Any) -> LoaderTracker:
        """A stand-in for `loader` if its workings are known, and otherwise a tracker that leaves it as it is."""
        plain = unprepared(loader)
        is_known = type(plain) is DataLoader and not isinstance(plain.dataset, IterDataPipe | MapDataPipe)
        if is_known and cls._can_follow(loader):
            return cls(loader, seed, **options)
        tracker, name = LoaderTracker(loader), type(loader).__name__
        tracker.caveat = f"Trainer cannot seed a `{name}`, so its random order and noise may differ after resuming."
        return tracker

    @staticmethod
    def _can_follow(loader: Any) -> bool:
        return not is_dispatched(loader) and not isinstance(loader.dataset, IterableDataset)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_plain":
            raise AttributeError(name)
        return getattr(self._plain, name)

    def __len__(self) -> int:
        return len(self._plain)

    def _rows(self) -> Any:
        return self._plain.dataset

    def begin(self, epoch: int) -> None:
        self.loader.end_of_dataloader = False
        self._epoch, self._skip = epoch, 0
        self._pending: deque[LoadedBatch] = deque()
        self._epoch_start: dict[str, Any] | None = None
        self._expected: tuple[int, str] | None = None

    def commit(self, batches: int) -> None:
        for _ in range(min(batches, len(self._pending))):
            self._pending.popleft()

    def _order_generators(self) -> dict[str, Any]:
        found = find_generators([self.keys.sampler, self._plain.generator], skip=[self._plain.dataset])
        return {path: each for path, each in found.items() if not follows_seed_convention(each)}

    def _order_states(self) -> dict[str, Any]:
        return {path: get_state(generator) for path, generator in self._order_generators().items()}

    def _set_order_states(self, states: dict[str, Any]) -> None:
        for path, generator in self._order_generators().items():
            if path in states:
                set_state(generator, states[path])

    def state(self) -> dict[str, Any]:
        return encode(
            {
                "epoch_start": self._epoch_start,
                "order": self._order_states(),
                "worker_seeds": self._worker_seeds,
                "generators": {name: [noise.initial, noise.states()] for name, noise in self._noises.items()},
                "drawn": {name: sorted(noise.drawn or ()) for name, noise in self._noises.items()},
                "origin": None if self._fresh else vars(self._noises["rows"].origin),
                "next_batch": fingerprint(self._pending[0].batch) if self._pending else None,
            }
        )

    def restore_run(self, state: dict[str, Any]) -> None:
        if "generators" not in state:
            return
        for name, (initial, current) in state["generators"].items():
            self._noises[name].start_from(initial)
            self._noises[name].restore(current)
            self._noises[name].drawn = set(state["drawn"][name])
        if (origin := state["origin"]) is not None:
            self._fresh = None
            for noise in self._noises.values():
                noise.origin = Origin(**origin)
        self._set_order_states(state["order"])
        self._worker_seeds = state["worker_seeds"]

    def start_afresh(self, step: int, epoch: int) -> None:
        """Instead of restoring anything, takes the generators as they are, and repeats no earlier noise."""
        self._fresh = Origin(step, epoch)

    def find_shifts(self) -> dict[str, int]:
        """A hash of each source of a plain loader's noise that is not as the seed alone would have it."""
        shifts = moved_globals(self._seed)
        if self._plain.num_workers:
            # Workers seed all their global generators from one of torch's.
            own = self._plain.generator
            shift = shifts.get("torch") if own is None else derive_seed(get_state(own))
            shifts = {} if shift is None else {"workers": shift}
        states = [state for noise in self._noises.values() for state in noise.collator_states()]
        return shifts | ({"collators": derive_seed(states)} if states else {})

    def shift(self, found: list[dict[str, int]]) -> None:
        """Makes new noise follow from all that the processes have `found`, and leaves other noise for the next run."""
        if self._fresh is not None:
            names = {name for each in found for name in each}
            self._fresh.shifts = {name: derive_seed([each.get(name) for each in found]) for name in sorted(names)}
        for noise in self._noises.values():
            noise.drawn = noise.drawn or set()

    def _salts(self, origin: Origin) -> list[Any]:
        return [derive_seed(state) for state in get_global_states()]

    def _take_generators(self, origin: Origin) -> None:
        origin.salts = self._salts(origin)
        for noise in self._noises.values():
            noise.origin = origin
            noise.search_again()
            noise.start_from(noise.states())
        self._fresh = None

    def restore_order(self, state: dict[str, Any]) -> None:
        self._epoch_start = state.get("epoch_start", self._epoch_start)

    def order_of(self, state: dict[str, Any]) -> dict[str, Any]:
        return {"epoch_start": state["epoch_start"]} if "epoch_start" in state else {}

    def seek(self, saved: Position, is_usable: bool) -> bool:
        is_found = self._start_after(saved.batches, saved.loader if is_usable else {})
        self.restore_order(saved.loader)
        if saved.loader.get("next_batch") and self._plain.in_order:
            # Which batch from here on must match the one that was next.
            self._expected = 0 if is_found else saved.batches, saved.loader["next_batch"]
        return is_found

    def _start_after(self, batches: int, state: dict[str, Any]) -> bool:
        """Returns whether that needs no replay. A map-style dataset leaves the batches out without fetching them."""
        self._skip = batches
        return True

    def close(self) -> None:
        self._inner = None
        for noise in self._noises.values():
            noise.move_on()

    def _make_inner(self) -> DataLoader:
        options = {name: getattr(self._plain, name) for name in _LOADER_OPTIONS if hasattr(self._plain, name)}
        if self._plain.persistent_workers:
            # Only the first epoch draws a seed for the workers, and a later one must not shift the other draws.
            if self._epoch == 0 or self._worker_seeds is None:
                self._worker_seeds = get_state(self._plain.generator or torch.default_generator)
            if self._epoch > 0:
                options["generator"] = torch.Generator()
                set_state(options["generator"], self._worker_seeds)
        sampler = self.keys if isinstance(self._batches, IndexedBatches) else None
        init = self._batches.init_worker
        return DataLoader(self._batches, None, sampler=sampler, collate_fn=_unchanged, worker_init_fn=init, **options)

    def __iter__(self) -> Iterator[Any]:
        # Samplers draw the epoch's order from these, exactly as they do in a plain data loader.
        if self._epoch_start is None:
            self._epoch_start = {"globals": get_global_states(), "order": self._order_states()}
        else:
            set_global_states(self._epoch_start["globals"])
            self._set_order_states(self._epoch_start["order"])
        if self._fresh is not None:
            self._take_generators(self._fresh)
        self._batches.collate = self._plain.collate_fn
        return self._unpack(self._start())

    def _start(self) -> Iterator[LoadedBatch]:
        is_new = self._inner is None or not self._plain.persistent_workers
        if self._inner is None:
            self._inner = self._make_inner()
        self.keys.epoch, self.keys.skip = self._epoch, self._skip
        if is_new:
            self._batches.dataset_epoch = self._epoch
        return iter(self._inner)

    def _unpack(self, batches: Iterator[LoadedBatch]) -> Iterator[Any]:
        for index, loaded in enumerate(batches):
            if self._expected and index == self._expected[0] and fingerprint(loaded.batch) != self._expected[1]:
                logger.warning(
                    "The first batch after resuming is not the one that the interrupted run would have trained on "
                    "next. The dataset, its transforms or the collator have changed, or they keep state or draw "
                    "random numbers in a way that Trainer cannot restore. Rows may be repeated or missed."
                )
            self._pending.append(loaded)
            yield loaded.batch
