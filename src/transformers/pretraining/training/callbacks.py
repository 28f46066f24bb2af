"""The callbacks that every run's Trainer has."""

from collections.abc import Callable
from typing import Any

import torch

from ...trainer_callback import TrainerCallback
from ...trainer_non_finite import NonFiniteLossCallback
from ...training_args import TrainingArguments


class AfterStep(TrainerCallback):
    def __init__(self, action: Callable[[], None]) -> None:
        self.action = action

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.action()


class AfterSave(TrainerCallback):
    def __init__(self, action: Callable[[], None]) -> None:
        self.action = action

    def on_save(self, *args: Any, **kwargs: Any) -> None:
        self.action()


class ZeroGradients(TrainerCallback):
    """An expert that no token chose takes its step too. Under FSDP2 it must, so it does on any hardware."""

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        for group in kwargs["optimizer"].param_groups:
            for weight in group["params"]:
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad


def non_finite_guard(args: TrainingArguments) -> NonFiniteLossCallback:
    """It looks at every log and save. To look in between would wait for a GPU."""
    is_logged = args.device.type != "cpu" and args.logging_strategy == "steps" and args.logging_steps >= 1
    return NonFiniteLossCallback(check_steps=int(args.logging_steps) if is_logged else None)
