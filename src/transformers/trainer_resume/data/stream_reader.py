"""One worker's pass over a user's iterable dataset."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from .loader_tracker import is_stateful
from .randomness import (
    Noise,
    PrivateGlobals,
    derive_seed,
    get_global_states,
    seed_each_global,
    seed_globals,
    set_global_states,
)
from .serialization import Unsaveable


class StreamReader:
    """
    Reads an iterable dataset. As in `torchdata`, the dataset or its iterator may have `state_dict` and
    `load_state_dict`.

    Its random numbers may decide which rows each rank and worker gets. So they are seeded once an epoch, from the
    states that the script gave them: generators that it seeded alike stay alike, and the others stay different.

    Args:
        dataset (`torch.utils.data.IterableDataset`):
            The dataset, without accelerate's wrapper.
        noise (`Noise`):
            Its generators.
        rank (`int`, *optional*):
            This process's share of the data, or `None` if every process reads all the rows.
    """

    # Whether the dataset can keep something from one pass for the next.
    remembers = True
    # Why a dataset without state has none.
    problem = "the dataset has no `state_dict` and `load_state_dict` methods"

    def __init__(self, dataset: Any, noise: Noise, rank: int | None) -> None:
        self.dataset, self.noise, self.rank = dataset, noise, rank
        self._globals = PrivateGlobals(get_global_states())
        self._opened_with = self._globals.states
        self._iterator: Any = None

    def describe(self) -> str:
        """What must stay the same for a saved state to fit."""
        return type(self.dataset).__name__

    def is_outdated(self) -> bool:
        """Whether the script has since moved the dataset in a way that this kind of reader cannot follow."""
        return False

    @contextmanager
    def reading(self) -> Iterator[None]:
        """The context for `open`, and for drawing the rows of one batch."""
        with self._globals:
            yield

    @contextmanager
    def starting_worker(self, worker: int) -> Iterator[None]:
        """The context for a `worker_init_fn`. What it seeds takes the place of what the main process had."""
        noise = self.noise
        shared, owned = get_global_states(), noise.states()
        yield
        seeded = {path: new for path, new in noise.states().items() if repr(new) != repr(owned.get(path))}
        noise.start_from(noise.initial | seeded)
        if noise.origin.salts is not None:
            found = zip(noise.origin.salts, shared, get_global_states())
            salts = [(salt, worker) if repr(new) == repr(old) else derive_seed(new) for salt, old, new in found]
            noise.origin = replace(noise.origin, salts=salts)

    def _seed(self, epoch: int, worker: int) -> None:
        origin, key = self.noise.origin, (self.noise.seed, "stream", epoch)
        if origin.salts is None:
            seed_globals(derive_seed(*key, worker))
        elif epoch == 0 and origin.step == 0 and self.rank is not None:
            set_global_states(self._globals.outer)
        else:
            seed_each_global([(key, salt) for salt in origin.salts])
        self.noise.begin_epoch(epoch)

    def open(self, epoch: int, worker: int, state: Any = None) -> Iterator[Any]:
        """The rows of an epoch, or those after `state`."""
        if state is None:
            self._seed(epoch, worker)
        else:
            # These come first, so that a dataset that restores its own generators has the last word.
            set_global_states(state["globals"])
            self.noise.restore(state["generators"])
            if "dataset" in state:
                self.dataset.load_state_dict(state["dataset"])
        self._opened_with = get_global_states()
        self._iterator = iter(self.dataset)
        if state is not None and "iterator" in state:
            self._iterator.load_state_dict(state["iterator"])
        return self._iterator

    def state(self) -> Any:
        """The position after the last row drawn. Raises `Unsaveable` if there is none."""
        holders = {"dataset": self.dataset, "iterator": None if self._iterator is self.dataset else self._iterator}
        try:
            state = {name: holder.state_dict() for name, holder in holders.items() if is_stateful(holder)}
        except Exception as error:  # Training must not depend on a method that only a resume needs.
            raise Unsaveable(f"the dataset's `state_dict` raised {error!r}") from error
        if not state:
            raise Unsaveable(self.problem)
        return {**state, "globals": self._globals.states, "generators": self.noise.states()}

    def close(self) -> None:
        """Moves on the global generators that the dataset drew from, so that a second run gets other rows."""
        found = zip(self._opened_with, self._globals.states, get_global_states())
        set_global_states([outer if repr(last) == repr(first) else last for first, last, outer in found])
        self._opened_with = self._globals.states
