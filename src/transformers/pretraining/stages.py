"""The stages of [`pretrain`], in their order. All processes go through them, and only a locked folder is written to."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from ..configuration_utils import PreTrainedConfig
from ..trainer_callback import EarlyStoppingCallback, TrainerCallback, TrainerState
from ..trainer_utils import has_length, set_seed
from ..utils import CONFIG_NAME
from .console import say, warn
from .data.lanes import LaneRows
from .data.prepare import PreparedText
from .data.tokenizer import former_tokenizer
from .distributed.signals import Preempted
from .families import ENCODER_DECODER, FAMILIES, LIBRARY_TYPE_KEY, library_type, plain_outline
from .folder.names import CARD_NAME, PLOT_NAME, RECORD_NAME, STATE_NAME
from .job import Job
from .model.build import ModelBuilder, left_ordinary, load_weights, require_same_class
from .model.carried_code import code_of
from .model.config import check_config, check_memory, refuse_layer_drop
from .model.embeddings import carry_embeddings
from .model.operations import operations_of
from .model.short_head import fits_short_head, use_short_head
from .model.token_ids import fit_generation, fit_to_tokenizer, take_vocabulary
from .model.trial import try_out
from .objectives.base import make_batch
from .report.card import write_card
from .report.plot import plot_loss
from .report.trackers import tracked
from .settings.arguments import IDLE_FLAGS, ModelArguments
from .settings.flags import declared_defaults
from .settings.hardware import for_processes, for_this_machine
from .settings.plan import Plan, Settings, make_settings
from .settings.recipe import Workload, zero_starts
from .training.fast_step import choose_step
from .training.trainer import PretrainingTrainer
from .tuned_init import tune_initial_values
from .tuned_init.t5 import has_t5_blocks


_EXAMPLES = 4


def settings_of(job: Job) -> Settings:
    start, record = job.start, job.start.record
    values = start.values | {"output_dir": str(start.path), "resume_from_checkpoint": start.checkpoint}
    values = for_processes(for_this_machine(values), job.processes.size, job.replicas.is_shared)
    # The others read what the first process of their node has cached.
    values |= {} if job.replicas.is_leader else {"overwrite_cache": False}
    settings = make_settings(record.flags, values, record.objects, record.model_type)
    if not record.trains:
        say("Only evaluating. Add --do_train to train as well.")
    for name, reason in IDLE_FLAGS.items():
        if record.flags.get(name, declared_defaults()[name]) != declared_defaults()[name]:
            warn(f"--{name} has no effect: {reason}")
    return settings


def _saved_model(job: Job, flags: ModelArguments) -> str | None:
    """The folder whose config to build. A checkpoint without a record gets the model that the flags describe, if they do."""
    if (saved := job.start.saved) is None or not Path(saved, CONFIG_NAME).is_file():
        return None
    is_recorded = Path(saved, RECORD_NAME).exists() or Path(saved).with_name(RECORD_NAME).exists()
    return saved if is_recorded or not (flags.model_name_or_path or flags.config_name or flags.model_type) else None


def load_config(job: Job, settings: Settings) -> PreTrainedConfig:
    """The model's config, with all the checks that can be made before the corpus is read."""
    builder, saved = ModelBuilder(settings.model, job.code("model_class")), _saved_model(job, settings.model)
    if job.inputs.model is not None:
        config = job.inputs.model.config
    else:
        config = builder.saved_config(saved) if saved else builder.config(settings.model_type)
    if settings.family.architecture is not ENCODER_DECODER and not library_type(type(config), ""):
        setattr(config, LIBRARY_TYPE_KEY, settings.model_type)
    if job.inputs.model is None:
        check_config(config)
        if builder.own_class:
            # Preparing the text may take hours, in which its file may be edited.
            code_of(builder.own_class, type(config))  # type: ignore[arg-type]
        # The user's own code may not run without weights.
        is_exempt = builder.own_class or settings.training.deepspeed or settings.run.prepare_only
        if type(config).__module__.startswith("transformers.") and not is_exempt:
            check_memory(builder.outline(config).num_parameters())
    if settings.training.fsdp and job.start.trains:
        refuse_layer_drop(config)
    return config


def prepare_model(job: Job, settings: Settings, config: PreTrainedConfig, text: PreparedText) -> Any:
    """The model, fitted to the tokenizer and the objective. A checkpoint's weights are loaded when training starts."""
    with job.processes.failing_together():
        set_seed(settings.training.seed)
        if (model := job.inputs.model) is None:
            builder, saved = ModelBuilder(settings.model, job.code("model_class")), _saved_model(job, settings.model)
            model = builder.rebuild(config, saved) if saved else builder.build(config, text.tokenizer)
        elif (saved := job.start.saved) and Path(saved, CONFIG_NAME).is_file():
            take_vocabulary(model, saved)
        if former := former_tokenizer(job, settings):
            flags = settings.model
            carry_embeddings(model, former, text.tokenizer, bool(flags.extend_tokenizer or flags.replace_tokenizer))
        fit_to_tokenizer(model, text.tokenizer)
        example = make_batch(text.objective, [text.rows.validation[0]], np.random.default_rng(0))
        is_own_stack = settings.family.architecture is not ENCODER_DECODER and not fits_short_head(model)
        if settings.model_type not in FAMILIES or is_own_stack:
            try_out(model, example)
        fit_generation(model, example["labels"])
        has_own_loss = settings.family.training_inputs or not hasattr(model, "prepare_decoder_input_ids_from_labels")
        if settings.training.label_smoothing_factor and has_own_loss:
            raise ValueError(f"{type(model).__name__} has to compute its own loss. Drop --label_smoothing_factor.")
        if job.start.saved:
            require_same_class(model, job.start.saved)
        if job.start.stage == "trained":
            load_weights(model, job.start.path)
    say(f"The model has {model.num_parameters():,} parameters.")
    return model


def workload_of(job: Job, settings: Settings, text: PreparedText, model: Any) -> Workload | None:
    if not job.start.trains:
        return None
    rows, length, args = text.rows.train, settings.objective.max_seq_length, settings.training
    shape = settings.step_rows, length, text.objective.lengths(length)[1]
    # A variant gets the optimizer that its baseline would.
    counted = model if has_t5_blocks(model) or not settings.family.has_uneven_scales else plain_outline(model.config)
    operations = operations_of(counted, settings.model_type, settings.objective.mlm_probability)
    return Workload(
        model=model,
        is_new=not job.start.saved,
        # Under FSDP, only the first process may have loaded the weights.
        zero_starts=[] if job.start.saved else job.processes.first(lambda: zero_starts(model)),
        rows=rows,
        has_lanes=isinstance(rows, LaneRows),
        steps=max(settings.rows_to_train(rows) / settings.step_rows, 1),
        step_operations=operations.of_batch(*shape) if operations else 0,
        is_on_cpu=args.device.type == "cpu",
        is_bf16=args.bf16,
    )


@contextmanager
def open_trainer(
    job: Job,
    plan: Plan,
    text: PreparedText,
    model: Any,
    callbacks: list[TrainerCallback] | None,
    saves_on_signals: bool = True,
) -> Iterator[PretrainingTrainer]:
    """Meanwhile a signal saves the run before it stops it. Afterwards `model` is an ordinary model again."""
    if job.start.trains and not job.start.saved and plan.model.init == "tuned":
        if own := tune_initial_values(model, plan.training.seed):
            say(f"These tensors, which a plain model lacks, keep their class's values: {', '.join(own)}")
    trainer = PretrainingTrainer(job, plan, text, model, callbacks or [])
    step = job.start.step if job.start.trains else trainer.record.step
    signals = trainer.signals if saves_on_signals else nullcontext()
    with left_ordinary(model), tracked(trainer, trainer.record, job.folder.path, step, plan.values), signals:
        if plan.run.fast_training and fits_short_head(model):
            # Also for a run that only evaluates.
            use_short_head(model)
        try:
            yield trainer
        except Preempted:
            if trainer.signals.was_interrupted:
                raise KeyboardInterrupt from None
            say(f"Stopped by a signal at step {trainer.state.global_step:,}. The same command continues the run.")
            raise


def train(trainer: PretrainingTrainer) -> dict[str, float]:
    """Takes the steps that are left, and saves the model. The run is then `trained`."""
    job, plan, record, rows = trainer.job, trainer.plan, trainer.record, trainer.text.rows.train
    folder, args = job.folder, plan.training
    choose_step(trainer.given_model, plan, trainer.objective, trainer.text.rows.validation, job.processes)
    if args.fp16 and plan.family.has_uneven_scales:
        warn("T5's activations overflow in fp16, and the loss turns to NaN. Use --bf16, or full precision.")
    if plan.run.adafactor and plan.given.get("weight_decay"):
        warn("As in the Flax script, --adafactor applies no --weight_decay. `--optim adafactor` does.")
    if plan.run.total_batch_size:
        split = f"{args.gradient_accumulation_steps} batch(es) of {args.per_device_train_batch_size}"
        say(f"A step has {plan.step_rows:,} rows: {split} on each device.")
    say(f"Training with {plan.optimizer_flags}.")
    metrics = trainer.train(resume_from_checkpoint=job.start.checkpoint).metrics
    metrics |= {"train_samples": len(rows)} if has_length(rows) else {}

    stoppers = [each for each in trainer.callback_handler.callbacks if isinstance(each, EarlyStoppingCallback)]
    is_done = any(each.early_stopping_patience_counter >= each.early_stopping_patience for each in stoppers)
    record.step = trainer.state.global_step
    record.was_stopped = record.step < trainer.state.max_steps and not is_done
    if folder.is_locked:
        folder.clear_staging()
    job.processes.wait()
    trainer.save_model(str(folder.staging), _internal_call=True)
    job.processes.wait()
    trainer.log_metrics("train", metrics)
    if folder.is_locked:
        folder.stage_results("train", metrics)
        folder.stage_results("all", metrics)
        trainer.state.save_to_json(str(folder.staging / STATE_NAME))
        folder.publish(record, "trained", is_whole=True)
        trainer.keep_only_the_best()
    trainer.signals.has_work_to_lose = False
    return metrics


def recall_training(trainer: PretrainingTrainer) -> dict[str, float]:
    """In place of `train`: what an earlier command has trained, if any has."""
    if (start := trainer.job.start).stage != "trained":
        return {}
    trainer.state = TrainerState.load_from_json(str(start.path / STATE_NAME))
    return json.loads((start.path / "train_results.json").read_bytes())


def evaluate(trainer: PretrainingTrainer) -> dict[str, float]:
    """Scores the held-out text, and shows a few examples."""
    args, folder, text = trainer.args, trainer.job.folder, trainer.text
    results = {}
    if args.do_eval:
        results["eval"] = trainer.evaluate() | {"eval_samples": len(text.rows.validation)}
    if args.do_predict and text.rows.test is not None:
        results["test"] = trainer.predict(text.rows.test).metrics or {}
    elif args.do_predict:
        warn(f"--do_predict has nothing to do, because {text.name} has no test split.")
    if folder.is_locked:
        folder.clear_staging()
    for split, metrics in results.items():
        trainer.log_metrics(split, metrics)
        if folder.is_locked:
            folder.stage_results(split, metrics)
    trainer.show_examples(results.get("eval", {}), _EXAMPLES)
    return {name: value for metrics in results.values() for name, value in metrics.items()}


def publish(trainer: PretrainingTrainer, metrics: dict[str, float]) -> None:
    """Adds the results, the plot and the model card to the folder, and uploads it if asked. The run is then `finished`."""
    folder, record, text = trainer.job.folder, trainer.record, trainer.text
    if folder.is_locked:
        folder.stage_results("all", metrics)
    if folder.is_locked and record.trains:
        plot_loss(trainer.state.log_history).savefig(folder.staging / PLOT_NAME)
        trainer.notebook_plot.clear()
        write_card(folder.staging / CARD_NAME, trainer.plan, record, trainer.given_model, trainer.code, text, metrics)
        folder.publish(record, "trained")
    elif folder.is_locked:
        folder.publish_score(record)
    if record.trains and trainer.args.push_to_hub:
        trainer.push_result()
    if folder.is_locked and record.trains:
        folder.finish(record)
    trainer.job.processes.wait()
