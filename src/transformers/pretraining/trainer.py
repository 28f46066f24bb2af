"""The Trainer of [`pretrain`]: it knows of the run, and counts its tokens."""

import os
import re
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..trainer import DEFAULT_PROGRESS_CALLBACK
from ..trainer_callback import PrinterCallback, TrainerCallback, TrainerControl, TrainerState
from ..trainer_non_finite import NonFiniteLossCallback
from ..trainer_resume.state.run_settings import Differences, SettingChanges
from ..trainer_utils import PREFIX_CHECKPOINT_DIR, HubStrategy, TrainOutput
from ..training_args import TrainingArguments
from ..utils import hf_api
from ..utils.hub import PushInProgress
from .families import family_of
from .hub_files import checkpoint_files, fill_outbox, model_files, result_files
from .objectives.base import Objective, ObjectiveCollator
from .operations import COUNTED_TYPES, Operations, peak_of_run
from .outputs import files_in
from .parallel_trainer import ParallelTrainer
from .recipes import head_rate
from .record import RunRecord
from .report import Bars, LogLines, say
from .run_folder import RunFolder
from .tuned_init.t5 import has_t5_blocks


_TRAINING_STATE = re.compile(r"data_state|rng_state|optimizer|pytorch_model_fsdp|global_step|\.")


class _AfterFirstStep(TrainerCallback):
    def __init__(self, action: Callable[[], None]) -> None:
        self.action, self.is_done = action, False

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.act_once()

    def act_once(self) -> None:
        if not self.is_done:
            self.is_done = True
            self.action()


class _AfterSave(TrainerCallback):
    def __init__(self, action: Callable[[], None]) -> None:
        self.action = action

    def on_save(self, *args: Any, **kwargs: Any) -> None:
        self.action()


class _FlagChanges(SettingChanges):
    """A run that has a record has named its changed flags before it trains. What follows from them is left to say."""

    are_flags_named = False

    def name(self, changed: Differences, effect: str = "") -> None:
        # A callback's arguments, which go by `Class.name`, are not flags.
        named = [name for name in changed if self.are_flags_named and "." not in name]
        super().name({name: values for name, values in changed.items() if name not in named}, effect)
        if named and effect:
            self.say(f"--{named[0]}: {effect}")

    def say(self, line: str) -> None:
        say(line)


class _ZeroGradients(TrainerCallback):
    """An expert that no token chose takes its step too. Under FSDP2 it must, so it does on any hardware."""

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        for group in kwargs["optimizer"].param_groups:
            for weight in group["params"]:
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad


def _non_finite_guard(args: TrainingArguments) -> NonFiniteLossCallback:
    """It looks at every log and save. To look in between would wait for a GPU."""
    is_logged = args.device.type != "cpu" and args.logging_strategy == "steps" and args.logging_steps >= 1
    return NonFiniteLossCallback(check_steps=int(args.logging_steps) if is_logged else None)


def _set_apart(optimizer: torch.optim.Optimizer, weights: set[Any], changes: Callable[[dict], dict]) -> None:
    """Moves `weights` into groups of their own, with the `changes` to their groups' settings, if there are any."""
    for group in list(optimizer.param_groups):
        if (moved := [weight for weight in group["params"] if weight in weights]) and (changed := changes(group)):
            group["params"] = [weight for weight in group["params"] if weight not in weights]
            optimizer.add_param_group({**group, **changed, "params": moved})


def _scale_as_if_one(group: dict[str, Any]) -> dict[str, Any]:
    """Steps that are relative to a tensor's size would nearly freeze weights that are stored as their distance from 1."""
    if not group.get("scale_parameter"):
        return {}
    return {"min_scale": 1.0} if "min_scale" in group else {"eps": (group["eps"][0], 1.0)}


def _at_absolute_rate(group: dict[str, Any], factor: float) -> dict[str, Any]:
    """A high rate that was relative to their size would make embeddings grow without bound."""
    if group["lr"] is None:
        raise ValueError("This optimizer sets its own rates, so --embedding_rate cannot apply. Drop it.")
    return {"lr": factor * group["lr"]} | ({"scale_parameter": False} if "scale_parameter" in group else {})


class PretrainingTrainer(ParallelTrainer):
    """
    Args:
        objective (`Objective`):
            The task.
        record (`RunRecord`):
            The run's record. Each checkpoint gets a copy, so that it can be resumed wherever it is taken.
        folder (`RunFolder`):
            The run's folder. It deletes old checkpoints in place of [`Trainer`], which would go by their names.
        take_over (`Callable`):
            Called once training is known to work, and before anything is saved.

    All other arguments are `ParallelTrainer`'s.
    """

    _resume_changes: _FlagChanges
    push_in_progress: Any

    def __init__(
        self, objective: Objective, record: RunRecord, folder: RunFolder, take_over: Callable[[], None], **kwargs: Any
    ) -> None:
        self.objective, self.record, self.folder = objective, record, folder
        self._limit, kwargs["args"].save_total_limit = kwargs["args"].save_total_limit or 0, None
        self._model_files: list[str] = []
        self._uploads: dict[Path, Future] = {}
        self._take_over = _AfterFirstStep(take_over)
        self._bars, self._family = Bars(), family_of(record.model_type)
        # In this order, a first step whose loss is not finite takes nothing over.
        callbacks = [_non_finite_guard(kwargs["args"]), self._take_over, *(kwargs.pop("callbacks", None) or ())]
        callbacks += [_ZeroGradients()] if self._family.has_experts else []
        # Last, so that the files which other callbacks add to a checkpoint go with it.
        callbacks.append(_AfterSave(self._tidy_checkpoints))
        super().__init__(data_collator=ObjectiveCollator(objective), callbacks=callbacks, **kwargs)
        self.remove_callback(PrinterCallback if self.args.disable_tqdm else DEFAULT_PROGRESS_CALLBACK)
        if not self.args.disable_tqdm:
            self.add_callback(self._bars)
        is_counted = record.model_type in COUNTED_TYPES and has_t5_blocks(self.model)
        self._operations = Operations.of(self.model) if is_counted else None
        if self.run.peak_tflops and not is_counted:
            raise ValueError(f"The operations of {type(self.model).__name__} are not counted. Drop --peak_tflops.")
        self._log_lines = LogLines(self._count_tokens, is_counted, peak_of_run(self.args, self.run.peak_tflops))
        self._resume_changes = _FlagChanges()
        self._earlier_tokens = 0
        self._checkpoint_record: RunRecord | None = None

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        self.add_callback(self._log_lines)
        try:
            output = super().train(*args, **kwargs)
        finally:
            self._bars.close()
            self.remove_callback(self._log_lines)
        if self.state.global_step == 0:
            raise ValueError("The training text does not fill one batch. Add text, or use shorter or fewer rows.")
        self._take_over.act_once()
        if self.state.global_step == self._initial_global_step:
            # Only the end was left to do, which has no speed.
            for name in [name for name in output.metrics if name.endswith(("_per_second", "_runtime"))]:
                del output.metrics[name]
        return output

    def _count_tokens(self) -> int:
        return self._earlier_tokens + self.tokens_trained

    def training_step(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> torch.Tensor:
        inputs = inputs | self._family.training_inputs
        if self.label_smoother is not None:
            # The model is not given the labels then.
            inputs["decoder_input_ids"] = self.model.prepare_decoder_input_ids_from_labels(inputs["labels"])
        return super().training_step(model, inputs, *args, **kwargs)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        is_new, optimizer = self.optimizer is None, super().create_optimizer(*args, **kwargs)
        norms = [each for each in self.model.modules() if type(each).__name__ == self._family.offset_norms]
        if is_new and norms:
            _set_apart(optimizer, {norm.weight for norm in norms}, _scale_as_if_one)
        if is_new and (factor := self.run.embedding_rate):
            table, head = self.model.get_input_embeddings(), self.model.get_output_embeddings()
            _set_apart(optimizer, {table.weight}, partial(_at_absolute_rate, factor=factor))
            if has_t5_blocks(self.model) and head.weight is not table.weight:
                factor *= head_rate(self.args.optim, self.model.config.d_model)
                _set_apart(optimizer, {head.weight}, partial(_at_absolute_rate, factor=factor))
        return optimizer

    def floating_point_ops(self, inputs: dict[str, Any]) -> int:
        if self._operations is None:
            return super().floating_point_ops(inputs)
        rows, length = inputs["input_ids"].shape
        return self._operations.of_batch(rows, length, inputs["labels"].shape[1])

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "train_loss" in logs:
            logs["train_tokens"] = self._count_tokens()
            if self.state.global_step == self._initial_global_step and not self._earlier_loss_steps:
                del logs["train_loss"]
        super().log(logs, start_time)

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, epochs: int, checkpoint: str | None, trial: Any
    ) -> tuple[int, int]:
        saved = None if checkpoint is None else RunRecord.peek(checkpoint)
        self._resume_changes.are_flags_named = saved is not None
        position = super()._init_training_state(max_steps, steps_per_epoch, epochs, checkpoint, trial)
        if (step := self.state.global_step) > max_steps:
            raise ValueError(
                f"{checkpoint} is at step {step:,}, beyond the {max_steps:,} steps asked for. Ask for at least that "
                "many, or name an earlier checkpoint in --resume_from_checkpoint."
            )
        # A checkpoint without a record counts as if it had had today's batches.
        estimate = step * self.get_total_train_batch_size(self.args) * self.record.plan["max_seq_length"]
        self._earlier_tokens = int(saved.totals["tokens"] if saved and saved.totals else estimate)
        return position

    def _compare_with_checkpoint(self, args: TrainingArguments) -> None:
        if not self._resume_changes.are_flags_named:
            super()._compare_with_checkpoint(args)

    @property
    def _checkpoint_name(self) -> str:
        return f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        paths = {flag: [os.path.join("..", path) for path in paths] for flag, paths in self.record.paths.items()}
        totals: dict[str, float] = {"tokens": self._count_tokens()}
        self._checkpoint_record = replace(
            self.record, stage="checkpoint", totals=totals, paths=paths, files={}, checkpoints={}
        )
        if self.folder.is_locked:
            self.folder.begin_checkpoint(self.record, self._checkpoint_name)
        self.team.wait()
        try:
            super()._save_checkpoint(model, trial)
        finally:
            self._checkpoint_record = None
        if self.folder.is_locked:
            self.folder.note_checkpoint(self.record, self._checkpoint_name)

    def _tidy_checkpoints(self) -> None:
        if self.folder.is_locked:
            self.folder.note_checkpoint(self.record, self._checkpoint_name)
            if self._limit > 0:
                best = Path(self.state.best_model_checkpoint or "").name
                self.folder.rotate(self.record, self._limit, [self._checkpoint_name, best])

    def keep_only_the_best(self) -> None:
        """Under a limit of one, the newest checkpoint stayed beside the best only for a resume."""
        if self._limit == 1 and self.state.best_model_checkpoint:
            self.folder.rotate(self.record, 1, [Path(self.state.best_model_checkpoint).name])

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call)
        if self._checkpoint_record is not None and output_dir and self.args.should_save:
            Path(output_dir).mkdir(exist_ok=True)
            # Other processes may have begun to add their parts of the training state.
            self._model_files = [name for name in files_in(Path(output_dir)) if not _TRAINING_STATE.match(name)]
            self._checkpoint_record.save(Path(output_dir))

    def _upload(self, folder: Path, files: dict[str, str], message: str, place: str | None = None) -> Future:
        self._uploads = {outbox: job for outbox, job in self._uploads.items() if not job.done()}
        outbox = fill_outbox(self.folder.work, folder, files, self._uploads)
        job = hf_api().upload_folder(
            repo_id=str(self.hub_model_id),
            folder_path=str(outbox),
            path_in_repo=place,
            commit_message=message,
            token=self.args.hub_token,
            revision=self.args.hub_revision,
            run_as_future=True,
        )
        self._uploads[outbox] = job
        return job

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """[`Trainer`] would copy the model over whatever is in the run's folder, and upload all that is there."""
        strategy, folder = self.args.hub_strategy, Path(checkpoint_folder)
        if not self.is_world_process_zero() or strategy == HubStrategy.END:
            return
        jobs: Any = [job for job in self._uploads.values() if not job.done()]
        if jobs and not self.args.hub_always_push:
            return
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        message = f"Step {self.state.global_step:,} of pretraining"
        jobs.append(self._upload(folder, model_files(self._model_files), message))
        if strategy != HubStrategy.EVERY_SAVE:
            files = checkpoint_files(files_in(folder), bool(self.record.plan.get("streaming")))
            place = folder.name if strategy == HubStrategy.ALL_CHECKPOINTS else "last-checkpoint"
            jobs.append(self._upload(folder, files, f"{message}, to resume from", place))
        self.push_in_progress = PushInProgress(jobs)

    def push_result(self) -> None:
        """Uploads the files that the record lists."""
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        if self.is_world_process_zero():
            self._finish_current_push()
            self._upload(self.folder.path, result_files(self.record), "Pretraining is finished").result()
