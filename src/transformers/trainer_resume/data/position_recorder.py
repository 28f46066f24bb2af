"""Follows the training loop through its data, and saves where it is."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from torch.utils.data import IterableDataset

from ...trainer_callback import TrainerControl
from ...trainer_utils import has_length
from ...training_args import TrainingArguments
from .position import Batching, Position


def data_seed(args: TrainingArguments) -> int:
    return args.seed if args.data_seed is None else args.data_seed


def is_indexed(loader: Any) -> bool:
    """Whether `loader` reads a map-style dataset."""
    dataset = getattr(loader, "dataset", None)
    return dataset is not None and not isinstance(dataset, IterableDataset)


class PositionRecorder:
    """
    Counts the batches that one call of [`Trainer.train`] has trained on, which is fewer than it has read.

    Args:
        dataloader (`Iterable`):
            The training data loader.
        args (`TrainingArguments`):
            The run's arguments.
        batch_size (`int`):
            The size of this process's batches.
    """

    def __init__(self, dataloader: Any, args: TrainingArguments, batch_size: int) -> None:
        self.args, self._loader = args, dataloader
        self._length = len(dataloader) if has_length(dataloader) else None
        dataset = getattr(dataloader, "dataset", None)
        settings: Batching = {
            "batch_size": batch_size,
            "accumulation": args.gradient_accumulation_steps,
            "processes": args.world_size,
            "data_seed": data_seed(args),
            "length": len(dataset) if has_length(dataset) else None,  # type: ignore[arg-type]
            "drop_last": args.dataloader_drop_last,
            "split_batches": getattr(args.accelerator_config, "split_batches", False),
        }
        if is_indexed(dataloader):
            settings["sampling_strategy"] = args.train_sampling_strategy
        self.position = Position(settings=settings)
        self._delivered = 0
        self._has_begun = False

    def begin_epoch(self, epoch: int) -> Any:
        """Returns the loader to iterate over in `epoch`."""
        self._has_begun, self._delivered = True, 0
        self.position = replace(self.position, epoch=epoch, batches=0, status="running")
        return self._loader

    def skipped(self, batches: int) -> None:
        """Notes that the epoch starts after `batches` batches, which an earlier run trained on."""
        self._delivered = self.position.batches = batches

    def follow(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Passes on the epoch's batches and counts them."""
        for batch in batches:
            self._delivered += 1
            yield batch

    def end_step(self) -> None:
        """Notes that all the batches passed on so far have been trained on."""
        self.position.batches = self._delivered
        if getattr(self._loader, "end_of_dataloader", False) or self._delivered == self._length:
            self.position.status = "drained"

    def end_epoch(self, control: TrainerControl) -> None:
        if self.position.status == "drained" or control.should_epoch_stop or not control.should_training_stop:
            self.position.status = "closed"

    def _loader_state(self) -> dict[str, Any]:
        return {}

    def save(self, folder: str, step: int, control: TrainerControl, evaluated: Iterable[str]) -> None:
        if not self._has_begun:
            # A subclass runs its own loop, so the position is not known.
            return
        position = replace(self.position, step=step, evaluated=sorted({*self.position.evaluated, *evaluated}))
        if control.should_epoch_stop and position.status == "running":
            position.status = "drained"
        position.loader = self._loader_state()
        position.save(folder, self.args.process_index)
