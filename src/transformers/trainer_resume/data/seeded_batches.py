"""The dataset that workers run for map-style data. Each item is a whole batch, seeded from its place in the run."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Dataset, get_worker_info

from .randomness import Noise, preserved_globals
from .serialization import Frozen


class LoadedBatch(NamedTuple):
    """A batch, and for a stream its worker's state after that batch or the reason why there is none."""

    batch: Any
    worker: int = 0
    state: Frozen | str | None = None
    is_last: bool = False


class Batches:
    """Collates the rows of `loader`'s dataset, in a worker or in the main process."""

    def __init__(self, loader: DataLoader, rows: Noise, collator: Noise, rank: int) -> None:
        self.dataset: Any = loader.dataset
        self.collate: Callable[[Any], Any] = loader.collate_fn
        self.is_batched = loader.batch_sampler is not None
        self.rows, self.collator, self.rank = rows, collator, rank
        self._worker_init_fn = loader.worker_init_fn
        self.dataset_epoch = 0

    def init_worker(self, worker: int) -> None:
        # A user's `worker_init_fn` or `__iter__` expects to find its own dataset here.
        object.__setattr__(get_worker_info(), "dataset", self.dataset)
        if self._worker_init_fn is not None:
            self._worker_init_fn(worker)
            self.rows.search_again()
            self.collator.search_again()

    def _move_to(self, epoch: int) -> None:
        # A persistent worker holds a copy, which the main process's `set_epoch` does not reach.
        if epoch != self.dataset_epoch and hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        self.dataset_epoch = epoch

    def _collate(self, rows: Any, *place: int) -> Any:
        with self.collator.borrowed():
            self.collator.reseed("collator", self.rank, *place)
            return self.collate(rows)


class IndexedBatches(Batches, Dataset):
    """The batches of a map-style dataset. They do not depend on the worker that makes them."""

    def __getitem__(self, key: tuple[int, int, Any]) -> LoadedBatch:
        epoch, position, indices = key
        with preserved_globals():
            self._move_to(epoch)
            with self.rows.borrowed():
                self.rows.reseed("rows", self.rank, epoch, position)
                if not self.is_batched:
                    rows = self.dataset[indices]
                elif getattr(self.dataset, "__getitems__", None):
                    rows = self.dataset.__getitems__(indices)
                else:
                    rows = [self.dataset[index] for index in indices]
            return LoadedBatch(self._collate(rows, epoch, position))
