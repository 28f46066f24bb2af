"""Stops a run whose loss or weights are no longer finite, before it can save them."""

import os
from collections.abc import Iterable
from typing import Any

import torch

from .trainer_callback import TrainerCallback, TrainerControl, TrainerState
from .trainer_pt_utils import nested_gather
from .trainer_resume.saving.finite_weights import weights_are_finite
from .trainer_utils import PREFIX_CHECKPOINT_DIR
from .training_args import TrainingArguments


_NEVER = torch.iinfo(torch.int32).max
_ACCELERATOR_CHECK_STEPS = 50


class NonFiniteLossError(FloatingPointError):
    """Raised by [`NonFiniteLossCallback`], on every process, when the loss or the weights are NaN or infinite."""

    # `utils/check_docstrings.py` needs a signature, which built-in exceptions lack.
    def __init__(self, *args: object) -> None:
        super().__init__(*args)


class NonFiniteLossCallback(TrainerCallback):
    """
    A [`TrainerCallback`] that raises [`NonFiniteLossError`] on every process once the training loss or the weights
    are NaN or infinite. No checkpoint is written or deleted from then on.

    It sees the loss of every batch, whatever `logging_nan_inf_filter` is, and keeps its record on the device. The
    record is read every `check_steps` steps and before each log. The weights are checked too before each evaluation
    and checkpoint, and at the end of each epoch and of training.

    Args:
        check_steps (`int`, *optional*):
            The most steps between two checks, each of which waits for the device. Defaults to 1 on a CPU and to 50
            elsewhere. The error names the first bad step in any case.
        max_skipped_steps (`int`, *optional*, defaults to 50):
            With fp16, the loss scaler skips a step whose loss is not finite, which does no harm. A run stops only if
            the loss is not finite in more than this many steps in a row, since it has then ceased to train.
    """

    def __init__(self, check_steps: int | None = None, max_skipped_steps: int = 50) -> None:
        if check_steps is not None and check_steps < 1:
            raise ValueError(f"`check_steps` must be at least 1, not {check_steps}.")
        if max_skipped_steps < 0:
            raise ValueError(f"`max_skipped_steps` must be at least 0, not {max_skipped_steps}.")
        self.check_steps = check_steps
        self.max_skipped_steps = max_skipped_steps
        self._reset(torch.device("cpu"), step=0)

    def _reset(self, device: torch.device, step: int) -> None:
        self._step_is_finite = torch.ones((), dtype=torch.bool, device=device)
        self._bad_steps_in_a_row = torch.zeros((), dtype=torch.int32, device=device)
        self._first_bad_step = torch.full((), _NEVER, dtype=torch.int32, device=device)
        self._saved_step = step
        self._scales_loss = False

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._reset(args.device, state.global_step)
        scaler = getattr(kwargs["optimizer"], "scaler", None)
        self._scales_loss = scaler.is_enabled() if scaler is not None else bool(args.fp16 and args.deepspeed)

    def on_substep_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._step_is_finite &= kwargs["loss"].isfinite().all()

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        is_finite = self._step_is_finite & kwargs["loss"].isfinite().all()
        self._step_is_finite.fill_(True)
        # Whether the scaler skipped the step cannot be asked: with a fused optimizer only the device knows.
        tolerated = self.max_skipped_steps if self._scales_loss else 0
        self._bad_steps_in_a_row.add_(1).masked_fill_(is_finite, 0)
        is_first = (self._bad_steps_in_a_row > tolerated) & (self._first_bad_step == _NEVER)
        self._first_bad_step.masked_fill_(is_first, max(state.global_step + 1 - tolerated, 0))

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        check_steps = self.check_steps or (1 if args.device.type == "cpu" else _ACCELERATOR_CHECK_STEPS)
        if control.should_evaluate:
            self._check(args, state, kwargs["model"])
        elif control.should_log or state.global_step % check_steps == 0:
            self._check(args, state)

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._check(args, state, kwargs["model"])

    def before_save(self, args: TrainingArguments, state: TrainerState, model: torch.nn.Module) -> None:
        """Raises unless the checkpoint that is about to be written is a good one."""
        self._check(args, state, model)
        self._saved_step = state.global_step

    def _check(self, args: TrainingArguments, state: TrainerState, model: torch.nn.Module | None = None) -> None:
        is_finite = torch.ones_like(self._first_bad_step)
        if model is not None:
            is_finite *= weights_are_finite(model, is_finite.device)
        mine = torch.stack([self._first_bad_step, is_finite])
        first_bad_step, all_finite = nested_gather(mine, args.parallel_mode).view(-1, 2).amin(0).tolist()

        if first_bad_step != _NEVER and self._scales_loss:
            fault = (
                f"The loss was not finite at step {first_bad_step} and in the {self.max_skipped_steps} steps after "
                "it, so the fp16 loss scaler skipped them all."
            )
        elif first_bad_step != _NEVER:
            fault = f"The loss was not finite at step {first_bad_step}."
        elif not all_finite:
            fault = f"The weights are not finite after step {state.global_step}."
        else:
            return
        raise NonFiniteLossError(f"{fault} Training has stopped. {self._name_checkpoint(args)} {_fixes(args)}")

    def _name_checkpoint(self, args: TrainingArguments) -> str:
        if not self._saved_step:
            return "This run has written no checkpoint yet."
        path = os.path.join(args.output_dir or "", f"{PREFIX_CHECKPOINT_DIR}-{self._saved_step}")
        return f"The last good checkpoint is {path if os.path.isdir(path) else f'that of step {self._saved_step}'}."


def _fixes(args: TrainingArguments) -> str:
    fixes = ["a lower `learning_rate` or more `warmup_steps`"]
    if args.fp16:
        fixes.insert(0, "`bf16` in place of `fp16`, which overflows in models such as T5")
    if not args.max_grad_norm:
        fixes.append("clipping with `max_grad_norm=1.0`")
    fixes.append("a look at that step's data, since a batch whose labels are all -100 has no mean loss")
    return f"Likely fixes: {'; '.join(fixes)}."


def refuse_non_finite_checkpoint(
    callbacks: Iterable[TrainerCallback], args: TrainingArguments, state: TrainerState, model: torch.nn.Module
) -> None:
    """Lets each [`NonFiniteLossCallback`] veto a checkpoint, whichever callback or signal asked for it."""
    for callback in callbacks:
        if isinstance(callback, NonFiniteLossCallback):
            callback.before_save(args, state, model)
