"""The random draws of block sparse attention, for BigBird and BigBirdPegasus."""

import threading

import numpy as np


class _BlockGenerator(threading.local):
    """
    Draws what NumPy's global generator would draw from the same seed, without touching it. Each thread has a state
    of its own, because `DataParallel` runs its replicas in threads.
    """

    def __init__(self) -> None:
        self.state = np.random.RandomState()

    def seed(self, seed: int | None) -> None:
        self.state.seed(seed)

    def permutation(self, blocks: np.ndarray) -> np.ndarray:
        return self.state.permutation(blocks)

    def fill_rows(self, rows: np.ndarray, candidates: np.ndarray) -> None:
        """Fills each of `rows`, one for every query block but the two global ones, with some of `candidates`."""
        for index in range(len(rows)):
            # The pattern of the paper keeps a block's own window out of the draw, except in the last two rows.
            keeps_window = index >= max(len(rows) - 2, 2)
            allowed = candidates if keeps_window else np.delete(candidates, slice(max(index - 1, 0), index + 2))
            rows[index] = self.permutation(allowed)[: rows.shape[1]]


block_generator = _BlockGenerator()
