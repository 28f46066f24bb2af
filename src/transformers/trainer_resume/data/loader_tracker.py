"""Brings a data loader back to a saved position."""

from typing import Any

from accelerate import PartialState
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard

from .position import Batching, Position
from .position_recorder import is_indexed
from .serialization import Frozen, Unsaveable, encode


def is_stateful(value: Any) -> bool:
    """Whether `value` saves its own position. The methods of a `datasets` stream lose its shuffle buffer."""
    save, load = getattr(value, "state_dict", None), getattr(value, "load_state_dict", None)
    return callable(save) and callable(load) and getattr(save, "__module__", None) != "datasets.iterable_dataset"


def unprepared(loader: Any) -> Any:
    """The loader under accelerate's wrapper, if it has one."""
    return loader.base_dataloader if type(loader) in (DataLoaderShard, DataLoaderDispatcher) else loader


def _find_state_problem(loader: Any, is_prepared: bool) -> str | None:
    name, dataset = type(loader).__name__, getattr(loader, "dataset", None)
    if not is_stateful(loader):
        return f"`{name}` has no `state_dict` and `load_state_dict`"
    if is_prepared and PartialState().num_processes > 1:
        return f"with several processes, accelerate's state of a `{name}` can be a batch off"
    if hasattr(dataset, "state_dict") and not is_stateful(dataset):
        return f"a `{name}` loses rows of this dataset, which a plain `DataLoader` would resume at once"
    return None


class LoaderTracker:
    """
    Keeps the place of any loader, by its own `state_dict` if that will do. A subclass that knows the loader's workings
    can do more. In the methods, `state` is what the method of that name gave when the checkpoint was saved.

    Attributes:
        loader: What to iterate over.
        left_alone (`str`, *optional*): Why nothing at all is saved or restored.
        problem (`str`, *optional*): Why the loader cannot save its place.
        caveat (`str`, *optional*): What to tell the user if its trained batches are left for accelerate to skip.
        is_indexed (`bool`): Whether the dataset is map-style.
        is_dispatched (`bool`): Whether only the first process knows the place, because it reads for all.
    """

    def __init__(self, loader: Any, left_alone: str | None = None) -> None:
        self.loader, self.left_alone = loader, left_alone
        self.problem = left_alone or _find_state_problem(unprepared(loader), unprepared(loader) is not loader)
        self.caveat: str | None = None
        self.is_indexed, self.is_dispatched = is_indexed(loader), False
        self._saves_itself = self.problem is None
        self._own: Frozen | str | None = None

    def settings(self) -> Batching:
        """What must stay the same for a saved state to fit, besides the run's arguments."""
        return {}

    def find_shifts(self) -> dict[str, int]:
        """How earlier runs or the script have moved this process's random generators away from the data's seed."""
        return {}

    def shift(self, found: list[dict[str, int]]) -> None:
        """Called before the first epoch, with each process's `find_shifts`."""

    def begin(self, epoch: int) -> None:
        """Prepares for the first batch of `epoch`."""

    def commit(self, batches: int) -> None:
        """Notes that the next `batches` batches have been trained on or replayed."""

    def end_step(self) -> None:
        """Called when a step's batches have been committed, before any batch of the next is read."""
        if self._saves_itself:
            try:
                self._own = Frozen(self.loader.state_dict())
            except Exception as error:  # Training must not depend on a method that only a resume needs.
                self._own = f"the data loader's `state_dict` raised {error!r}"

    def state(self) -> dict[str, Any]:
        """The place after the last step, in JSON's types, or under `"problem"` the reason why it cannot be saved."""
        if isinstance(self._own, str):
            return {"problem": self._own}
        try:
            return {} if self._own is None else {"own": encode(self._own)}
        except Unsaveable as problem:
            return {"problem": str(problem)}

    def seek(self, saved: Position, is_usable: bool) -> bool:
        """Makes the loader start at `saved`, if it can. `is_usable` is false if the dataset's state does not fit."""
        if "own" in saved.loader and self._saves_itself:
            self.loader.load_state_dict(saved.loader["own"].thaw())
            return True
        return False

    def restore_run(self, state: dict[str, Any]) -> None:
        """Restores what does not depend on the position."""

    def start_afresh(self, step: int, epoch: int) -> None:
        """Called instead of all restoring, under `ignore_data_skip`."""

    def restore_workers(self, state: dict[str, Any]) -> None:
        """Makes each worker of a stream go on from its saved state, which counts also after the end of an epoch."""

    def restore_order(self, state: dict[str, Any]) -> None:
        """Called instead of `seek` if the script skips the trained batches by itself."""

    def order_of(self, state: dict[str, Any]) -> dict[str, Any]:
        """The part of `state` that decides the epoch's order."""
        return {}

    def regrouped(self, state: dict[str, Any]) -> dict[str, Any]:
        """A stream's `state` for use with batches of another size, or nothing if it does not count rows."""
        return {}

    def close(self) -> None:
        """Lets persistent workers go, and leaves the generators ready for another run. It may be called twice."""
