"""How the processes of a run talk outside its steps: over gloo, without waiting for a GPU and without a time limit."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from accelerate import PartialState, utils
from torch import distributed

from ..console import warn


# A process that dies closes its sockets, so only one that is still at work is waited for.
_PATIENCE = timedelta(days=365)


class Processes:
    """
    The processes that have these global `ranks`. All processes must make it together.

    Attributes:
        rank (`int`): This one's index in `ranks`, or -1.
    """

    def __init__(self, ranks: Sequence[int], own: int) -> None:
        self._ranks, self.size = list(ranks), len(ranks)
        self.rank = self._ranks.index(own) if own in ranks else -1
        self._group: Any = None
        if self.size > 1 and distributed.is_initialized():
            try:
                self._group = distributed.new_group(self._ranks, _PATIENCE, "gloo")
            except RuntimeError as error:
                if self.size < distributed.get_world_size():
                    raise
                warn(f"gloo cannot connect the processes ({error}), so they wait no longer than --ddp_timeout.")

    def close(self) -> None:
        if self._group is not None and self.rank >= 0 and distributed.is_initialized():
            distributed.destroy_process_group(self._group)
        self._group = None

    def share(self, value: Any, source: int = 0) -> Any:
        """The `value` of the process `source`."""
        values = [value]
        if self._group is not None:
            distributed.broadcast_object_list(values, self._ranks[source], self._group)
        elif self.size > 1:
            utils.broadcast_object_list(values, source)
        return values[0]

    def gather(self, value: Any) -> list[Any]:
        if self._group is None:
            return [self.share(value, source) for source in range(self.size)]
        values = [None] * self.size
        distributed.all_gather_object(values, value, self._group)
        return values

    def add_up(self, numbers: Sequence[int], patience: timedelta = _PATIENCE) -> list[int]:
        sums = torch.tensor(numbers, dtype=torch.int64)
        if self._group is not None:
            # gloo's `all_reduce` would go twice round a ring of all processes, and this is done at every step.
            parts = [torch.empty_like(sums) for _ in range(self.size)] if self.rank == 0 else None
            done: Any = distributed.gather(sums, parts, self._ranks[0], self._group, async_op=True)
            done.wait(patience)
            sums = torch.stack(parts).sum(0) if parts else torch.empty_like(sums)
            done = distributed.broadcast(sums, self._ranks[0], self._group, async_op=True)
            done.wait(patience)
        elif self.size > 1:
            sums = utils.reduce(sums.to(PartialState().device), "sum")
        return sums.tolist()

    def wait(self) -> None:
        self.add_up([0])

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Waits for all at its end. An error in one process is raised in each."""
        try:
            yield
        except Exception as error:
            self.gather(f"{type(error).__name__}: {error}")
            raise
        for rank, failure in enumerate(self.gather(None)):
            if failure:
                raise ValueError(f"Process {self._ranks[rank]} has failed. {failure}")

    def first(self, work: Callable[[], Any]) -> Any:
        """The result of `work`, which only the first process does."""
        with self.failing_together():
            result = work() if self.rank == 0 else None
        return self.share(result)
