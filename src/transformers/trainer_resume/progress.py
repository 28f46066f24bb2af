"""Follows the training loop through its data, saves where it is, and returns there."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from accelerate.utils import gather_object
from torch.utils.data import IterableDataset
from tqdm.auto import tqdm

from ..trainer_callback import TrainerControl, TrainerState
from ..trainer_utils import has_length
from ..training_args import ParallelMode, TrainingArguments
from ..utils import logging
from .adapters.accelerate_loaders import TrackedLoader
from .adapters.accelerate_self_test import find_problem
from .feed import OpenSource
from .position import Position
from .serialization import Frozen, Unsaveable, encode
from .sources import Source


logger = logging.get_logger(__name__)

_BATCH_SIZE, _ACCUMULATION, _PROCESSES = "the batch size", "`gradient_accumulation_steps`", "the number of processes"


def _seeks_itself(hook: Callable[..., Any]) -> bool:
    """Whether `hook` is an override of `get_resumed_dataloader` that has no call of the method that it overrides."""
    names = getattr(getattr(inspect.unwrap(hook), "__code__", None), "co_names", ())
    return {"_data_progress", "get_resumed_dataloader"}.isdisjoint(names)


class DataProgress:
    """
    The position of one call of [`Trainer.train`] in its data.

    Args:
        dataloader (`Iterable`):
            The training data loader.
        args (`TrainingArguments`):
            The run's arguments.
        batch_size (`int`):
            The size of this process's batches.
        replicas (`int`):
            How many neighbouring processes must see the same batches, for tensor or context parallelism.
        open_source (`Callable`, *optional*):
            Makes the `Source` of an iterable dataset.
        hook (`Callable`, *optional*):
            The trainer's `get_resumed_dataloader`. A script that finds its place by itself keeps its own loader.
    """

    def __init__(
        self,
        dataloader: Any,
        args: TrainingArguments,
        batch_size: int,
        replicas: int,
        open_source: OpenSource = Source,
        hook: Callable[..., Any] | None = None,
    ) -> None:
        self.args = args
        seed = args.seed if args.data_seed is None else args.data_seed
        # Why the loader is left as it is, and resumed by the step count alone.
        self._left_alone: str | None = "`get_resumed_dataloader` is overridden"
        if hook is None or not _seeks_itself(hook):
            self._left_alone = find_problem(type(dataloader))  # type: ignore[arg-type]
            if type(dataloader).__name__ == "DataLoaderDispatcher":
                self._left_alone = next(filter(None, gather_object([self._left_alone])), None)
        rank = args.process_index // replicas
        self._tracked = TrackedLoader(dataloader, seed, rank, open_source, leave_alone=bool(self._left_alone))
        self._feed = self._tracked.feed
        self._length = len(dataloader) if has_length(dataloader) else None
        dataset = getattr(dataloader, "dataset", None)
        self._is_indexed = dataset is not None and not isinstance(dataset, IterableDataset)
        settings = {
            _BATCH_SIZE: batch_size,
            _ACCUMULATION: args.gradient_accumulation_steps,
            _PROCESSES: args.world_size,
            "the data seed": seed,
            "the dataset's length": len(dataset) if has_length(dataset) else None,  # type: ignore[arg-type]
            "`dataloader_drop_last`": args.dataloader_drop_last,
            "`split_batches`": getattr(args.accelerator_config, "split_batches", False),
        }
        if self._is_indexed:
            settings["`train_sampling_strategy`"] = args.train_sampling_strategy
        elif self._feed is not None and self._feed.source is not None:
            settings["the number of workers"] = self._feed.num_workers
            settings["`dispatch_batches`"] = self._tracked.is_dispatched
            settings["the dataset"] = self._feed.source.describe()
        self.position = Position(settings=settings)
        self._delivered = 0
        self._has_begun = False
        self._loader_state: Frozen | str | None = None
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
        if self._left_alone:
            if not self.args.ignore_data_skip:
                self._say(f"Trainer restores neither the data's state nor its noise, because {self._left_alone}.")
            return epoch, batches
        saved, problem = self._load(checkpoint, state)
        self.position.evaluated = saved.evaluated
        if self.args.ignore_data_skip:
            if self._feed is not None:
                self._feed.start_afresh(state.global_step, epoch)
            return epoch, batches
        if self._feed is not None and "generators" in saved.loader:
            self._feed.restore_generators(saved.loader)

        changes = saved.changes(self.position.settings)
        if problem or changes:
            saved, problem = self._estimate(saved, state, Position(epoch, batches), problem, changes)
        self._replay_because = self._agree(problem or saved.loader.get("problem"))
        if not self.args.dataloader_in_order and self.args.dataloader_num_workers > 1:
            self._say("With `dataloader_in_order=False`, the batches that were in flight may be repeated or missed.")
        self.resumes_between_epochs = saved.status != "running"
        if saved.status == "closed":
            if self._feed is not None and "workers" in saved.loader:
                self._feed.restore_workers(saved.loader)
            return saved.epoch + 1, 0
        self._saved = saved
        return saved.epoch, saved.batches

    def _load(self, checkpoint: str, state: TrainerState) -> tuple[Position, str | None]:
        try:
            saved, problem = Position.load(checkpoint, self.args.process_index, state.global_step), None
        except Unsaveable as error:
            known = {_BATCH_SIZE: state.train_batch_size} if state.train_batch_size else {}
            saved, problem = Position(settings=known), str(error)
        if self.args.parallel_mode == ParallelMode.DISTRIBUTED:
            # All processes must go to the same batch, also when there are more of them than there are files.
            outcomes = gather_object([(replace(saved, loader={}), problem)])
            if problem := next((each for _, each in outcomes if each), None):
                saved = outcomes[0][0]
        return saved, problem

    def _agree(self, problem: str | None) -> str | None:
        """A dispatcher's processes replay together or not at all, and only the first knows the stream."""
        return gather_object([problem])[0] if self._tracked.is_dispatched else problem

    def _estimate(
        self, saved: Position, state: TrainerState, counted: Position, problem: str | None, changes: dict[str, str]
    ) -> tuple[Position, str | None]:
        """The best position to be had without the saved one, or with other settings than it was saved under."""
        now, before = self.position.settings, {**self.position.settings, **saved.settings}
        changed = "; ".join(changes.values())
        if self._length is not None:
            found = counted
            if "epoch_start" in saved.loader and saved.epoch == counted.epoch and counted.batches:
                found.loader = {"epoch_start": saved.loader["epoch_start"], "next_batch": None}
        else:
            found = replace(saved) if saved.step else Position.of_unsized_data(state, now[_ACCUMULATION])
            rows = found.batches * before[_BATCH_SIZE] * before[_PROCESSES]
            steps = rows // (now[_BATCH_SIZE] * now[_PROCESSES] * now[_ACCUMULATION])
            if changes:
                found.batches = max(steps, found.status == "drained") * now[_ACCUMULATION]
            # A stream's state counts rows, so it outlasts a change in how they are grouped.
            is_regrouped = changes.keys() <= {_BATCH_SIZE, _ACCUMULATION} and self.args.world_size == 1
            if is_regrouped and not problem and saved.loader.get("workers"):
                self._say(f"Since the checkpoint was saved, {changed}. The stream continues after the last row used.")
                return replace(found, loader={**saved.loader, "next_batch": None}), None
            found.loader = {}
        if changes and found.status != "running":
            self._say(f"Since the checkpoint was saved, {changed}. Training continues with the next epoch.")
        elif changes:
            self._say(
                f"Since the checkpoint was saved, {changed}. Training continues at batch {found.batches} of epoch "
                f"{found.epoch + 1}, and rows of that epoch may be repeated or missed. Undo this for an exact resume."
            )
        elif self._is_indexed or not found.batches:
            self._say(f"The position in the data is taken from the step count, because {problem}.")
        return found, "the run's settings have changed" if changes else problem

    def begin_epoch(self, epoch: int) -> Any:
        """Returns the loader to iterate over in `epoch`."""
        self._tracked.begin(epoch)
        self._has_begun = True
        saved = self._saved if self._saved is not None and self._saved.epoch == epoch else None
        self._saved, self._to_replay = saved, 0
        self._delivered = saved.batches if saved else 0
        self.position = replace(self.position, epoch=epoch, batches=self._delivered, status="running")
        if saved is not None:
            self.position.status = saved.status
            if self._feed is not None and saved.status == "drained" and "workers" in saved.loader:
                self._feed.restore_workers(saved.loader)
            elif not saved.batches:
                self.seek(self._tracked.loader)
        return self._tracked.loader

    def seek(self, dataloader: Any) -> Any:
        """The loader from `begin_epoch`, set to skip the trained batches, or `None` if accelerate must skip them."""
        saved, feed = self._saved, self._feed
        if saved is None or dataloader is not self._tracked.loader:
            return None
        if saved.status == "drained":
            return []
        self._saved = None
        if feed is None:
            return self._seek_unknown_loader(saved, dataloader)
        batches = saved.batches * self._tracked.fan_in
        if self._is_indexed:
            feed.skip(batches)
        elif self._replay_because or "workers" not in saved.loader:
            self._to_replay = saved.batches
        else:
            feed.restore_workers(saved.loader)
        if "epoch_start" in saved.loader:
            feed.restore_epoch(saved.loader, next_batch=batches if self._to_replay else 0)
        if self._tracked.filler is not None:
            self._tracked.filler.rows = saved.loader.get("filler")
        return dataloader

    def _seek_unknown_loader(self, saved: Position, dataloader: Any) -> Any:
        name = type(dataloader).__name__
        if "own" in saved.loader and not self._tracked.problem:
            dataloader.load_state_dict(saved.loader["own"].thaw())
        elif self._is_indexed:
            self._say(f"Trainer cannot seed a `{name}`, so its random order and noise may differ after resuming.")
            return None
        else:
            self._replay_because = self._replay_because or self._tracked.problem
            self._to_replay = saved.batches
        return dataloader

    def follow(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Passes on the epoch's batches and counts them, after a replay if there must be one."""
        if self.position.status == "drained":
            return
        if self._saved is not None and self._feed is not None and "epoch_start" in self._saved.loader:
            # An override of `get_resumed_dataloader` did not seek this time. If it skips, it finds the same order.
            self._feed.restore_epoch(self._saved.loader, next_batch=None)
        if self._to_replay:
            self._replay(batches)
        for batch in batches:
            self._delivered += 1
            yield batch

    def _replay(self, batches: Iterator[Any]) -> None:
        because = self._replay_because or "the checkpoint holds no state for the dataset"
        self._say(f"Replaying {self._to_replay:,} batches to find the checkpoint's place, because {because}.")
        hidden = self.args.disable_tqdm or self.args.local_process_index > 0
        with tqdm(total=self._to_replay, desc="Replaying trained batches", unit="batch", disable=hidden) as bar:
            for _ in islice(batches, self._to_replay):
                self._tracked.commit(1)
                bar.update()

    def end_step(self) -> None:
        """Notes that all the batches passed on so far have been trained on."""
        position, loader = self.position, self._tracked.loader
        self._tracked.commit(self._delivered - position.batches)
        position.batches = self._delivered
        if getattr(loader, "end_of_dataloader", False) or position.batches == self._length:
            position.status = "drained"
        if self._feed is None and not self._tracked.problem:
            try:
                self._loader_state = Frozen(loader.state_dict())
            except Exception as error:  # Training must not depend on a method that only a resume needs.
                self._loader_state = f"the data loader's `state_dict` raised {error!r}"

    def end_epoch(self, control: TrainerControl) -> None:
        if self.position.status == "drained" or control.should_epoch_stop or not control.should_training_stop:
            self.position.status = "closed"

    def save(self, folder: str, step: int, control: TrainerControl, evaluated: Iterable[str]) -> None:
        if not self._has_begun or self._left_alone:
            # A subclass runs its own loop or finds its own place, so the position is not known.
            return
        position = replace(self.position, step=step, evaluated=sorted({*self.position.evaluated, *evaluated}))
        if control.should_epoch_stop and position.status == "running":
            position.status = "drained"
        position.loader = {} if self._feed is None else self._feed.position()
        filler = self._tracked.filler
        try:
            if isinstance(self._loader_state, str):
                raise Unsaveable(self._loader_state)
            extras = {"own": self._loader_state, "filler": filler and filler.rows}
            position.loader |= {name: encode(value) for name, value in extras.items() if value is not None}
        except Unsaveable as problem:
            position.loader["problem"] = str(problem)
        position.save(folder, self.args.process_index)

    def adopt_eval_loader(self, key: str | None, dataloader: Any) -> None:
        """Persistent workers draw their seed once. If that was before the checkpoint, it must not be drawn again."""
        if key in self.position.evaluated and self.args.dataloader_persistent_workers:
            getattr(dataloader, "base_dataloader", dataloader).generator = torch.Generator()

    def close(self) -> None:
        """Lets persistent workers go. The position can still be saved."""
        if self._feed is not None:
            self._feed.close()
