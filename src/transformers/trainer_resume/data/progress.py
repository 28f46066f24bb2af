"""Follows the training loop through its data, with the most that the loader and the installed accelerate allow."""

from collections.abc import Callable
from typing import Any

from accelerate.utils import gather_object

from ...training_args import TrainingArguments
from ..adapters.accelerate_loaders import TrackedLoader
from ..adapters.accelerate_self_test import find_problem
from .loader_tracker import LoaderTracker
from .position_restorer import PositionRestorer
from .stream_loader import OpenReader
from .stream_reader import StreamReader


class DataProgress(PositionRestorer):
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
        open_reader (`Callable`, *optional*):
            Makes the `StreamReader` of an iterable dataset.
        hook (`Callable`, *optional*):
            The trainer's `get_resumed_dataloader`. A script that finds its place by itself keeps its own loader.
    """

    def __init__(
        self,
        dataloader: Any,
        args: TrainingArguments,
        batch_size: int,
        replicas: int,
        open_reader: OpenReader = StreamReader,
        hook: Callable[..., Any] | None = None,
    ) -> None:
        def track(loader: Any, seed: int) -> LoaderTracker:
            problem = find_problem(type(loader))  # type: ignore[arg-type]
            if type(loader).__name__ == "DataLoaderDispatcher":
                problem = next(filter(None, gather_object([problem])), None)
            if problem:
                return LoaderTracker(loader, left_alone=problem)
            return TrackedLoader(loader, seed, args.process_index // replicas, open_reader)

        super().__init__(dataloader, args, batch_size, hook, track)
