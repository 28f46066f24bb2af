"""The work of a run, from the stage that it has reached."""

import json
import math
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..data.corpus.mixing import describe_shares
from ..data.denoising.collator_t5 import raw_tokens
from ..data.tokenizer_fit import token_byte_lengths
from ..tokenization_utils_base import PreTrainedTokenizerBase
from ..trainer_callback import EarlyStoppingCallback, TrainerCallback, TrainerState
from ..trainer_utils import has_length, set_seed
from .arguments import IDLE_FLAGS
from .card import write_card
from .choice import Start
from .disks import Disks
from .families import FAMILIES, family_of, uses_every_weight
from .fitting import check_positions, fit_generation, fit_to_tokenizer, try_out, vocabulary_size
from .flags import declared_defaults
from .limits import check_config, check_memory
from .models import ModelBuilder, give_initial_values, load_weights, require_same_class
from .objectives.base import Objective, make_batch
from .objectives.catalog import build_objective
from .optimizer_choice import settle_optimizer, told_recipe
from .order.lanes import LaneRows
from .outputs import CARD_NAME, PLOT_NAME, RECORD_NAME, STATE_NAME
from .own_code import remember_consent
from .plan import Plan
from .plot import plot_loss
from .report import say, warn
from .request import Request
from .run_folder import RunFolder
from .sharding import refuse_layer_drop
from .signals import Signals
from .step_choice import choose_step
from .text import RunText
from .tokenizer_choice import given_tokenizer, stand_in_tokenizer
from .trainer import PretrainingTrainer


_PREPARED = ("tokenizer-", "validation-", "trained-")


class Stages:
    """All processes go through the stages together. Only one that has locked the `folder` publishes anything."""

    def __init__(self, request: Request, start: Start, plan: Plan, folder: RunFolder, disks: Disks) -> None:
        self.request, self.start, self.plan, self.folder = request, start, plan, folder
        self.disks, self.team, self.signals = disks, disks.team, Signals()
        self.record, self.args = start.resolved.record, plan.training
        self.trains = self.args.do_train and start.stage == "training"
        # Where the run's own config and tokenizer are, once it has saved any.
        self.saved = str(start.path) if start.stage == "trained" else start.checkpoint
        self.builder = ModelBuilder(plan.model, request.code("model_class", asdict(plan.model)))
        self.text = RunText(plan, request, self.record, folder, start.resolved.origin)
        self.metrics: dict[str, float] = {}

    def _objective(self, tokenizer: PreTrainedTokenizerBase, config: Any) -> Objective:
        flags = self.plan.objective
        settings = asdict(flags) | {"byte_sentinels": self.record.plan.get("byte_sentinels")}
        objective = build_objective(settings, self.request.code("objective", asdict(flags)), tokenizer)
        check_positions(config, max(flags.max_seq_length, objective.lengths(flags.max_seq_length)[1]))
        return objective

    def _has_saved_config(self) -> bool:
        """A checkpoint without a record is resumed with the model that the flags describe, if they do."""
        flags, saved = self.plan.model, self.saved
        if saved is None or not Path(saved, "config.json").is_file():
            return False
        is_recorded = Path(saved, RECORD_NAME).exists() or Path(saved).with_name(RECORD_NAME).exists()
        return is_recorded or not (flags.model_name_or_path or flags.config_name or flags.model_type)

    def _config(self) -> Any:
        if self.request.model is not None:
            return self.request.model.config
        builder, is_saved = self.builder, self._has_saved_config()
        config = builder.saved_config(str(self.saved)) if is_saved else builder.config(self.record.model_type)
        check_config(config)
        # The user's own code may not run without weights.
        is_exempt = builder.own_class or self.args.deepspeed or self.plan.run.prepare_only
        if type(config).__module__.startswith("transformers.") and not is_exempt:
            check_memory(builder.outline(config).num_parameters())
        return config

    def _prepare_text(self, tokenizer: PreTrainedTokenizerBase | None) -> None:
        plan, rows = self.plan, vocabulary_size(self.config)
        self.tokenizer = tokenizer = tokenizer or self.text.train_tokenizer(rows)
        self.objective = self._objective(tokenizer, self.config)
        if not self.saved and self.team.rank == 0:
            has_weights = self.request.model is not None or plan.model.model_name_or_path
            self.text.report_fit(tokenizer, rows if has_weights else None, self.trains)
        self.data = self.text.pack(tokenizer, self.objective.lengths(plan.objective.max_seq_length)[0], self.trains)

    def prepare_text(self) -> None:
        """Checks all that can be checked quickly, and only then turns to the corpus."""
        plan, team, is_leader = self.plan, self.team, self.disks.is_leader
        self.config = config = self._config()
        if self.args.fsdp and self.trains:
            refuse_layer_drop(config)
        for name, reason in IDLE_FLAGS.items():
            if self.record.plan.get(name, declared_defaults()[name]) != declared_defaults()[name]:
                warn(f"--{name} has no effect: {reason}")
        tokenizer = given_tokenizer(plan, self.request, self.record, self.saved)
        if tokenizer is None and (stand_in := stand_in_tokenizer(plan)):
            self._objective(stand_in, config)

        # Each finds what those before it have made. A node may have a cache of its own.
        plan.corpus.overwrite_cache &= is_leader
        level = partial(self.disks.level, self.folder.work, lambda name: name.parts[0].startswith(_PREPARED))
        level()
        for is_its_turn in (team.rank == 0, team.rank > 0 and is_leader, not is_leader):
            with team.failing_together():
                if is_its_turn:
                    self._prepare_text(tokenizer)
            level()
        say(self.data.summary())
        if isinstance(self.data.train, LaneRows):
            self._report_lanes(self.data.train.lanes)
        say(f"The objective is {self.objective.name}. {self.objective.summary(plan.objective.max_seq_length)}")

    def _report_lanes(self, lanes: int) -> None:
        self.record.plan["lanes"] = lanes
        say(f"  train: streamed in {lanes:,} lanes")
        processes, workers = self.team.size, self.args.dataloader_num_workers
        if (readers := processes // math.gcd(lanes, processes)) > 1:
            warn(
                f"{processes} processes do not divide {lanes} lanes, so each lane is tokenized by {readers} of them. The "
                f"rows are the same. A new run can avoid that with --stream_lanes {math.lcm(lanes, processes)}."
            )
        if workers > (own := lanes * readers // processes) and "dataloader_num_workers" in self.record.plan:
            warn(f"A process reads {own} of the lanes, so it starts that many workers and not {workers}.")

    def prepare_training(self, callbacks: list[TrainerCallback] | None) -> None:
        plan, args, data, tokenizer = self.plan, self.args, self.data, self.tokenizer
        if self.trains and "dataloader_drop_last" not in self.record.plan:
            # As in the Flax script, an epoch has only full batches, if there is one.
            rows = plan.step_rows // (args.gradient_accumulation_steps if plan.run.data_order == "trainer" else 1)
            args.dataloader_drop_last = not has_length(data.train) or len(data.train) >= rows
        if self.trains and plan.run.total_batch_size:
            split = f"{args.gradient_accumulation_steps} batch(es) of {args.per_device_train_batch_size}"
            say(f"A step has {plan.step_rows:,} rows: {split} on each device.")
        if data.shares:
            self._report_shares()

        with self.team.failing_together():
            self.model = model = self._make_model(self.config)
        say(f"The model has {model.num_parameters():,} parameters.")
        if self.trains:
            settle_optimizer(self.record, plan, model, self.objective, max(self._planned_rows() / plan.step_rows, 1))
        # An object may have been given weights that nothing uses.
        is_plain = self.request.model is None and uses_every_weight(model, self.record.model_type)
        if self.trains and is_plain and args.ddp_find_unused_parameters is None:
            # The search costs time at every step.
            args.ddp_find_unused_parameters = False
        if "remove_unused_columns" not in self.record.plan:
            # A `forward` of one's own need not name its arguments.
            args.remove_unused_columns = False
        self.trainer = PretrainingTrainer(
            self.objective,
            self.record,
            self.folder,
            self._take_over,
            run=plan.run,
            disks=self.disks,
            signals=self.signals,
            model=model,
            args=args,
            train_dataset=data.train,
            eval_dataset=data.validation,
            processing_class=tokenizer,
            callbacks=callbacks,
            token_bytes=token_byte_lengths(tokenizer),
            eval_sources=data.validation_rows,
        )

    def _planned_rows(self) -> float:
        args, train = self.args, self.data.train
        if args.max_steps > 0:
            return args.max_steps * self.plan.step_rows
        # Trainer will refuse a dataset without a length, and say why.
        return args.num_train_epochs * len(train) if has_length(train) else 0

    def _report_shares(self) -> None:
        table, warnings = describe_shares(self.data.shares, self._planned_rows() * self.data.length)
        say(table)
        for warning in warnings:
            warn(warning)

    def _make_model(self, config: Any) -> Any:
        set_seed(self.args.seed)
        if (model := self.request.model) is None:
            is_saved = self._has_saved_config()
            model = (
                self.builder.rebuild(config, str(self.saved))
                if is_saved
                else self.builder.build(config, self.tokenizer)
            )
        fit_to_tokenizer(model, self.tokenizer)
        if self.trains and not self.saved:
            self.record.plan["init"] = give_initial_values(model, self.plan.model.init, self.args.seed, self.record)
        example = make_batch(self.objective, [self.data.validation[0]], np.random.default_rng(0))
        if self.record.model_type not in FAMILIES:
            try_out(model, example)
        fit_generation(model, example["labels"])
        if self.args.label_smoothing_factor and (
            family_of(self.record.model_type).training_inputs
            or not hasattr(model, "prepare_decoder_input_ids_from_labels")
        ):
            raise ValueError(f"{type(model).__name__} has to compute its own loss. Drop --label_smoothing_factor.")
        if self.saved:
            require_same_class(model, self.saved)
        if self.start.stage == "trained":
            load_weights(model, self.start.path)
        return model

    def _take_over(self) -> None:
        self.record.stage, self.record.was_stopped = "training", False
        if self.folder.is_locked:
            self.folder.take_over(self.record, self.start.step, self.start.replaces)
            remember_consent(self.record.flags, self.folder.path)

    def _report(self, split: str, metrics: dict[str, float]) -> None:
        self.trainer.log_metrics(split, metrics)
        self.metrics |= metrics
        if self.folder.is_locked:
            for name, content in ((split, metrics), ("all", self.metrics)):
                text = json.dumps(content, indent=4, sort_keys=True)
                (self.folder.staging / f"{name}_results.json").write_text(text, encoding="utf-8")

    def train(self) -> None:
        """From the stage `training` to `trained`."""
        args, trainer, record = self.args, self.trainer, self.record
        choose_step(self.model, self.plan, record.plan, self.objective, self.data.validation, self.team)
        if args.fp16 and family_of(record.model_type).has_uneven_scales:
            warn("T5's activations overflow in fp16, and the loss turns to NaN. Use --bf16, or full precision.")
        if self.plan.run.adafactor and record.flags.get("weight_decay"):
            warn("As in the Flax script, --adafactor applies no --weight_decay. `--optim adafactor` does.")
        say(f"Training with {told_recipe(self.plan)}.")
        metrics = trainer.train(resume_from_checkpoint=self.start.checkpoint).metrics

        stoppers = [each for each in trainer.callback_handler.callbacks if isinstance(each, EarlyStoppingCallback)]
        is_done = any(each.early_stopping_patience_counter >= each.early_stopping_patience for each in stoppers)
        record.step = trainer.state.global_step
        record.was_stopped = record.step < trainer.state.max_steps and not is_done
        if self.folder.is_locked:
            self.folder.clear_staging()
        self.team.wait()
        trainer.save_model(str(self.folder.staging), _internal_call=True)
        self.team.wait()
        self._report(
            "train", metrics | ({"train_samples": len(self.data.train)} if has_length(self.data.train) else {})
        )
        if self.folder.is_locked:
            trainer.state.save_to_json(str(self.folder.staging / STATE_NAME))
            self.folder.publish(record, "trained", is_whole=True)
            trainer.keep_only_the_best()

    def recall_training(self) -> None:
        """In place of `train`, when an earlier process has done that."""
        self.trainer.state = TrainerState.load_from_json(str(self.start.path / STATE_NAME))
        self.metrics |= json.loads((self.start.path / "train_results.json").read_bytes())

    def evaluate(self) -> None:
        """From the stage `trained` to `finished`."""
        args, trainer, folder, data = self.args, self.trainer, self.folder, self.data
        if folder.is_locked:
            folder.clear_staging()
        if args.do_eval:
            self._report("eval", {**trainer.evaluate(), "eval_samples": len(data.validation)})
        if args.do_predict and data.test is not None:
            self._report("test", trainer.predict(data.test).metrics or {})
        elif args.do_predict:
            warn(f"--do_predict has nothing to do, because {self.text.corpus.name} has no test split.")
        # A sharded model cannot generate on one rank alone.
        if args.process_index == 0 and not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled):
            self._show()

        if folder.is_locked and args.do_train:
            plot_loss(trainer.state, folder.staging / PLOT_NAME, list(data.validation_rows))
            about = (self.objective, self.text.corpus.name, self.metrics, data)
            write_card(folder.staging / CARD_NAME, self.plan, self.record, self.model, *about)
            folder.publish(self.record, "trained")
        elif folder.is_locked:
            folder.publish_score(self.record)
        if args.do_train and args.push_to_hub:
            trainer.push_result()
        if folder.is_locked and args.do_train:
            folder.finish(self.record)
        self.team.wait()

    def _show(self) -> None:
        rows = self.data.validation
        shown = np.stack([raw_tokens(rows[index]) for index in range(0, len(rows), max(len(rows) // 4, 1))[:4]])
        try:
            say(f"\n{self.objective.show(self.model.eval(), shown.astype(np.int64))}")
            if (share := self.metrics.get("eval_blank_accuracy")) is not None:
                say(f"These rows are evenly spaced. Of all held-out blanks, the model fills {share:.1%} exactly.")
        except Exception as error:
            is_ours = all(type(each).__module__.startswith("transformers.") for each in (self.model, self.objective))
            if is_ours and self.record.model_type in FAMILIES:
                raise
            # A `forward` that was written for training may need its labels. That is no reason to lose the results.
            warn(f"No examples are shown, because {type(self.model).__name__} cannot generate: {error!r}")
