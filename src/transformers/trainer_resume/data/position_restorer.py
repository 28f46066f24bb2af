"""Returns the training loop to the place in its data where a checkpoint was saved."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from accelerate.utils import gather_object
from tqdm.auto import tqdm

from ...trainer_callback import TrainerControl, TrainerState
from ...training_args import ParallelMode, TrainingArguments
from ...utils import logging
from .loader_tracker import LoaderTracker
from .position import Batching, Position
from .position_recorder import PositionRecorder, data_seed
from .serialization import Unsaveable


logger = logging.get_logger(__name__)


def _seeks_itself(hook: Callable[..., Any]) -> bool:
    """Whether `hook` is an override of `get_resumed_dataloader` that has no call of the method that it overrides."""
    names = getattr(getattr(inspect.unwrap(hook), "__code__", None), "co_names", ())
    return {"_data_position", "get_resumed_dataloader"}.isdisjoint(names)


@contextmanager
def closed_on_error(trainer: Any) -> Iterator[None]:
    """A run that is interrupted, as in a notebook, lets go of its data like one that ends."""
    try:
        yield
    except BaseException:
        if trainer._data_position is not None:
            trainer._data_position.close()
        raise


class PositionRestorer(PositionRecorder):
    """
    The position of one call of [`Trainer.train`] in its data, which can start at that of a checkpoint.

    Args:
        dataloader (`Iterable`):
            The training data loader.
        args (`TrainingArguments`):
            The run's arguments.
        batch_size (`int`):
            The size of this process's batches.
        hook (`Callable`, *optional*):
            The trainer's `get_resumed_dataloader`. A script that finds its place by itself keeps its own loader.
        track (`Callable`, *optional*):
            Makes the `LoaderTracker`, from the loader and the data's seed.

    Attributes:
        follows_generators (`bool`):
            Whether the noise depends on the state that the run finds the random generators in, as a plain loader's
            does. Otherwise it depends on the data's seed alone.
    """

    follows_generators = True

    def __init__(
        self,
        dataloader: Any,
        args: TrainingArguments,
        batch_size: int,
        hook: Callable[..., Any] | None = None,
        track: Callable[[Any, int], LoaderTracker] = lambda loader, seed: LoaderTracker(loader),
    ) -> None:
        super().__init__(dataloader, args, batch_size)
        if hook is not None and _seeks_itself(hook):
            self._tracker = LoaderTracker(dataloader, left_alone="`get_resumed_dataloader` is overridden")
        else:
            self._tracker = track(dataloader, data_seed(args))
        self._loader = self._tracker.loader
        self.position.settings |= self._tracker.settings()
        # Set by `resume`, for the first epoch after it.
        self._saved: Position | None = None
        self._replay_because: str | None = None
        self._to_replay = 0
        self.resumes_between_epochs = False

    def _say(self, message: str) -> None:
        if self.args.should_log:
            logger.warning(message)

    def resume(self, checkpoint: str, state: TrainerState, epoch: int, batches: int) -> tuple[int, int]:
        """
        Decides where to continue from `checkpoint`, whose own `state` is given. `epoch` and `batches` are where its
        step count points to. Returns the epoch, and the number of its batches to skip.
        """
        if state.global_step >= state.max_steps:
            self._say(f"{checkpoint} has done all {state.max_steps:,} steps, so there is nothing to train.")
            return state.num_train_epochs, 0
        if because := self._tracker.left_alone:
            if not self.args.ignore_data_skip:
                self._say(f"Trainer restores neither the data's state nor its noise, because {because}.")
            return epoch, batches
        saved, problem = self._load(checkpoint, state)
        self.position.evaluated = saved.evaluated
        if self.args.ignore_data_skip:
            self._tracker.start_afresh(state.global_step, epoch)
            return epoch, batches
        self._tracker.restore_run(saved.loader)

        changes = saved.changed_settings(self.position.settings)
        if problem or changes:
            saved, problem = self._estimate(saved, state, Position(epoch, batches), problem, changes)
        self._replay_because = self._agree(problem or saved.loader.get("problem"))
        if not self.args.dataloader_in_order and self.args.dataloader_num_workers > 1:
            self._say("With `dataloader_in_order=False`, the batches that were in flight may be repeated or missed.")
        self.resumes_between_epochs = saved.status != "running"
        if saved.status == "closed":
            self._tracker.restore_workers(saved.loader)
            return saved.epoch + 1, 0
        self._saved = saved
        return saved.epoch, saved.batches

    def _load(self, checkpoint: str, state: TrainerState) -> tuple[Position, str | None]:
        try:
            saved, problem = Position.load(checkpoint, self.args.process_index, state.global_step), None
        except Unsaveable as error:
            known: Batching = {"batch_size": state.train_batch_size} if state.train_batch_size else {}
            saved, problem = Position(settings=known), str(error)
        if self.args.parallel_mode == ParallelMode.DISTRIBUTED:
            # All processes must go to the same batch, also when there are more of them than there are files.
            outcomes = gather_object([(replace(saved, loader={}), problem)])
            if problem := next((each for _, each in outcomes if each), None):
                saved = outcomes[0][0]
        return saved, problem

    def _agree(self, problem: str | None) -> str | None:
        """A dispatcher's processes replay together or not at all, and only the first knows the stream."""
        return gather_object([problem])[0] if self._tracker.is_dispatched else problem

    def _estimate(
        self, saved: Position, state: TrainerState, counted: Position, problem: str | None, changes: dict[str, str]
    ) -> tuple[Position, str | None]:
        """The best position to be had without the saved one, or with other settings than it was saved under."""
        now, before = self.position.settings, self.position.settings | saved.settings
        changed = "; ".join(changes.values())
        if self._length is not None:
            found = counted
            if saved.epoch == counted.epoch and counted.batches:
                found.loader = self._tracker.order_of(saved.loader)
        else:
            found = replace(saved) if saved.step else Position.of_unsized_data(state, now["accumulation"])
            rows = found.batches * before["batch_size"] * before["processes"]
            steps = rows // (now["batch_size"] * now["processes"] * now["accumulation"])
            if changes:
                found.batches = max(steps, found.status == "drained") * now["accumulation"]
            # A stream's state counts rows, so it outlasts a change in how they are grouped.
            is_regrouped = changes.keys() <= {"batch_size", "accumulation"} and self.args.world_size == 1
            if is_regrouped and not problem and (regrouped := self._tracker.regrouped(saved.loader)):
                self._say(f"Since the checkpoint was saved, {changed}. The stream continues after the last row used.")
                return replace(found, loader=regrouped), None
            found.loader = {}
        if changes and found.status != "running":
            self._say(f"Since the checkpoint was saved, {changed}. Training continues with the next epoch.")
        elif changes:
            self._say(
                f"Since the checkpoint was saved, {changed}. Training continues at batch {found.batches} of epoch "
                f"{found.epoch + 1}, and rows of that epoch may be repeated or missed. Undo this for an exact resume."
            )
        elif self._tracker.is_indexed or not found.batches:
            self._say(f"The position in the data is taken from the step count, because {problem}.")
        return found, "the run's settings have changed" if changes else problem

    def begin_epoch(self, epoch: int) -> Any:
        if self.follows_generators and not self._has_begun:
            found = [self._tracker.find_shifts()]
            self._tracker.shift(gather_object(found) if self.args.parallel_mode == ParallelMode.DISTRIBUTED else found)
        self._tracker.begin(epoch)
        loader = super().begin_epoch(epoch)
        saved = self._saved if self._saved is not None and self._saved.epoch == epoch else None
        self._saved, self._to_replay = saved, 0
        if saved is not None:
            self.skipped(saved.batches)
            self.position.status = saved.status
            if saved.status == "drained":
                self._tracker.restore_workers(saved.loader)
            elif not saved.batches:
                self.seek(loader)
        return loader

    def seek(self, dataloader: Any) -> Any:
        """The loader from `begin_epoch`, set to skip the trained batches, or `None` if accelerate must skip them."""
        saved, tracker = self._saved, self._tracker
        if saved is None or dataloader is not tracker.loader:
            return None
        if saved.status == "drained":
            return []
        self._saved = None
        if tracker.seek(saved, is_usable=not self._replay_because):
            return dataloader
        if tracker.is_indexed:
            if tracker.caveat:
                self._say(tracker.caveat)
            return None
        self._replay_because = self._replay_because or tracker.problem
        self._to_replay = saved.batches
        return dataloader

    def follow(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Passes on the epoch's batches and counts them, after a replay if there must be one."""
        if self.position.status == "drained":
            return
        if self._saved is not None:
            # An override of `get_resumed_dataloader` did not seek this time. If it skips, it finds the same order.
            self._tracker.restore_order(self._saved.loader)
        if self._to_replay:
            self._replay(batches)
        yield from super().follow(batches)

    def _replay(self, batches: Iterator[Any]) -> None:
        because = self._replay_because or "the checkpoint holds no state for the dataset"
        self._say(f"Replaying {self._to_replay:,} batches to find the checkpoint's place, because {because}.")
        hidden = self.args.disable_tqdm or self.args.local_process_index > 0
        with tqdm(total=self._to_replay, desc="Replaying trained batches", unit="batch", disable=hidden) as bar:
            for _ in islice(batches, self._to_replay):
                self._tracker.commit(1)
                bar.update()

    def end_step(self) -> None:
        self._tracker.commit(self._delivered - self.position.batches)
        super().end_step()
        self._tracker.end_step()

    def _loader_state(self) -> dict[str, Any]:
        return self._tracker.state()

    def save(self, folder: str, step: int, control: TrainerControl, evaluated: Iterable[str]) -> None:
        if not self._tracker.left_alone:
            super().save(folder, step, control, evaluated)

    def adopt_eval_loader(self, key: str | None, dataloader: Any) -> None:
        """Persistent workers draw their seed once. If that was before the checkpoint, it must not be drawn again."""
        if key in self.position.evaluated and self.args.dataloader_persistent_workers:
            getattr(dataloader, "base_dataloader", dataloader).generator = torch.Generator()

    def close(self) -> None:
        """Lets persistent workers go. The position can still be saved."""
        self._tracker.close()
