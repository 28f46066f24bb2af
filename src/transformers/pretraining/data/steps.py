"""Makes one worker's examples for each step. An example depends on nothing but its place in the run."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info
from tqdm.auto import trange

from ...trainer_resume.data.randomness import preserved_globals
from ..distributed.signals import outlive_signals
from ..objectives.base import Objective
from .lanes import Cursor, LaneReader, LaneRows
from .outages import StreamDown


# The rows of a step get the task of their group. A group is large, so that a batch seldom needs padding.
_GROUP_ROWS = 32
_ORDER, _TASK, _NOISE = range(3)

Example = dict[str, np.ndarray]
# The examples by their group and place, and the cursors that have moved. A `start` of `None` is the one from before.
WorkerOutput = tuple[dict[tuple[int, int], Example], dict[tuple[str, int], Cursor]]


@dataclass
class RowOrder:
    """
    Attributes:
        rows (`Dataset` or `LaneRows`): Rows of raw `input_ids`.
        step_rows (`int`): How many make a step, in all processes together.
        drops_last (`bool`): Whether a table's last rows are left out if they fill no step. If not, its first fill up.
        salt (`int`): Gives other noise to the same rows.
    """

    rows: Any
    objective: Objective
    seed: int
    step_rows: int
    drops_last: bool
    salt: int = 0

    @property
    def is_stream(self) -> bool:
        return isinstance(self.rows, LaneRows)

    def steps_left(self, place: int) -> float:
        """In an epoch of which `place` rows have been used."""
        if self.is_stream:
            return math.inf
        return (math.floor if self.drops_last else math.ceil)(max(len(self.rows) - place, 0) / self.step_rows)

    def lanes_of(self, rank: int, processes: int) -> range:
        """Those that the rows of a process come from. It has every row whose place is `rank` modulo `processes`."""
        stride = math.gcd(self.rows.lanes, processes)
        return range(rank % stride, self.rows.lanes, stride)


class StepExamples(IterableDataset):
    """
    An output for each step from row `place` of `epoch` on, through all later epochs. If the lanes are at their start
    and `place` is not, they have to `replay`.
    """

    def __init__(self, order: RowOrder, rank: int, processes: int, epoch: int, place: int, replay: bool) -> None:
        self.order, self.rank, self.processes = order, rank, processes
        self.epoch, self.place, self.replay = epoch, place, replay

    def __iter__(self) -> Iterator[WorkerOutput | StreamDown]:
        worker, workers = (info.id, info.num_workers) if (info := get_worker_info()) else (0, 1)
        if info:
            outlive_signals()
        steps = (self._from_lanes if self.order.is_stream else self._from_table)(worker, workers)
        while True:
            try:
                with preserved_globals():
                    output = next(steps)
            except StreamDown as error:
                # Raised in a worker, it would arrive as the text of its traceback.
                yield error
                return
            yield output

    def _from_table(self, worker: int, workers: int) -> Iterator[WorkerOutput]:
        order, epoch, start = self.order, self.epoch, self.place
        while True:
            shuffled = np.random.default_rng([order.seed, _ORDER, epoch]).permutation(len(order.rows))
            while order.steps_left(start):
                own = range(start + (self.rank - start) % self.processes, start + order.step_rows, self.processes)
                places = own[worker::workers]
                rows = order.rows[shuffled.take(places, mode="wrap").tolist()]["input_ids"] if places else []
                yield self._corrupt(dict(zip(places, rows)), epoch, start), {}
                start += order.step_rows
            epoch, start = epoch + 1, 0

    def _from_lanes(self, worker: int, workers: int) -> Iterator[WorkerOutput]:
        _allow_open_files()
        order, start = self.order, self.place
        reader = LaneReader(order.rows, order.lanes_of(self.rank, self.processes)[worker::workers])
        moved: dict[tuple[str, int], Cursor] = {}
        if self.replay:
            for first in trange(
                0, start, order.step_rows, desc="Replaying trained steps", disable=self.rank + worker > 0
            ):
                moved |= reader.take(range(first, min(first + order.step_rows, start)))[1]
        sent: dict[tuple[str, int], Any] = {}
        while True:
            rows, cursors = reader.take(range(start, start + order.step_rows))
            moved |= cursors
            for key, cursor in moved.items():
                # Its mark may hold a whole shuffle buffer.
                if sent.get(key) is cursor.start:
                    moved[key] = cursor._replace(start=None)  # type: ignore[arg-type]
                sent[key] = cursor.start
            own = {place: row for place, row in rows.items() if place % self.processes == self.rank}
            yield self._corrupt(own, 0, start), moved
            start, moved = start + order.step_rows, {}

    def _corrupt(self, rows: dict[int, np.ndarray], epoch: int, start: int) -> dict[tuple[int, int], Example]:
        order = self.order
        groups = math.gcd(order.step_rows, 2 ** max((order.step_rows // _GROUP_ROWS).bit_length() - 1, 0))
        examples: dict[tuple[int, int], Example] = {}
        for group in dict.fromkeys(place % groups for place in rows):
            task = order.objective.choose(np.random.default_rng([order.seed, _TASK, order.salt, epoch, start + group]))
            places = [place for place in rows if place % groups == group]
            generators = [np.random.default_rng([order.seed, _NOISE, order.salt, epoch, place]) for place in places]
            made = task._corrupt_each([rows[place] for place in places], generators)
            examples |= {(group, place): example for place, example in zip(places, made)}
        return examples


def _allow_open_files() -> None:
    """Each lane keeps a file of each source open, and the usual soft limit is 1,024."""
    with suppress(ImportError, ValueError):
        import resource

        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
