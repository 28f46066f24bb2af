"""The source of randomness of collators that add noise with NumPy."""

import os

import numpy as np

from ...utils import is_torch_available


class SeededCollatorMixin:
    """
    Gives a collator with a `seed` its `generator`, as [`DataCollatorForLanguageModeling`] has one.

    The generator is made on first use, so that each data loader worker and each rank gets its own. Whatever
    `generator` holds is used, so a caller may replace it between batches.
    """

    seed: int | None
    generator: np.random.Generator | None = None
    # Workers inherit a copy of this one, and would all repeat its numbers.
    _made_in_main_process: np.random.Generator | None = None

    def get_generator(self) -> np.random.Generator:
        """The generator for the next batch. Without a seed, it derives from NumPy's global state."""
        if self.seed is None and self.generator is None:
            return np.random.default_rng(np.random.randint(2**32, size=4, dtype=np.uint32))
        rank, worker = _process_identity()
        if self.generator is None or (worker is not None and self.generator is self._made_in_main_process):
            # A worker's seed changes with each epoch, so its noise does too.
            self.generator = np.random.default_rng([self.seed or 0, rank, *([] if worker is None else [worker])])
            self._made_in_main_process = self.generator if worker is None else None
        return self.generator


def _process_identity() -> tuple[int, int | None]:
    """This process's rank, and its seed if it is a data loader's worker."""
    # Read from the environment, because spawned workers are not part of the process group.
    rank = int(os.environ.get("RANK", 0))
    if not is_torch_available():
        return rank, None
    from torch.utils.data import get_worker_info

    worker = get_worker_info()
    return rank, None if worker is None else worker.seed
