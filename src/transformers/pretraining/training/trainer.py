"""The Trainer of [`pretrain`]. Its run can be stopped at any step, and can go on with other hardware."""

import math
import os
import re
import time
from copy import copy
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...data.token_texts import token_byte_lengths
from ...trainer import DEFAULT_PROGRESS_CALLBACK
from ...trainer_callback import PrinterCallback, TrainerCallback
from ...trainer_resume.data.loader_tracker import unprepared
from ...trainer_resume.data.position_recorder import data_seed
from ...trainer_resume.data.regrouping import rest_of_run
from ...trainer_resume.state.run_settings import Differences, SettingChanges
from ...trainer_utils import HubStrategy, TrainOutput
from ...training_args import TrainingArguments
from ...utils.hub import PushInProgress
from ..console import NotebookSlot, say, warn
from ..data.loader import StepLoader
from ..data.outages import StreamDown
from ..data.position import OrderPosition
from ..data.prepare import PreparedText
from ..data.steps import RowOrder
from ..data.trainer_order import ObjectiveCollator
from ..distributed.fsdp import await_unused_weights, own_class, save_description, set_up_fsdp, whole_weights
from ..distributed.signals import Preempted, Signals, outlive_signals
from ..families import FAMILIES, skips_for_short_batches
from ..folder.names import PLOT_NAME, checkpoint_name, files_in
from ..folder.record import RunRecord
from ..folder.uploads import Uploads
from ..job import Job
from ..model.carried_code import carry_code, read_code
from ..model.operations import COUNTED_TYPES, operations_of, peak_of_run
from ..report.examples import show_examples
from ..report.log_lines import Bars, LogLines
from ..report.plot import plot_loss
from ..settings.batch_size import split_step
from ..settings.plan import Plan
from ..settings.schedule import SteadySchedule, is_steady
from ..settings.user_code import remember_consent
from .callbacks import AfterEvaluation, AfterSave, AfterStep, non_finite_guard
from .evaluation import DenoisingTrainer
from .experts import using_every_expert
from .parameter_groups import regroup


_TRAINING_STATE = re.compile(r"data_state|rng_state|optimizer|pytorch_model_fsdp|global_step|\.")
_EXAMPLES_ON_THE_WAY = 1
_NO_BATCH = "The training text does not fill one batch. Add text, or use shorter or fewer rows."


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


class PretrainingTrainer(DenoisingTrainer):
    """
    Trains `model` on `text` as `plan` says. The job's folder deletes old checkpoints in place of [`Trainer`], which
    would go by their names.

    Attributes:
        record (`RunRecord`): The run's. Each checkpoint gets a copy, so that it can be resumed wherever it is taken.
        given_model (`PreTrainedModel`): `model`, without what accelerate wraps it in.
        code (`Code`, *optional*): What is saved with it, unless it is a plain one of the library's.
        signals (`Signals`): After a signal to any process, all save a checkpoint of one step and raise `Preempted`.
    """

    model: Any
    push_in_progress: Any
    _resume_changes: _FlagChanges
    _tr_loss: torch.Tensor

    def __init__(self, job: Job, plan: Plan, text: PreparedText, model: Any, callbacks: list[TrainerCallback]) -> None:
        self.job, self.plan, self.text, self.objective, self.given_model = job, plan, text, text.objective, model
        begun, self.predicts = job.start.record, plan.family.architecture.predicts
        self.record = replace(
            begun, plan=begun.plan | dict(plan.chosen), trained_text=text.trained_lists, lost_text=text.lost_text
        )
        self.notebook_plot = NotebookSlot()
        self.signals, self._bars, self._has_folder = Signals(), Bars(), False
        self._position: OrderPosition | None = None
        self._checkpoint_record: RunRecord | None = None
        self._model_files: list[str] = []
        self._saved_step, self._saved_at = job.start.step, time.monotonic()
        self._earlier_tokens = self._agreed_tokens = 0
        self.code = read_code(model, is_object=job.inputs.model is not None)
        if job.start.trains and self.code and self.code.obstacle:
            warn(f"The model's code is not saved with it: {self.code.obstacle}. The Auto classes will not load it.")

        # Trainer changes its arguments, and the plan must stay as it is.
        args = copy(plan.training)
        args.save_total_limit = None
        # In this order, a first step whose loss is not finite takes nothing over.
        callbacks = [
            non_finite_guard(args),
            AfterStep(self._take_over_folder),
            AfterEvaluation(self._report),
            *callbacks,
        ]
        # Last, so that the files which other callbacks add to a checkpoint go with it.
        callbacks.append(AfterSave(self._tidy_checkpoints))
        super().__init__(
            model=model,
            args=args,
            data_collator=ObjectiveCollator(text.objective),
            train_dataset=text.rows.train,
            eval_dataset=text.rows.validation,
            processing_class=text.tokenizer,
            callbacks=callbacks,
            token_bytes=token_byte_lengths(text.tokenizer),
            eval_sources=text.rows.validation_rows,
        )
        self.remove_callback(PrinterCallback if args.disable_tqdm else DEFAULT_PROGRESS_CALLBACK)
        if not args.disable_tqdm:
            self.add_callback(self._bars)
        self._resume_changes = _FlagChanges()
        self._uploads = Uploads(job.folder, str(self.hub_model_id), plan.values)
        is_exact = plan.model_type in COUNTED_TYPES or plan.family.head
        self._operations = operations_of(model, plan.model_type, plan.objective.mlm_probability) if is_exact else None
        if plan.run.peak_tflops and not self._operations:
            raise ValueError(f"The operations of {type(model).__name__} are not counted. Drop --peak_tflops.")

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        set_up_fsdp(self)

    def autocast_smart_context_manager(self, *args: Any, **kwargs: Any) -> Any:
        # accelerate leaves autocast out under FSDP2, and the loss would be taken in the gathered weights' precision.
        if self.accelerator.is_fsdp2:
            return self.accelerator.autocast()
        return super().autocast_smart_context_manager(*args, **kwargs)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        is_new, optimizer = self.optimizer is None, super().create_optimizer(*args, **kwargs)
        if is_new:
            regroup(optimizer, self.model, self.plan)
        return optimizer

    def create_scheduler(self, num_training_steps: int, *args: Any, **kwargs: Any) -> Any:
        # Only Trainer knows the steps of a run that counts epochs.
        recorded, self.record.decay = self.job.start.record.decay, []
        if is_steady(self.plan.values):
            first, step = self.plan.values.get("first_steps"), self.state.global_step
            steady = SteadySchedule.of(self.plan.training, first, num_training_steps, step, recorded)
            self.args.warmup_steps, self.args.lr_scheduler_kwargs = steady.warmup_steps, steady.options
            self.record.decay = steady.decay
        return super().create_scheduler(num_training_steps, *args, **kwargs)

    # The data

    def get_train_dataloader(self) -> Any:
        args = self.args
        if total := self.plan.run.total_batch_size:
            # `auto_find_batch_size` may have lowered the batch.
            gpus = max(args.n_gpu, 1)
            most = max(self._train_batch_size // gpus, 1)
            size, args.gradient_accumulation_steps = split_step(total, args.world_size * gpus, most)
            self._train_batch_size = size * gpus
        if self.plan.run.data_order == "trainer":
            base = unprepared(loader := super().get_train_dataloader())
            base.worker_init_fn = partial(outlive_signals, then=base.worker_init_fn)
            return loader
        rows = self.get_total_train_batch_size(args)
        if rows != self._train_batch_size * args.gradient_accumulation_steps * args.world_size:
            raise ValueError("Tensor and context parallelism need Trainer's data loader. Pass --data_order trainer.")
        order = RowOrder(self.train_dataset, self.objective, data_seed(args), rows, args.dataloader_drop_last)
        if not order.steps_left(0):
            raise ValueError(_NO_BATCH)
        self._position = OrderPosition(StepLoader(order, args, self._train_batch_size, self.job.processes))
        if checkpoint := self.job.start.checkpoint:
            self._position.restore(checkpoint, self._saved_step)
        return self._position.loader

    def num_examples(self, dataloader: Any) -> int:
        return len(dataloader.order.rows) if isinstance(dataloader, StepLoader) else super().num_examples(dataloader)

    def set_initial_training_values(self, args: TrainingArguments, dataloader: Any) -> Any:
        epochs, per_epoch, *others, max_steps = super().set_initial_training_values(args, dataloader)
        if self._position is not None and self._position.is_shifted and not dataloader.order.is_stream:
            place = dataloader.epoch, self._saved_step, dataloader.order.steps_left(dataloader.place)
            epochs, max_steps = rest_of_run(args, *place, epochs, per_epoch, max_steps)
        return epochs, per_epoch, *others, max_steps

    def _new_data_position(self, dataloader: Any) -> Any:
        if self._position is not None:
            return self._position
        position = super()._new_data_position(dataloader)
        # A run's noise follows from its flags alone.
        position.follows_generators = False
        return position

    # The steps

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        peak = peak_of_run(self.args, self.plan.run.peak_tflops)
        self.add_callback(lines := LogLines(self._count_tokens, self._operations is not None, peak))
        self._saved_at = time.monotonic()
        try:
            with using_every_expert(self.given_model):
                output = super().train(*args, **kwargs)
        finally:
            if self._data_position is not None:
                self._data_position.close()
            self._bars.close()
            self.remove_callback(lines)
        if self.state.global_step == 0:
            raise ValueError(_NO_BATCH)
        self._take_over_folder()
        if self.state.global_step == self._initial_global_step:
            # Only the end was left to do, which has no speed.
            for name in [name for name in output.metrics if name.endswith(("_per_second", "_runtime"))]:
                del output.metrics[name]
        return output

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super()._prepare_for_training(*args, **kwargs)
        is_plain = own_class(self.given_model).__module__.startswith("transformers.models.")
        is_known = is_plain and self.plan.model_type in FAMILIES and not skips_for_short_batches(self.given_model)
        await_unused_weights(self.model, is_known)
        return prepared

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
        estimate = step * self.get_total_train_batch_size(self.args) * self.plan.objective.max_seq_length
        self._earlier_tokens = int(saved.totals["tokens"] if saved and saved.totals else estimate)
        return position

    def _compare_with_checkpoint(self, args: TrainingArguments) -> None:
        if not self._resume_changes.are_flags_named:
            super()._compare_with_checkpoint(args)

    def training_step(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> torch.Tensor:
        inputs = inputs | self.plan.family.training_inputs
        if self.label_smoother is not None:
            # The model is not given the labels then.
            inputs["decoder_input_ids"] = self.model.prepare_decoder_input_ids_from_labels(inputs["labels"])
        return super().training_step(model, inputs, *args, **kwargs)

    def _ask_others(self) -> tuple[bool, bool]:
        """Whether any process has had a signal, and whether any has a save due by its clock."""
        is_due = 0 < 60 * self.plan.run.save_minutes <= time.monotonic() - self._saved_at
        # Trainer's own loader has put its batches on the device, so there each process counts its tokens for all.
        tokens = self._position.loader.take_tokens() if self._position else 0
        *answers, tokens = self.job.processes.add_up(
            [self.signals.has_come, is_due, tokens], timedelta(seconds=self.args.ddp_timeout)
        )
        if self._position:
            self._tokens = self._agreed_tokens = self._agreed_tokens + tokens
        return answers[0] > 0, answers[1] > 0

    def _maybe_log_save_evaluate(
        self, tr_loss: torch.Tensor, grad_norm: Any, model: nn.Module, trial: Any, *args: Any, **kwargs: Any
    ) -> None:
        is_signalled, is_due = self._ask_others()
        step, control = self.state.global_step, self.control
        is_due |= bool(self.plan.run.save_minutes) and control.should_training_stop
        is_due |= self.record.decay[:1] == [step] and self.plan.given.get("save_strategy") != "no"
        control.should_save |= is_due and step > self._saved_step
        # All of the validation text is scored next.
        control.should_evaluate &= not ("sampled_rows" in self.plan.values and step == self.state.max_steps)
        try:
            if is_signalled:
                raise Preempted
            super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, *args, **kwargs)
        except Preempted:
            # The checkpoint says what was still to be logged or evaluated, and the resume does that.
            self._save_before_leaving()
            raise

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().get_batch_samples(*args, **kwargs)
        except StreamDown as error:
            self._save_before_leaving()
            step = self.state.global_step
            raise StreamDown(f"{error} The same command continues the run from step {step:,}.") from error

    def _save_before_leaving(self) -> None:
        if self.state.global_step > self._saved_step:
            self._save_checkpoint(self.model_wrapped, None)
            self.control = self.callback_handler.on_save(self.args, self.state, self.control)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> TrainOutput:
        # The losses since the last log would be those of this process alone.
        self._tr_loss = self.accelerator.reduce(self._tr_loss, "mean")
        return super()._finalize_training(*args, **kwargs)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        if self._ask_others()[0]:
            raise Preempted
        return super().prediction_step(*args, **kwargs)

    def _stride(self, rows: Any) -> int:
        sample = self.plan.values.get("sampled_rows")
        return math.ceil(len(rows) / sample) if sample and self.is_in_train else 1

    @property
    def scored_rows(self) -> int:
        """In the last evaluation."""
        return len(self._scored)

    def show_examples(self, metrics: dict[str, float], count: int) -> None:
        # A sharded model cannot generate on one rank alone.
        if self.args.process_index == 0 and not (self.is_fsdp_enabled or self.is_deepspeed_enabled):
            show_examples(self.given_model, self.plan, self.text, metrics, count)

    def _report(self) -> None:
        """Refreshes the plot and the examples. The run's end has its own."""
        if not (self.is_in_train and self._has_folder) or self.state.global_step == self.state.max_steps:
            return
        self.show_examples({}, _EXAMPLES_ON_THE_WAY)
        if (folder := self.job.folder).is_locked:
            folder.clear_staging()
            (figure := plot_loss(self.state.log_history)).savefig(folder.staging / PLOT_NAME)
            folder.publish(self.record, "training")
            self.notebook_plot.show(figure)

    def _score(self, model: nn.Module, inputs: dict[str, Any], prefix: str = "") -> tuple[Any, ...]:
        if not hasattr(self.given_model, "short_head"):
            return super()._score(model, inputs, prefix)
        given = {name: inputs[prefix + name] for name in ("input_ids", "attention_mask")}
        scores = model(**given, labels=inputs["labels"], by_token=True)
        return scores["nats"], scores["guesses"], None

    def _count_tokens(self) -> int:
        return self._earlier_tokens + self.tokens_trained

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

    # The folder

    def _take_over_folder(self) -> None:
        """Once training is known to work, and before anything is saved."""
        if self._has_folder:
            return
        folder, start, self._has_folder = self.job.folder, self.job.start, True
        self.record.stage, self.record.was_stopped = "training", False
        self.signals.has_work_to_lose = True
        if folder.is_locked:
            folder.take_over(self.record, start.step, start.replaces)
            remember_consent(self.record.flags, folder.path)

    @property
    def _checkpoint_name(self) -> str:
        return checkpoint_name(self.state.global_step)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        paths = {flag: [os.path.join("..", path) for path in paths] for flag, paths in self.record.paths.items()}
        totals: dict[str, float] = {"tokens": self._count_tokens()}
        self._checkpoint_record = replace(
            self.record, stage="checkpoint", totals=totals, paths=paths, files={}, checkpoints={}
        )
        if self.job.folder.is_locked:
            self.job.folder.begin_checkpoint(self.record, self._checkpoint_name)
        self.job.processes.wait()
        try:
            super()._save_checkpoint(model, trial)
        finally:
            self._checkpoint_record = None
        # The first process may take long over the checksums.
        self.job.processes.wait()
        self._saved_step, self._saved_at = self.state.global_step, time.monotonic()
        if self.job.folder.is_locked:
            self.job.folder.note_checkpoint(self.record, self._checkpoint_name)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        # That was each process's last file, and the checkpoint does not count as whole yet.
        self.job.replicas.copy_across(Path(output_dir))

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if not self.accelerator.is_fsdp2:
            super().save_model(output_dir, _internal_call)
        elif self.is_in_train and "SHARDED" in str(self.accelerator.state.fsdp_plugin.state_dict_type):
            if self.job.processes.rank == 0:
                save_description(self, str(output_dir))
        else:
            weights = whole_weights(self)
            # The class is FSDP2's by now, and `save_pretrained` would copy torch's files as its code.
            type(self.given_model)._auto_class = None
            if self.job.processes.rank == 0:
                self._save(output_dir, state_dict=weights)
        if self.job.processes.rank == 0:
            carry_code(self.given_model, str(output_dir or self.args.output_dir), self.code)
        # Only the first process writes a model, whatever `save_on_each_node` says.
        self.job.replicas.copy_across(Path(output_dir or ""), source=0)
        if self._checkpoint_record is not None and output_dir and self.args.should_save:
            Path(output_dir).mkdir(exist_ok=True)
            # Other processes may have begun to add their parts of the training state.
            self._model_files = [name for name in files_in(Path(output_dir)) if not _TRAINING_STATE.match(name)]
            self._checkpoint_record.save(Path(output_dir))

    @property
    def _before_decay(self) -> list[str]:
        """The checkpoint from which the run can be made longer."""
        return [checkpoint_name(step) for step in self.record.decay[:1]]

    def _tidy_checkpoints(self) -> None:
        if self.job.folder.is_locked:
            self.job.folder.note_checkpoint(self.record, self._checkpoint_name)
            if (limit := self.plan.training.save_total_limit or 0) > 0:
                best = Path(self.state.best_model_checkpoint or "").name
                self.job.folder.rotate(self.record, limit, [self._checkpoint_name, best, *self._before_decay])

    def keep_only_the_best(self) -> None:
        """Under a limit of one, the newest checkpoint stayed beside the best only for a resume."""
        if self.plan.training.save_total_limit == 1 and self.state.best_model_checkpoint:
            self.job.folder.rotate(self.record, 1, [Path(self.state.best_model_checkpoint).name, *self._before_decay])

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """[`Trainer`] would copy the model over whatever is in the run's folder, and upload all that is there."""
        is_busy = self._uploads.running and not self.args.hub_always_push
        if self.is_world_process_zero() and self.args.hub_strategy != HubStrategy.END and not is_busy:
            self.callback_handler.on_push_begin(self.args, self.state, self.control)
            step, is_streamed = self.state.global_step, self.plan.corpus.streaming
            self._uploads.send_checkpoint(Path(checkpoint_folder), self._model_files, step, is_streamed)
            self.push_in_progress = PushInProgress(self._uploads.running)  # type: ignore[arg-type]

    def push_result(self) -> None:
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        if self.is_world_process_zero():
            self._finish_current_push()
            self._uploads.send_result(self.record)
