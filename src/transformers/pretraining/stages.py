"""The work of a run, from the stage that it has reached."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..data.corpus.mixing import describe_shares
from ..data.denoising.collator_t5 import DataCollatorForT5MLM
from ..data.tokenizer_fit import token_byte_lengths
from ..models.auto.tokenization_auto import AutoTokenizer
from ..models.t5.tokenization_t5 import T5Tokenizer
from ..tokenization_utils_base import PreTrainedTokenizerBase
from ..trainer_callback import EarlyStoppingCallback, TrainerCallback, TrainerState
from ..trainer_utils import has_length, set_seed
from .card import write_card
from .choice import Start
from .flags import spell
from .limits import check_config
from .models import ModelBuilder, fit_to_tokenizer, load_weights, require_same_class
from .objectives.base import Objective
from .objectives.span import SpanCorruption
from .outputs import CARD_NAME, PLOT_NAME, RECORD_NAME, STATE_NAME
from .own_code import remember_consent
from .plan import Plan
from .plot import plot_loss
from .report import say, warn
from .request import Request
from .run_folder import RunFolder
from .text import RunText
from .trainer import PretrainingTrainer


class Preempted(SystemExit):
    """SIGTERM has stopped the run after a checkpoint. The status is that of a process which SIGTERM has killed."""

    def __init__(self) -> None:
        super().__init__(143)


class Stages:
    """All processes go through the stages together. Only one that has locked the `folder` publishes anything."""

    def __init__(self, request: Request, start: Start, plan: Plan, folder: RunFolder) -> None:
        self.request, self.start, self.plan, self.folder = request, start, plan, folder
        self.record, self.args = start.resolved.record, plan.training
        self.trains = self.args.do_train and start.stage == "training"
        # Where the run's own config and tokenizer are, once it has saved any.
        self.saved = str(start.path) if start.stage == "trained" else start.checkpoint
        self.builder = ModelBuilder(plan.model, request.code("model_class", asdict(plan.model)))
        self.text = RunText(plan, request, self.record, folder)
        self.metrics: dict[str, float] = {}

    def _objective(self, tokenizer: PreTrainedTokenizerBase) -> Objective:
        noise = self.plan.objective
        return SpanCorruption(DataCollatorForT5MLM(tokenizer, noise.mlm_probability, noise.mean_noise_span_length))

    def _has_saved_config(self) -> bool:
        """A checkpoint without a record is resumed with the model that the flags describe, if they do."""
        flags, saved = self.plan.model, self.saved
        if saved is None or not Path(saved, "config.json").is_file():
            return False
        is_recorded = Path(saved, RECORD_NAME).exists() or Path(saved).with_name(RECORD_NAME).exists()
        return is_recorded or not (flags.model_name_or_path or flags.config_name or flags.model_type)

    def _given_tokenizer(self) -> PreTrainedTokenizerBase | None:
        flags, given = self.plan.model, self.request.tokenizer

        def load(source: str) -> PreTrainedTokenizerBase:
            return AutoTokenizer.from_pretrained(source, trust_remote_code=flags.trust_remote_code, **self.builder.hub)

        if self.saved and Path(self.saved, "tokenizer_config.json").is_file():
            saved = load(self.saved)
            if given is not None and given.get_vocab() != saved.get_vocab():
                raise ValueError(f"`tokenizer` is not the one in {self.saved}, whose embeddings belong to that one.")
            return saved if given is None else given
        if given is not None:
            return given
        if "tokenizer" in self.record.objects:
            raise ValueError("The run was started with a `tokenizer` object, and has not saved it yet. Pass it again.")
        own = self.request.model.name_or_path if "pretrained_model" in self.request.objects else None
        source = flags.tokenizer_name or flags.model_name_or_path or own
        return load(source) if source else None

    def prepare(self, callbacks: list[TrainerCallback] | None) -> None:
        """Checks all that can be checked quickly, and only then turns to the corpus."""
        plan, args, model = self.plan, self.args, self.request.model
        if model is not None:
            config = model.config
        else:
            config = self.builder.saved_config(str(self.saved)) if self._has_saved_config() else self.builder.config()
            check_config(config, is_sharded=bool(args.deepspeed))
        tokenizer = self._given_tokenizer()
        # A tokenizer that is yet to be trained will have these sentinels.
        lengths = self._objective(tokenizer or T5Tokenizer()).lengths(plan.objective.max_seq_length)

        with args.main_process_first(desc="preparing the corpus"):
            self.tokenizer = tokenizer = tokenizer or self.text.train_tokenizer(config.vocab_size)
            if not self.saved:
                has_weights = model is not None or plan.model.model_name_or_path
                self.text.report_fit(tokenizer, config.vocab_size if has_weights else None, self.trains)
            self.data = data = self.text.pack(tokenizer, lengths[0], self.trains)
        say(f"{data.summary()}\nEach becomes {plan.objective.max_seq_length} input and {lengths[1]} label tokens.")
        if self.trains and "dataloader_drop_last" not in self.record.plan:
            # As in the Flax script, an epoch has only full batches, if there is one.
            is_short = has_length(data.train) and len(data.train) < args.train_batch_size * args.world_size
            args.dataloader_drop_last = not is_short
        if data.shares:
            self._report_shares()

        self.model = model = self._make_model(config)
        self.objective = self._objective(tokenizer)
        say(f"The model has {model.num_parameters():,} parameters.")
        if "remove_unused_columns" not in self.record.plan:
            # A `forward` of one's own need not name its arguments.
            args.remove_unused_columns = False
        self.trainer = PretrainingTrainer(
            self.objective,
            self.record,
            self._take_over,
            model=model,
            args=args,
            train_dataset=data.train,
            eval_dataset=data.validation,
            processing_class=tokenizer,
            callbacks=callbacks,
            token_bytes=token_byte_lengths(tokenizer),
            eval_sources=data.validation_rows,
        )

    def _report_shares(self) -> None:
        args, data = self.args, self.data
        batch = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        rows = args.max_steps * batch if args.max_steps > 0 else args.num_train_epochs * len(data.train)
        table, warnings = describe_shares(data.shares, rows * data.length)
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
        if self.saved:
            require_same_class(model, self.saved)
        if self.start.stage == "trained":
            load_weights(model, self.start.path)
        return model

    def _choose_step(self) -> None:
        run, model = self.plan.run, self.model
        is_asked = run.z_loss or "fast_training" in self.record.plan
        if not hasattr(model, "enable_fast_training"):
            if is_asked and run.fast_training:
                raise ValueError(f"--fast_training and --z_loss are for T5's classes, and not {type(model).__name__}.")
        elif model.fast_training is not None and not is_asked:
            say("The fast step stays as it was set up on the model.")
        elif run.fast_training:
            model.enable_fast_training(z_loss=run.z_loss, compile=self.args.device.type == "cuda")
        else:
            model.disable_fast_training()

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
        self._choose_step()
        if args.fp16:
            warn("T5's activations overflow in fp16, and the loss turns to NaN. Use --bf16, or full precision.")
        if self.plan.run.adafactor and record.flags.get("weight_decay"):
            warn("As in the Flax script, --adafactor applies no --weight_decay. `--optim adafactor` does.")
        recipe = {name: value for name in ("optim", "optim_args") if (value := record.plan.get(name))}
        say(f"Training with {spell(recipe | {'learning_rate': args.learning_rate})}.")
        metrics = trainer.train(resume_from_checkpoint=self.start.checkpoint).metrics
        if trainer.was_preempted:
            say(f"Stopped by SIGTERM at step {trainer.state.global_step:,}. The same command continues the run.")
            raise Preempted

        stoppers = [each for each in trainer.callback_handler.callbacks if isinstance(each, EarlyStoppingCallback)]
        is_done = any(each.early_stopping_patience_counter >= each.early_stopping_patience for each in stoppers)
        record.step = trainer.state.global_step
        record.was_stopped = record.step < trainer.state.max_steps and not is_done
        if self.folder.is_locked:
            self.folder.clear_staging()
        trainer.accelerator.wait_for_everyone()
        trainer.save_model(str(self.folder.staging), _internal_call=True)
        trainer.accelerator.wait_for_everyone()
        self._report(
            "train", metrics | ({"train_samples": len(self.data.train)} if has_length(self.data.train) else {})
        )
        if self.folder.is_locked:
            trainer.state.save_to_json(str(self.folder.staging / STATE_NAME))
            if args.push_to_hub:
                # Trainer has copied these from a checkpoint, to upload them.
                record.files |= {path.name: None for path in self.folder.staging.iterdir()}
            self.folder.publish(record, "trained", is_whole=True)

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
            about = (self.objective.name, self.text.corpus.name, self.metrics, data)
            write_card(folder.staging / CARD_NAME, self.plan, self.record, self.model, *about)
            folder.publish(self.record, "trained")
        elif folder.is_locked:
            folder.publish_score(self.record)
        if args.do_train and args.push_to_hub:
            trainer.push_folder()
        if folder.is_locked and args.do_train:
            folder.finish(self.record)
        trainer.accelerator.wait_for_everyone()

    def _show(self) -> None:
        try:
            say(f"\n{self.objective.show(self.model.eval(), self.data.validation)}")
        except Exception as error:
            if type(self.model).__module__.startswith("transformers."):
                raise
            # A `forward` that was written for training may need its labels. That is no reason to lose the results.
            warn(f"No examples are shown, because {type(self.model).__name__} cannot generate: {error!r}")
