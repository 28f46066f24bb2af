"""Records in each checkpoint what its run was given, so that a resume can tell what the user has changed since."""

import json
from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...trainer_callback import TrainerState
from ...training_args import TrainingArguments
from ...utils import logging


logger = logging.get_logger(__name__)

FORMAT_VERSION = 1
SETTINGS_NAME = "run_settings.json"

OPTIMIZER_ARGUMENTS = (
    "optim",
    "optim_args",
    "learning_rate",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
)
SCHEDULE_ARGUMENTS = ("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps")
INTERVAL_ARGUMENTS = ("logging_steps", "eval_steps", "save_steps")
METRIC_ARGUMENTS = ("metric_for_best_model", "greater_is_better")
# The loop reads these as it goes, so nothing in a checkpoint stands in their way.
_LIVE_ARGUMENTS = (
    "logging_strategy",
    "eval_strategy",
    "save_strategy",
    "eval_delay",
    "eval_on_start",
    "save_total_limit",
    "load_best_model_at_end",
    "max_grad_norm",
    "label_smoothing_factor",
    "neftune_noise_alpha",
)
_RECORDED = (*OPTIMIZER_ARGUMENTS, *SCHEDULE_ARGUMENTS, *INTERVAL_ARGUMENTS, *METRIC_ARGUMENTS, *_LIVE_ARGUMENTS)

Differences = dict[str, tuple[Any, Any]]


def plain(value: Any) -> Any:
    """`value` as it comes back from JSON, or `None` if it is not a setting that JSON can hold."""
    if isinstance(value, Enum):
        return plain(value.value)
    if isinstance(value, np.generic) or (isinstance(value, torch.Tensor) and value.numel() == 1):
        return plain(value.item())
    if isinstance(value, Mapping):
        return {str(key): plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return value if isinstance(value, bool | int | float | str) else None


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> Differences:
    """The old and the new value under each name that both have, where the two differ. NaN equals itself."""
    pairs = {name: (plain(before[name]), plain(value)) for name, value in now.items() if name in before}
    return {name: (old, new) for name, (old, new) in pairs.items() if old != new and repr(old) != repr(new)}


def _read(checkpoint: str, step: int) -> dict[str, Any]:
    path = Path(checkpoint, SETTINGS_NAME)
    try:
        record = json.loads(path.read_bytes())
        if (record["version"], record["step"]) != (FORMAT_VERSION, step):
            raise ValueError(f"it has format {record['version']} and is of step {record['step']}")
        return record
    except FileNotFoundError:
        return {}
    except (KeyError, TypeError, ValueError) as error:
        logger.warning(f"{path} cannot be used ({error}), so what has changed is told from the other files.")
        return {}


class SettingChanges:
    """
    How a call of [`Trainer.train`] differs from the one that saved its checkpoint. Both are described as they were
    before their first step, so what a scheduler or a callback did later does not count as a change.

    Attributes:
        now (`dict`): The record of this call, in sections. Each checkpoint gets a copy.
        before (`dict`): The checkpoint's record. It is empty if there is none.
        arguments (`dict`): The old and the new value of each argument that is known to have changed.
        is_length_new (`bool`): Whether the run has another number of steps.
    """

    def __init__(self) -> None:
        self.now: dict[str, Any] = {}
        self.before: dict[str, Any] = {}
        self.arguments: Differences = {}
        self.is_length_new = False
        self._should_log = True

    def begin(self, args: TrainingArguments) -> None:
        arguments = {name: plain(getattr(args, name, None)) for name in _RECORDED}
        self.now = {"arguments": {name: None if value == {} else value for name, value in arguments.items()}}
        self.before, self.arguments, self.is_length_new = {}, {}, False
        self._should_log = args.should_log

    def resume(self, checkpoint: str, state: TrainerState, max_steps: int) -> None:
        """`state` is the checkpoint's own."""
        self.before = _read(checkpoint, state.global_step)
        self.arguments = differences(self.before.get("arguments", {}), self.now["arguments"])
        self.is_length_new = state.max_steps != max_steps
        if self.is_length_new:
            self.name({"max_steps": (state.max_steps, max_steps)})
        self.name(self.among(*_LIVE_ARGUMENTS))

    def among(self, *names: str) -> Differences:
        return {name: self.arguments[name] for name in names if name in self.arguments}

    def name(self, changed: Differences, effect: str = "") -> None:
        """Gives each change a line. `effect` is for one that does anything but take effect."""
        for name, (old, new) in changed.items():
            self.say(f"`{name}` was {old} in the checkpoint and is now {new}. {effect}".strip())

    def say(self, line: str) -> None:
        if self._should_log:
            logger.warning(line)

    def save(self, folder: str, step: int) -> None:
        # There is no record if a subclass runs its own loop.
        if self.now:
            record = {"version": FORMAT_VERSION, "step": step, **self.now}
            Path(folder, SETTINGS_NAME).write_text(json.dumps(record, indent=2), encoding="utf-8")
