"""The Trainer of [`pretrain`]: it knows of the run, and a resume takes its settings from the run's plan."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..trainer import DEFAULT_PROGRESS_CALLBACK
from ..trainer_callback import PrinterCallback, TrainerCallback, TrainerControl, TrainerState
from ..trainer_non_finite import NonFiniteLossCallback
from ..trainer_pt_utils import nested_gather
from ..trainer_resume.checksums import JIT_MARK_NAME
from ..trainer_resume.settings import own_settings_kept
from ..trainer_utils import PREFIX_CHECKPOINT_DIR, TrainOutput
from ..training_args import TrainingArguments
from ..utils import hf_api
from .evaluation import DenoisingTrainer
from .objectives.base import Objective, ObjectiveCollator
from .record import RunRecord
from .report import Bars, LogLines, say


class _AfterFirstStep(TrainerCallback):
    def __init__(self, action: Callable[[], None]) -> None:
        self.action, self.is_done = action, False

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.act_once()

    def act_once(self) -> None:
        if not self.is_done:
            self.is_done = True
            self.action()


class PretrainingTrainer(DenoisingTrainer):
    """
    Args:
        objective (`Objective`):
            The task.
        record (`RunRecord`):
            The run's record. Each checkpoint gets a copy, so that it can be resumed wherever it is taken.
        take_over (`Callable`):
            Called once training is known to work, and before anything is saved.

    All other arguments are [`Trainer`]'s.
    """

    optimizer: Any

    def __init__(self, objective: Objective, record: RunRecord, take_over: Callable[[], None], **kwargs: Any) -> None:
        self.objective, self.record = objective, record
        self._take_over = _AfterFirstStep(take_over)
        self._bars = Bars()
        # In this order, a first step whose loss is not finite takes nothing over.
        callbacks = [NonFiniteLossCallback(), self._take_over, *(kwargs.pop("callbacks", None) or ())]
        super().__init__(data_collator=ObjectiveCollator(objective), callbacks=callbacks, **kwargs)
        self.remove_callback(PrinterCallback if self.args.disable_tqdm else DEFAULT_PROGRESS_CALLBACK)
        if not self.args.disable_tqdm:
            self.add_callback(self._bars)
        self._log_lines = LogLines(lambda: int(self._earlier["tokens"]) + self.tokens_trained)
        self.was_preempted = False
        self._earlier = {"tokens": 0.0, "loss": 0.0, "steps": 0.0}
        self._first_step = 0
        self._loss_sum = torch.zeros((), device=self.args.device)
        self._checkpoint_record: RunRecord | None = None

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        self.add_callback(self._log_lines)
        try:
            output = super().train(*args, **kwargs)
        finally:
            self._bars.close()
            self.remove_callback(self._log_lines)
        if self.state.global_step == 0 and not self.was_preempted:
            raise ValueError("The training text does not fill one batch. Add text, or use shorter or fewer rows.")
        self._take_over.act_once()
        if self.state.global_step == self._first_step:
            # Only the end was left to do, which has no speed.
            for name in [name for name in output.metrics if name.endswith(("_per_second", "_runtime"))]:
                del output.metrics[name]
        return output

    def training_step(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> torch.Tensor:
        loss = super().training_step(model, inputs, *args, **kwargs)
        self._loss_sum += loss
        return loss

    def _totals(self) -> dict[str, float]:
        """Over the whole run. All processes must call this together."""
        loss = nested_gather(self._loss_sum, self.args.parallel_mode).mean().item()
        # On the host, so that a long run does not add small losses to a large float32.
        self._earlier["loss"] += loss
        self._loss_sum.zero_()
        steps = self._earlier["steps"] + self.state.global_step - self._first_step
        return {"tokens": self._earlier["tokens"] + self.tokens_trained, "loss": self._earlier["loss"], "steps": steps}

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "train_loss" in logs:
            totals = self._totals()
            logs["train_tokens"] = int(totals["tokens"])
            del logs["train_loss"]
            if totals["steps"]:
                logs["train_loss"] = totals["loss"] / totals["steps"]
        elif "loss" in logs:
            self._totals()
        super().log(logs, start_time)

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, epochs: int, checkpoint: str | None, trial: Any
    ) -> tuple[int, int]:
        position = super()._init_training_state(max_steps, steps_per_epoch, epochs, checkpoint, trial)
        self.state.compute_steps(self.args, max_steps)
        self._first_step = step = self.state.global_step
        if step > max_steps:
            raise ValueError(
                f"{checkpoint} is at step {step:,}, beyond the {max_steps:,} steps asked for. Ask for at least that "
                "many, or name an earlier checkpoint in --resume_from_checkpoint."
            )
        if checkpoint is not None:
            saved = RunRecord.peek(checkpoint)
            self._earlier = dict(saved.totals) if saved and saved.totals else self._estimate_totals()
        return position

    def _estimate_totals(self) -> dict[str, float]:
        """For a checkpoint without a record: from its log, and as if it had had today's batches."""
        logged = {entry["step"]: entry["loss"] for entry in self.state.log_history if "loss" in entry}
        loss = sum(logged[step] * (step - before) for before, step in zip([0, *logged], logged))
        rows = self.state.global_step * self.get_total_train_batch_size(self.args)
        return {"tokens": rows * self.record.plan["max_seq_length"], "loss": loss, "steps": max(logged, default=0)}

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        """Tied weights are saved once. Any other difference means that the checkpoint is of another model."""
        model: Any = self.model
        weights = model.state_dict(keep_vars=True)
        loaded = {id(weights[name]) for name in weights.keys() - set(load_result.missing_keys)}
        missing = [name for name in load_result.missing_keys if id(weights[name]) not in loaded]
        head = getattr(model.get_output_embeddings(), "weight", None)
        if strange := [name for name in missing if weights[name] is not head] + load_result.unexpected_keys:
            raise ValueError(
                f"The checkpoint does not fit {type(model).__name__}: only one of them has {', '.join(strange[:3])}. "
                "Resume with the model that the run began with, or start a new run."
            )
        super()._issue_warnings_after_load(load_result._replace(missing_keys=missing))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if self.is_deepspeed_enabled:
            return super()._load_optimizer_and_scheduler(checkpoint)
        with own_settings_kept(self.optimizer, self.lr_scheduler):
            super()._load_optimizer_and_scheduler(checkpoint)
            before = self.optimizer.param_groups[0]["lr"]
        after = self.optimizer.param_groups[0]["lr"]
        # Adafactor's own schedule leaves the rate unset.
        if before is not None and before != after:
            say(
                f"Under the new settings, step {self.state.global_step + 1:,} has a rate of {after:.4g}, not {before:.4g}."
            )

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        folder = Path(self.args.output_dir or "", f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
        if (folder / JIT_MARK_NAME).exists():
            self.was_preempted = True
            if not self._take_over.is_done:
                return  # There is nothing new to save, and the folder may still hold another run's checkpoints.
        paths = {flag: [f"../{path}" for path in paths] for flag, paths in self.record.paths.items()}
        self._checkpoint_record = replace(
            self.record, stage="checkpoint", totals=self._totals(), paths=paths, files={}
        )
        try:
            super()._save_checkpoint(model, trial)
        finally:
            self._checkpoint_record = None

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call)
        if self._checkpoint_record is not None and output_dir and self.args.should_save:
            Path(output_dir).mkdir(exist_ok=True)
            self._checkpoint_record.save(Path(output_dir))

    def push_folder(self) -> None:
        """Uploads the run's folder as it is. `push_to_hub` would write the model and a card into it again."""
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        if self.is_world_process_zero():
            self._finish_current_push()
            hf_api().upload_folder(
                repo_id=str(self.hub_model_id),
                folder_path=str(self.args.output_dir),
                commit_message="Pretraining is finished",
                token=self.args.hub_token,
                revision=self.args.hub_revision,
                ignore_patterns=["_*", f"{PREFIX_CHECKPOINT_DIR}-*"],
            )
