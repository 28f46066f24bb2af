"""Makes the noise in a batch a function of the batch's place in the run, and of nothing that came before it."""

import hashlib
import os
import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...data.data_collator import DataCollatorForLanguageModeling
from ..adapters.generator_search import find_generators, follows_seed_convention


GLOBALS = {"random": random, "numpy": np.random, "torch": torch.default_generator}
# Looking for draws costs more than seeding, which a stream does for each row. So in a long run it is done now and then.
_ALWAYS_WATCHED, _WATCH_INTERVAL = 1000, 31


def derive_seed(*key: object) -> int:
    """128 bits that depend on all of `key`, and are the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=16).digest(), "little")


def get_state(generator: Any) -> Any:
    """The state of a torch, NumPy or `random` generator, or of the last two's module, as plain values."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    state = generator.get_state(legacy=False)
    if state["bit_generator"] == "MT19937":
        # NumPy reads the words back one by one, many times faster from a list.
        state["state"]["key"] = state["state"]["key"].tolist()
    return state


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif generator is random or isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _reseed(generator: Any, seed: int) -> None:
    seed %= 2**32
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed)


def _draw(generator: Any) -> None:
    """Unlike a new seed, this keeps torch's `initial_seed`, from which accelerate's sampler takes its order."""
    if isinstance(generator, torch.Generator):
        torch.rand((), generator=generator, device=generator.device)
    else:
        generator.random()


def get_global_states() -> list[Any]:
    return [get_state(generator) for generator in GLOBALS.values()]


def set_global_states(states: list[Any]) -> None:
    for generator, state in zip(GLOBALS.values(), states):
        set_state(generator, state)


def seed_globals(seed: int) -> None:
    # All three are Mersenne Twisters, which one seed would set in step.
    random.seed(seed >> 64)
    np.random.seed((seed >> 32) % 2**32)
    torch.default_generator.manual_seed(seed % 2**32)


def seed_each_global(keys: list[Any]) -> None:
    """Seeds each global generator from its own key, and from no other's."""
    for index, (generator, key) in enumerate(zip(GLOBALS.values(), keys)):
        _reseed(generator, derive_seed(index, key))


def moved_globals(seed: int) -> dict[str, int]:
    """A hash of each global generator that is not as `set_seed(seed)` leaves it."""
    now = [derive_seed(state) for state in get_global_states()]
    with preserved_globals():
        for generator in GLOBALS.values():
            _reseed(generator, seed)
        return {
            name: mark for name, mark, usual in zip(GLOBALS, now, get_global_states()) if mark != derive_seed(usual)
        }


class PrivateGlobals:
    """A second set of global generators. Code inside `with` draws from it, and the first set does not advance."""

    def __init__(self, states: list[Any]) -> None:
        self.states = states

    def __enter__(self) -> None:
        self.outer = get_global_states()
        set_global_states(self.states)

    def __exit__(self, *error: object) -> None:
        self.states = get_global_states()
        set_global_states(self.outer)


@dataclass
class Origin:
    """
    Where the data was last begun afresh.

    Attributes:
        step (`int`): The global step, which is 0 unless a resume ignored the position.
        epoch (`int`): Its epoch.
        salts (`list`, *optional*): A hash of each global generator as the script left it. Format 1 has none.
        shifts (`dict`, *optional*): What sets this run's noise apart from that of other runs with its seed, alike in all
            processes. It may have a number for each global generator, for the `"workers"` and for the `"collators"`.
            Formats 1 and 2 have none.
    """

    step: int = 0
    epoch: int = 0
    salts: list[Any] | None = None
    shifts: dict[str, int] | None = None

    def shifted(self, seed: int, name: str) -> int:
        return derive_seed(seed, self.shifts[name]) if self.shifts and name in self.shifts else seed


class Noise:
    """
    The generators that a dataset or a collator can draw from: the global ones, and those it owns.

    Args:
        owner (`object`):
            The dataset or collator.
        seed (`int`):
            The run's seed.

    Attributes:
        drawn (`set[str]`, *optional*): The generators that have been drawn from in this process, if that is watched.
    """

    def __init__(self, owner: object, seed: int) -> None:
        self.owner, self._run_seed = owner, seed
        self.origin = Origin()
        self.drawn: set[str] | None = None
        self._as_seeded: dict[str, bytes] = {}
        self._seedings = 0
        self._found: dict[str, Any] | None = None
        self._seeds = self._collator_seeds()
        self.start_from(self.states())

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has its own copy of each module's variables, so it must search again.
        return {**vars(self), "_found": None}

    @property
    def seed(self) -> int:
        seed = derive_seed(self._run_seed, self.origin.step) if self.origin.step else self._run_seed
        return self.origin.shifted(seed, "workers")

    def search_again(self) -> None:
        """Call it after code that may have replaced a generator."""
        self._found = None
        self._seeds = self._collator_seeds()

    @property
    def found(self) -> dict[str, Any]:
        if self._found is None:
            self._found = find_generators(self.owner)
        return self._found

    def _collator_seeds(self) -> dict[str, int]:
        return {path: each.seed for path, each in self.found.items() if follows_seed_convention(each)}

    def start_from(self, states: dict[str, Any]) -> None:
        """Records the states that the owned generators began the run in, so that their owner's seeds still count."""
        self.initial = states
        self._salts = {path: derive_seed(state) for path, state in states.items()}

    def states(self) -> dict[str, Any]:
        return {path: get_state(each) for path, each in self._owned().items()}

    def _owned(self) -> dict[str, Any]:
        return {path: each for path, each in self.found.items() if not follows_seed_convention(each)}

    def collator_states(self) -> list[Any]:
        """The states of the generators that collators have made from their `seed` so far."""
        made = (self.found[path].generator for path in self._collator_seeds())
        return [get_state(generator) for generator in made if generator is not None]

    def restore(self, states: dict[str, Any]) -> None:
        for path in states.keys() & self.found.keys():
            set_state(self.found[path], states[path])

    def reseed(self, *key: object) -> None:
        """Seeds every generator from `key`. Call it inside `borrowed`."""
        self._note_draws()
        seed = derive_seed(self.seed, key)
        seed_globals(seed)
        for name in GLOBALS.keys() & (self.origin.shifts or ()):
            _reseed(GLOBALS[name], derive_seed(self.origin.shifted(seed, name), name))
        for path, each in self.found.items():
            if follows_seed_convention(each):
                self._seed_collator(path, seed)
            else:
                _reseed(each, derive_seed(seed, self._salts.get(path), path))
        self._seedings += 1
        is_due = self._seedings <= _ALWAYS_WATCHED or self._seedings % _WATCH_INTERVAL == 0
        if is_due and torch.utils.data.get_worker_info() is None:
            self._as_seeded = self._undrawn_states()

    def _seed_collator(self, path: str, *key: object) -> None:
        seed = self.origin.shifted(derive_seed(*key, self._seeds.get(path), path), "collators")
        _reseed_collator(self.found[path], seed % 2**32)

    def _undrawn_states(self) -> dict[str, bytes]:
        if self.drawn is None:
            return {}
        generators = (GLOBALS | self._owned()).items()
        return {name: pickle.dumps(get_state(each)) for name, each in generators if name not in self.drawn}

    def _note_draws(self) -> None:
        if self._as_seeded and self.drawn is not None:
            self.drawn |= {name for name, _ in self._as_seeded.items() - self._undrawn_states().items()}
            self._as_seeded = {}

    def move_on(self) -> None:
        """Advances the generators that were drawn from, as a plain loader would have, so that the next run differs."""
        for name, generator in (GLOBALS | self._owned()).items():
            if name in (self.drawn or ()):
                _draw(generator)
        self.drawn = None

    def begin_epoch(self, epoch: int) -> None:
        """Seeds the owned generators for an epoch. They may decide the order, so those that began alike stay alike."""
        self.restore(self.initial)
        if epoch != self.origin.epoch:
            for path in self._salts.keys() & self.found.keys():
                _reseed(self.found[path], derive_seed(self._salts[path], epoch))

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Puts the owned generators back afterwards, since they may have other uses."""
        states = self.states()
        try:
            with self.seeded_collators():
                yield
        finally:
            self._note_draws()
            self.restore(states)

    @contextmanager
    def seeded_collators(self, *key: object) -> Iterator[None]:
        """Given a `key`, seeds from it only the collators that have a `seed`. They keep that `seed` afterwards."""
        seeds = self._collator_seeds()
        try:
            for path in seeds if key else ():
                self._seed_collator(path, self.seed, key)
            yield
        finally:
            for path, seed in seeds.items():
                vars(self.found[path])["seed"] = seed


@contextmanager
def preserved_globals() -> Iterator[None]:
    """Hides what the data draws from the model, whose dropout uses the same generators in the main process."""
    states = get_global_states() if torch.utils.data.get_worker_info() is None else []
    try:
        yield
    finally:
        set_global_states(states)


def _reseed_collator(collator: Any, seed: int) -> None:
    if isinstance(collator, DataCollatorForLanguageModeling):
        collator.generator, collator._generator_pid = collator.get_generator(seed), os.getpid()
    elif any(
        base.__module__.startswith("transformers.") and hasattr(base, "generator") for base in type(collator).__mro__
    ):
        collator.generator = np.random.default_rng(seed)
    elif collator.generator is None:
        # It will make a generator of a kind that we cannot know, from this seed.
        vars(collator)["seed"] = seed
    else:
        _reseed(collator.generator, seed)
