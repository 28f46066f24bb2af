"""The training data loader of a run: it cuts this process's examples of each step into batches."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from ...training_args import TrainingArguments
from ..distributed.group import Processes
from .lanes import Cursor
from .outages import StreamDown
from .shards import StreamShards
from .steps import Example, RowOrder, StepExamples, WorkerOutput


def _unchanged(output: Any) -> Any:
    return output


def pad_examples(examples: list[Example], pad_token_id: int | None) -> dict[str, torch.Tensor]:
    """One batch of `examples`, each of which is a batch of one."""
    is_ragged = len({each["input_ids"].shape for each in examples}) > 1
    if is_ragged or any("attention_mask" in each for each in examples):
        examples = [{"attention_mask": np.ones_like(each["input_ids"]), **each} for each in examples]
    batch, fills = {}, {"input_ids": pad_token_id or 0, "labels": -100}
    for name in examples[0]:
        rows = [each[name][0] for each in examples]
        padded = np.full((len(rows), max(map(len, rows))), fills.get(name, 0))
        for target, row in zip(padded, rows):
            target[: len(row)] = row
        batch[name] = torch.from_numpy(padded).long()
    return batch


class StepLoader:
    """
    Yields what is left of an epoch, in batches of `batch_size`. Its workers last from one epoch to the next.

    Attributes:
        epoch, place (`int`): The epoch, and how many of its rows all processes have trained on. A stream has one epoch.
        must_replay (`bool`): Whether the lanes are still at their start, though `place` is not.
    """

    def __init__(self, order: RowOrder, args: TrainingArguments, batch_size: int, processes: Processes) -> None:
        self.order, self.args, self.batch_size, self.processes = order, args, batch_size, processes
        self.epoch = self.place = self._tokens = 0
        self.must_replay = False
        self.workers = args.dataloader_num_workers
        if order.is_stream:
            self.workers = min(self.workers, len(order.lanes_of(args.process_index, args.world_size)))
        self._outputs: Any = None
        # Where the workers are, and what they have said of the step that is being trained on.
        self._next: tuple[int, int] | None = None
        self._moved: dict[tuple[str, int], Cursor] = {}

    def __len__(self) -> int:
        if self.order.is_stream:
            raise TypeError("A stream has no length.")
        return int(self.order.steps_left(0)) * self.args.gradient_accumulation_steps

    @property
    def end_of_dataloader(self) -> bool:
        return not self.order.steps_left(self.place)

    def _start(self) -> None:
        self.close()
        args = self.args
        steps = StepExamples(self.order, args.process_index, args.world_size, self.epoch, self.place, self.must_replay)
        options: dict[str, Any] = {"num_workers": self.workers, "prefetch_factor": args.dataloader_prefetch_factor}
        options["multiprocessing_context"] = args.dataloader_multiprocessing_context
        # With a generator of its own, starting the workers does not change the model's dropout.
        self._outputs = iter(DataLoader(steps, None, collate_fn=_unchanged, generator=torch.Generator(), **options))

    def _next_outputs(self) -> list[WorkerOutput]:
        """If one process cannot reach its stream, none may begin the step."""
        outputs = [next(self._outputs) for _ in range(max(self.workers, 1))]
        if self.order.is_stream and any(isinstance(each.shards, StreamShards) for each in self.order.rows.sources):
            own = next((each for each in outputs if isinstance(each, StreamDown)), None)
            if failure := next(filter(None, self.processes.gather(own)), None):
                raise own or failure
        return outputs

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        order, is_pinned = self.order, self.args.dataloader_pin_memory and self.args.device.type == "cuda"
        while not self.end_of_dataloader:
            if self._next != (self.epoch, self.place):
                self._start()
            outputs = self._next_outputs()
            after = self.place + order.step_rows
            self._next = (self.epoch, after) if order.steps_left(after) else (self.epoch + 1, 0)
            self._moved = {key: cursor for _, moved in outputs for key, cursor in moved.items()}
            found = {key: example for examples, _ in outputs for key, example in examples.items()}
            examples = [found[key] for key in sorted(found)]
            for first in range(0, len(examples), self.batch_size):
                batch = pad_examples(examples[first : first + self.batch_size], order.objective.tokenizer.pad_token_id)
                self._tokens += (
                    int(batch["attention_mask"].sum()) if "attention_mask" in batch else batch["input_ids"].numel()
                )
                if is_pinned:
                    # Trainer's own copy would wait until the device has done all that it was given.
                    batch = {
                        name: each.pin_memory().to(self.args.device, non_blocking=True) for name, each in batch.items()
                    }
                yield batch

    def take_tokens(self) -> int:
        """The input tokens, without padding, that were yielded since the last call."""
        count, self._tokens = self._tokens, 0
        return count

    def commit(self) -> None:
        """Notes that the step whose batches were yielded last has been trained on."""
        self.place, self.must_replay = self.place + self.order.step_rows, False
        for key, cursor in self._moved.items():
            cursors = self.order.rows.cursors
            cursors[key] = cursor._replace(start=cursor.start or cursors[key].start)

    def close(self) -> None:
        # torch stops the workers when their iterator goes.
        self._outputs = self._next = None
