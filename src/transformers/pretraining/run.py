"""[`pretrain`], the one call behind `transformers pretrain` and `run_t5_mlm.py`: parse, place, plan, train, publish."""

import os
import time
from collections.abc import Callable
from typing import Any

from ..modeling_utils import PreTrainedModel
from ..tokenization_utils_base import PreTrainedTokenizerBase
from ..trainer_callback import TrainerCallback
from .budget.auto_size import with_auto_size
from .budget.dry_run import describe_dry_run
from .budget.forecast import Forecast
from .budget.minutes import with_steps
from .budget.timing import time_run
from .console import say
from .data.outages import reading_once
from .data.prepare import describe_sources, prepare_text
from .data.progress_bars import few_bars
from .job import open_job
from .result import PretrainingRun, result_of, stored_result
from .settings.inputs import Inputs
from .settings.plan import make_plan
from .settings.sizes import AUTO
from .sharing import check_login, upload_finished
from .stages import (
    evaluate,
    load_config,
    open_trainer,
    prepare_model,
    publish,
    recall_training,
    settings_of,
    train,
    workload_of,
)


def pretrain(
    model: "PreTrainedModel | type[PreTrainedModel] | str | os.PathLike | None" = None,
    tokenizer: "PreTrainedTokenizerBase | str | os.PathLike | None" = None,
    train_dataset: Any = None,
    eval_dataset: Any = None,
    transform: Callable[[str], str] | str | None = None,
    callbacks: list[TrainerCallback] | None = None,
    **flags: Any,
) -> PretrainingRun:
    """
    Pretrain a language model, evaluate it, and save it with its tokenizer and a model card.

    Called again with the same arguments, it does only what is left of that run. With no arguments it trains a tiny T5.

    Args:
        model ([`PreTrainedModel`], its class, or `str`, *optional*):
            A model to train in place; a class to build as the flags say; pretrained weights by name; or a `.json` or
            `.yaml` file of flags, which `flags_file` can name too.
        tokenizer ([`PreTrainedTokenizerBase`] or `str`, *optional*):
            By default that of the pretrained model, or one that is trained on the corpus.
        train_dataset (`datasets.Dataset`, `datasets.IterableDataset`, a dict of splits, or `list[str]`, *optional*):
            The text, in place of `train_file` or `dataset_name`.
        eval_dataset (`datasets.Dataset`, `datasets.IterableDataset` or `list[str]`, *optional*):
            The text to evaluate on. By default some of the training text is held out.
        transform (`Callable[[str], str]` or `str`, *optional*):
            A function, or `"module:function"`, through which every document passes before it is tokenized.
        callbacks (`list[TrainerCallback]`, *optional*):
            Further callbacks for the [`Trainer`].
        flags:
            The flags of `transformers pretrain`, by name. They include all of [`TrainingArguments`]. Besides a name,
            `objective` can be an [`Objective`] of your own, or its class.

    Returns:
        [`PretrainingRun`]: The model, the tokenizer, the metrics and the folder.
    """
    # Parse
    objects = {"train_dataset": train_dataset, "eval_dataset": eval_dataset, "transform": transform}
    began, inputs = time.monotonic(), Inputs.gather(flags, model=model, tokenizer=tokenizer, **objects)

    # Place
    with open_job(inputs) as job, reading_once(), few_bars(job):
        if job.start.stage == "finished":
            return upload_finished(job, stored_result(job))

        # Plan
        settings, corpus = settings_of(job), None
        check_login(job)
        if settings.model.size == AUTO:
            job, settings, corpus = with_auto_size(job, settings)
        config = load_config(job, settings)
        text = prepare_text(job, settings, config, corpus)
        if settings.run.prepare_only or (settings.run.dry_run and not job.start.trains):
            say(f"\nThe text is prepared. Without --prepare_only or --dry_run, the run goes on in {job.start.path}")
            return PretrainingRun(str(job.start.path), {}, lambda: (None, text.tokenizer))
        if settings.needs_timing:
            ahead = Forecast(settings, text, time_run(job, settings, config, text), job.start.step)
        if settings.lacks_steps:
            job, settings = with_steps(job, ahead, began)
        describe_sources(text, settings)
        if settings.run.dry_run:
            figures = describe_dry_run(job, settings, ahead)
            return PretrainingRun(str(job.start.path), figures, lambda: (None, text.tokenizer))
        built = prepare_model(job, settings, config, text)
        plan = make_plan(settings, workload_of(job, settings, text, built))

        # Train and publish
        with open_trainer(job, plan, text, built, callbacks) as trainer:
            metrics = train(trainer) if job.start.trains else recall_training(trainer)
            metrics |= evaluate(trainer)
            publish(trainer, metrics)
        return result_of(trainer, metrics)
