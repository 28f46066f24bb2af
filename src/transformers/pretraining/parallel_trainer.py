"""A Trainer whose run can be stopped at any step, and can go on with other hardware."""

import time
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..trainer_callback import TrainerState
from ..trainer_resume.data.loader_tracker import unprepared
from ..trainer_resume.data.position_recorder import data_seed
from ..trainer_resume.data.regrouping import rest_of_run
from ..trainer_utils import TrainOutput
from ..training_args import TrainingArguments
from . import sharding
from .arguments import RunArguments
from .disks import Disks
from .evaluation import DenoisingTrainer
from .order.batch_size import split_step
from .order.loader import StepLoader
from .order.progress import OrderProgress
from .order.steps import Order
from .outputs import STATE_NAME
from .signals import Preempted, Signals, outlive_signals


class ParallelTrainer(DenoisingTrainer):
    """
    Args:
        run (`RunArguments`):
            Says in which order the rows come, how many make a step, and how often to save by the clock.
        disks (`Disks`):
            The processes and their disks.
        signals (`Signals`):
            After a signal to any process, all save a checkpoint of one step and raise `Preempted`.

    All other arguments are [`Trainer`]'s.
    """

    model: Any
    _tr_loss: torch.Tensor

    def __init__(self, run: RunArguments, disks: Disks, signals: Signals, **kwargs: Any) -> None:
        self.run, self.disks, self.team, self.signals = run, disks, disks.team, signals
        self._progress: OrderProgress | None = None
        self._checkpoint: str | None = None
        self._saved_step = self._agreed_tokens = 0
        self._saved_at = time.monotonic()
        super().__init__(**kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        sharding.set_up(self)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> TrainOutput:
        self._checkpoint, self._agreed_tokens, self._saved_at = resume_from_checkpoint, 0, time.monotonic()
        if self._checkpoint:
            self._saved_step = TrainerState.load_from_json(str(Path(self._checkpoint, STATE_NAME))).global_step
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            if self._data_position is not None:
                self._data_position.close()

    def get_train_dataloader(self) -> Any:
        args = self.args
        if self.run.total_batch_size:
            # `auto_find_batch_size` may have lowered the batch.
            replicas = max(args.n_gpu, 1)
            most = max(self._train_batch_size // replicas, 1)
            size, args.gradient_accumulation_steps = split_step(
                self.run.total_batch_size, args.world_size * replicas, most
            )
            self._train_batch_size = size * replicas
        if self.run.data_order == "trainer":
            base = unprepared(loader := super().get_train_dataloader())
            base.worker_init_fn = partial(outlive_signals, then=base.worker_init_fn)
            return loader
        rows = self.get_total_train_batch_size(args)
        if rows != self._train_batch_size * args.gradient_accumulation_steps * args.world_size:
            raise ValueError("Tensor and context parallelism need Trainer's data loader. Pass --data_order trainer.")
        order = Order(self.train_dataset, self.objective, data_seed(args), rows, args.dataloader_drop_last)
        if not order.steps_left(0):
            raise ValueError("The training text does not fill one batch. Add text, or use shorter or fewer rows.")
        self._progress = OrderProgress(StepLoader(order, args, self._train_batch_size), self.team)
        if self._checkpoint:
            self._progress.restore(self._checkpoint, self._saved_step)
        return self._progress.loader

    def num_examples(self, dataloader: Any) -> int:
        return len(dataloader.order.rows) if isinstance(dataloader, StepLoader) else super().num_examples(dataloader)

    def set_initial_training_values(self, args: TrainingArguments, dataloader: Any) -> Any:
        epochs, per_epoch, *others, max_steps = super().set_initial_training_values(args, dataloader)
        if self._progress is not None and self._progress.is_shifted and not dataloader.order.is_stream:
            place = dataloader.epoch, self._saved_step, dataloader.order.steps_left(dataloader.place)
            epochs, max_steps = rest_of_run(args, *place, epochs, per_epoch, max_steps)
        return epochs, per_epoch, *others, max_steps

    def _new_data_position(self, dataloader: Any) -> Any:
        if self._progress is not None:
            return self._progress
        progress = super()._new_data_position(dataloader)
        # A run's noise follows from its flags alone.
        progress.follows_generators = False
        return progress

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super()._prepare_for_training(*args, **kwargs)
        sharding.await_unused_weights(self.model)
        return prepared

    def _ask_others(self) -> tuple[bool, bool]:
        """Whether any process has had a signal, and whether any has a save due by its clock."""
        is_due = bool(self.run.save_minutes) and time.monotonic() - self._saved_at >= 60 * self.run.save_minutes
        # Trainer's own loader has put its batches on the device, so there each process counts its tokens for all.
        tokens = self._progress.loader.take_tokens() if self._progress else 0
        *answers, tokens = self.team.add_up(
            [self.signals.has_come, is_due, tokens], timedelta(seconds=self.args.ddp_timeout)
        )
        if self._progress:
            self._tokens = self._agreed_tokens = self._agreed_tokens + tokens
        return answers[0] > 0, answers[1] > 0

    def _maybe_log_save_evaluate(
        self, tr_loss: torch.Tensor, grad_norm: Any, model: nn.Module, trial: Any, *args: Any, **kwargs: Any
    ) -> None:
        is_signalled, is_due = self._ask_others()
        is_unsaved = self.state.global_step > self._saved_step
        if is_unsaved and self.run.save_minutes and (is_due or self.control.should_training_stop):
            self.control.should_save = True
        try:
            if is_signalled:
                raise Preempted
            super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, *args, **kwargs)
        except Preempted:
            # The checkpoint says what was still to be logged or evaluated, and the resume does that.
            if is_unsaved:
                self._save_checkpoint(model, trial)
                self.control = self.callback_handler.on_save(self.args, self.state, self.control)
            raise

    def _finalize_training(self, *args: Any, **kwargs: Any) -> TrainOutput:
        # The losses since the last log would be those of this process alone.
        self._tr_loss = self.accelerator.reduce(self._tr_loss, "mean")
        return super()._finalize_training(*args, **kwargs)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        if self._ask_others()[0]:
            raise Preempted
        return super().prediction_step(*args, **kwargs)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        super()._save_checkpoint(model, trial)
        # The first process may take long over the checksums.
        self.team.wait()
        self._saved_step, self._saved_at = self.state.global_step, time.monotonic()

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        # That was each process's last file, and the checkpoint does not count as whole yet.
        self.disks.level(Path(output_dir))

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if not self.accelerator.is_fsdp2:
            super().save_model(output_dir, _internal_call)
        elif self.is_in_train and "SHARDED" in str(self.accelerator.state.fsdp_plugin.state_dict_type):
            if self.team.rank == 0:
                sharding.save_description(self, str(output_dir))
        else:
            weights = sharding.whole_weights(self)
            if self.team.rank == 0:
                self._save(output_dir, state_dict=weights)
        # Only the first process writes a model, whatever `save_on_each_node` says.
        self.disks.level(Path(output_dir or ""), source=0)
