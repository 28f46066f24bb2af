"""Continues at the next unseen row when the batch size, the accumulation or the number of processes has changed."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch
from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher, SeedableRandomSampler
from accelerate.utils import broadcast_object_list
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler

from ...trainer_callback import TrainerState
from ...trainer_pt_utils import LengthGroupedSampler
from ...trainer_utils import has_length
from ...training_args import ParallelMode, TrainingArguments
from .loader_tracker import unprepared
from .position import Batching, Position
from .position_recorder import PositionRecorder, is_indexed
from .position_restorer import PositionRestorer
from .randomness import get_state, set_state
from .seeded_loader import SeededLoader
from .serialization import Unsaveable, encode


def _round_size(settings: Batching) -> int:
    """The rows that all processes take between them for one batch each."""
    return settings["batch_size"] * (1 if settings["split_batches"] else settings["processes"])


def _plain_batches(loader: Any, args: TrainingArguments) -> BatchSampler | None:
    """What cuts the epoch's one order into batches, if that is how all processes get theirs."""
    base = unprepared(loader)
    batches: Any = getattr(base, "batch_sampler", None)
    readers = 1
    if type(batches) is BatchSamplerShard:
        batches, readers = batches.batch_sampler, batches.num_processes
    is_shared = readers == args.world_size or type(loader) is DataLoaderDispatcher
    return (
        batches
        if type(base) is DataLoader and is_indexed(base) and type(batches) is BatchSampler and is_shared
        else None
    )


def _first_position(checkpoint: str, args: TrainingArguments, step: int) -> Position | None:
    """The first process's, which is there however many processes saved."""
    try:
        found = [Position.load(checkpoint, 0, step) if args.process_index == 0 else None]
    except Unsaveable:
        found = [None]
    return (broadcast_object_list(found) if args.parallel_mode == ParallelMode.DISTRIBUTED else found)[0]


@dataclass
class RowPosition:
    """A saved position in rows, and in the steps of the settings `now`."""

    saved: Position
    now: Batching

    @property
    def rows(self) -> int:
        return self.saved.batches * _round_size(self.now | self.saved.settings) + self.saved.loader.get("offset", 0)

    @property
    def steps_and_offset(self) -> tuple[int, int]:
        return divmod(self.rows, _round_size(self.now) * self.now["accumulation"])

    def steps_left(self, length: int) -> int:
        rounds = max(length - self.rows, 0) / _round_size(self.now) if self.saved.status == "running" else 0
        return math.ceil((int(rounds) if self.now["drop_last"] else rounds) / self.now["accumulation"])

    @property
    def is_regrouped(self) -> bool:
        """Now, or at an earlier resume. Either way, the step count no longer tells the epoch."""
        changes = self.saved.changed_settings(self.now).keys()
        return changes <= {"batch_size", "accumulation", "processes"} and bool(
            changes or "offset" in self.saved.loader
        )


def rest_of_run(
    args: TrainingArguments, epoch: int, step: int, left: int, epochs: int, per_epoch: int, max_steps: int
) -> tuple[int, int]:
    """The epochs and the steps of a run that is at `step`, with so many `left` in `epoch`. One of the two is given."""
    if args.max_steps > 0:
        return epoch + 1 + math.ceil(max(max_steps - step - left, 0) / per_epoch), max_steps
    return epochs, step + max(max_steps - (epoch + 1) * per_epoch + left, 0)


def plan_rest(
    trainer: Any, checkpoint: str, loader: Any, epochs: int, per_epoch: int, batches: int, max_steps: int
) -> tuple[int, int, int, int]:
    """The run's epochs, an epoch's steps and batches, and the run's steps, such that it ends where it was meant to."""
    args, state_file = trainer.args, Path(checkpoint, "trainer_state.json")
    step = TrainerState.load_from_json(str(state_file)).global_step if state_file.is_file() else 0
    if args.ignore_data_skip or (saved := _first_position(checkpoint, args, step)) is None:
        return epochs, per_epoch, batches, max_steps
    place = RowPosition(saved, PositionRecorder(loader, args, trainer._train_batch_size).position.settings)
    if (sampler := _plain_batches(loader, args)) is not None and place.is_regrouped:
        left = place.steps_left(len(sampler.sampler))  # type: ignore[arg-type]
        epochs, max_steps = rest_of_run(args, saved.epoch, step, left, epochs, per_epoch, max_steps)
    elif hasattr(loader, "dataset") and not has_length(loader):
        # The loop gives a stream's epoch `max_steps`, and in smaller steps the rows used may be more than that.
        per_epoch += max(place.steps_and_offset[0] - step, 0)
        batches += (per_epoch - max_steps) * args.gradient_accumulation_steps
    return epochs, per_epoch, batches, max_steps


class RegroupingRestorer(PositionRestorer):
    """A `PositionRestorer` that records how each epoch's order was drawn, and can cut the rest of that order anew."""

    def __init__(self, dataloader: Any, args: TrainingArguments, *others: Any, **options: Any) -> None:
        super().__init__(dataloader, args, *others, **options)
        self._batches: Any = None
        self._draw: dict[str, Any] = {}
        self._place: RowPosition | None = None
        # The rows that are left out ahead of the skipped steps, in a run that has been regrouped.
        self._offset: int | None = None
        if isinstance(self._tracker, SeededLoader) and (batches := _plain_batches(dataloader, args)) is not None:
            self._batches, self._tracker.keys.open = batches, self._open

    def _load(self, checkpoint: str, state: TrainerState) -> tuple[Position, str | None]:
        own = super()._load(checkpoint, state)
        if self._batches is None or self.args.ignore_data_skip:
            return own
        first = _first_position(checkpoint, self.args, state.global_step)
        if first is None or not (place := RowPosition(first, self.position.settings)).is_regrouped:
            return own
        self._place, self._offset = place, place.steps_and_offset[1]
        return (first, None) if first.changed_settings(place.now) else own

    def _estimate(
        self, saved: Position, state: TrainerState, counted: Position, problem: str | None, changes: dict[str, str]
    ) -> tuple[Position, str | None]:
        if (place := self._place) is None:
            return super()._estimate(saved, state, counted, problem, changes)
        saved, steps = place.saved, place.steps_and_offset[0]
        found = replace(saved, batches=steps * place.now["accumulation"], loader=self._tracker.order_of(saved.loader))
        if not place.steps_left(len(self._batches.sampler)):
            self._say(f"Since the checkpoint was saved, {'; '.join(changes.values())}. Its epoch is over.")
            found.status = "closed" if saved.status == "closed" else "drained"
            found.batches = max(found.batches, place.now["accumulation"])
        return found, None

    def begin_epoch(self, epoch: int) -> Any:
        if self._place is not None and self._place.saved.epoch != epoch:
            self._place, self._offset = None, 0
        return super().begin_epoch(epoch)

    def _open(self, batches: Any) -> Iterator[Any]:
        """The epoch's batches of indices."""
        sampler = self._batches.sampler
        if self._place is None:
            own = getattr(sampler, "generator", None)
            self._draw = {"global": get_state(torch.default_generator), "first": None}
            self._draw["own"] = get_state(own) if isinstance(own, torch.Generator) else None
            self._draw["group"] = sampler.batch_size if isinstance(sampler, LengthGroupedSampler) else None
            for batch in batches:
                if self._draw["first"] is None:
                    self._draw["first"] = list(map(repr, batch[:8]))
                yield batch
            return
        rest = copy.copy(self._batches)
        rest.sampler = islice(self._same_order(sampler, self._place), self._offset, None)
        if batches is not self._batches:
            batches = copy.copy(batches)
            batches.batch_sampler, rest = rest, batches
        yield from rest

    def _same_order(self, sampler: Any, place: RowPosition) -> Iterator[Any]:
        """The order that the checkpoint's epoch had, and a word on whether it is."""
        self._draw = draw = place.saved.loader.get("draw") or {}
        if draw:
            # Whether a sampler has a generator of its own depends on the number of processes.
            sampler = copy.copy(sampler)
            set_state(torch.default_generator, draw["global"])
            if draw["own"] is not None:
                sampler.generator = getattr(sampler, "generator", None) or torch.Generator()
                set_state(sampler.generator, draw["own"])
            elif isinstance(getattr(sampler, "generator", None), torch.Generator):
                sampler.generator = None
            if draw["group"] and isinstance(sampler, LengthGroupedSampler):
                sampler.batch_size = draw["group"]
        order = iter(sampler)
        start = list(islice(order, 8))
        if draw:
            is_same = draw["first"] == list(map(repr, start[: len(draw["first"])]))
        else:
            is_same = type(sampler) in (SeedableRandomSampler, SequentialSampler)
        if changes := "; ".join(place.saved.changed_settings(place.now).values()):
            where = f"after the {place.rows:,} rows of epoch {place.saved.epoch + 1} that were trained on"
            doubt = "at about its old place, but in another order, so rows of this epoch may be repeated or missed"
            self._say(f"Since the checkpoint was saved, {changes}. Training continues {where if is_same else doubt}.")
        return chain(start, order)

    def _loader_state(self) -> dict[str, Any]:
        state = super()._loader_state() | ({"draw": encode(self._draw)} if self._draw else {})
        return state if self._offset is None else state | {"offset": self._offset}
