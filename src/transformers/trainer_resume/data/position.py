"""The file that says where in its data a checkpoint was saved."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypedDict

from ...trainer_callback import TrainerState
from .older_positions import upgrade
from .serialization import Unsaveable, decode


FORMAT_VERSION = 4
DATA_STATE_NAME = "data_state"


class Batching(TypedDict, total=False):
    """What decides the order and the size of the batches. The last four count for only some kinds of data."""

    batch_size: int
    accumulation: int
    processes: int
    data_seed: int
    length: int | None
    drop_last: bool
    split_batches: bool
    sampling_strategy: str
    workers: int
    is_dispatched: bool
    dataset: str


# What a message calls each setting.
_LABELS = {
    "batch_size": "the batch size",
    "accumulation": "`gradient_accumulation_steps`",
    "processes": "the number of processes",
    "data_seed": "the data seed",
    "length": "the dataset's length",
    "drop_last": "`dataloader_drop_last`",
    "split_batches": "`split_batches`",
    "sampling_strategy": "`train_sampling_strategy`",
    "workers": "the number of workers",
    "is_dispatched": "`dispatch_batches`",
    "dataset": "the dataset",
}


@dataclass
class Position:
    """
    Attributes:
        epoch (`int`): The epoch of the last step.
        batches (`int`): How many of its batches this process has trained on.
        status (`str`): `"drained"` once the epoch has no more batches, `"closed"` once `on_epoch_end` has run too.
        step (`int`): The checkpoint's global step.
        settings (`Batching`): Those that the batches were counted under.
        loader (`dict`): The state of the data loader.
        evaluated (`list[str]`): The evaluation sets whose persistent workers have been started.
    """

    epoch: int = 0
    batches: int = 0
    status: Literal["running", "drained", "closed"] = "running"
    step: int = 0
    settings: Batching = field(default_factory=lambda: Batching())
    loader: dict[str, Any] = field(default_factory=dict)
    evaluated: list[str] = field(default_factory=list)

    def save(self, folder: str, rank: int) -> None:
        path = Path(folder, f"{DATA_STATE_NAME}_{rank}.json")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"version": FORMAT_VERSION, **vars(self)}), encoding="utf-8")

    @classmethod
    def load(cls, folder: str, rank: int, step: int) -> "Position":
        """Raises `Unsaveable`, with the reason, if `folder` has no position that can be used."""
        name = f"{DATA_STATE_NAME}_{rank}.json"
        try:
            content = json.loads(Path(folder, name).read_text(encoding="utf-8"), object_hook=decode)
            version = content.pop("version")
            if version not in range(1, FORMAT_VERSION + 1):
                raise Unsaveable(f"{name} has format {version}, and this release reads up to {FORMAT_VERSION}")
            position = cls(**upgrade(content, version))
        except FileNotFoundError:
            raise Unsaveable(
                f"the checkpoint has no {name} (it was written by another release, or with `save_only_model`)"
            ) from None
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise Unsaveable(f"{name} cannot be read ({error!r})") from error
        if position.step != step:
            raise Unsaveable(f"{name} belongs to step {position.step}")
        return position

    @classmethod
    def of_unsized_data(cls, state: TrainerState, accumulation_steps: int) -> "Position":
        """Recovers a position from `state.epoch`, which counts a stream's epoch as long as the whole run."""
        epoch = max(0, math.ceil(state.epoch or 0) - 1)
        return cls(epoch, round(((state.epoch or 0) - epoch) * state.max_steps * accumulation_steps))

    def changed_settings(self, now: Batching) -> dict[str, str]:
        """The settings that differ from those saved, each with a phrase that says how."""
        return {
            name: f"{_LABELS[name]} was {before} and is now {value}"
            for name, value in now.items()
            if (before := self.settings.get(name, value)) != value
        }
