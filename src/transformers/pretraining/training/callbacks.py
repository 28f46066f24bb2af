"""The callbacks that every run's Trainer has."""

from collections.abc import Callable
from typing import Any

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


class AfterEvaluation(TrainerCallback):
    def __init__(self, action: Callable[[], None]) -> None:
        self.action = action

    def on_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self.action()


def non_finite_guard(args: TrainingArguments) -> NonFiniteLossCallback:
    """It looks at every log and save. To look in between would wait for a GPU."""
    is_logged = args.device.type != "cpu" and args.logging_strategy == "steps" and args.logging_steps >= 1
    return NonFiniteLossCallback(check_steps=int(args.logging_steps) if is_logged else None)
