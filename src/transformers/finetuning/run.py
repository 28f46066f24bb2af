"""`finetune`: read the task, place the run, choose the learning rate, train each seed, publish."""

import json
import os
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

from ..modeling_utils import PreTrainedModel
from ..pretraining.console import say, tolerant_console, warn
from ..pretraining.distributed.group import Processes
from ..pretraining.distributed.launch import launch_processes
from ..pretraining.folder.code_digest import CodeDigest, unchanged_by_use
from ..pretraining.folder.full_disk import explain_full_disk
from ..pretraining.folder.input_digests import InputDigests
from ..pretraining.folder.names import WORK_NAME, cache_folder
from ..pretraining.folder.record import RunRecord
from ..pretraining.folder.run_folder import RunFolder
from ..pretraining.model.carried_code import carry_code
from ..pretraining.model.saved import SavedModel
from ..pretraining.result import PretrainingRun
from ..pretraining.settings.digests import digest
from ..pretraining.settings.flags import LOCATION_FLAGS, SECRETS, Flags, declared_defaults, without
from ..pretraining.settings.flags_file import FILE_SUFFIXES
from ..pretraining.settings.hardware import for_this_machine
from ..pretraining.settings.inputs import Inputs
from ..pretraining.settings.user_code import code_flags, name_of, remember_consent
from ..trainer_callback import TrainerCallback
from ..utils import logging
from .arguments import DEFAULT_OUTPUT_DIR, SPLITS, TaskArguments, gather_flags
from .metrics import metric_of
from .place import place_run
from .pretraining_facts import pretraining_facts
from .recipe import first_rate, plan_training, search_rate
from .results import scores_of, write_card, write_predictions
from .rows import Row
from .splits import load_splits, transformed
from .start_model import load_config, load_tokenizer, new_model, source_language
from .tasks.base import Task, has_classes, report_flaws
from .tasks.kinds import default_prefix, task_class
from .trials import Trials


class FinetuningRun(PretrainingRun):
    """
    What [`finetune`] returns.

    - `model`, `tokenizer`: Of the seed that did best on the validation rows, in evaluation mode.
    - `metrics`: As in `all_results.json`. `test_score` is the mean of `test_scores`, which has one for each seed.
    - `output_dir`: Where all of these were saved. It is not the folder asked for if that one was taken.
    """


def finetune(
    model: "PretrainingRun | str | os.PathLike | None" = None,
    train_dataset: Any = None,
    eval_dataset: Any = None,
    test_dataset: Any = None,
    metric: Callable[[list[str], list[str]], float] | str | None = None,
    model_class: "type[PreTrainedModel] | str | None" = None,
    transform: Callable[[str], str] | str | None = None,
    callbacks: list[TrainerCallback] | None = None,
    **flags: Any,
) -> FinetuningRun:
    """
    Fine-tune a model to give each row's target from its input, score it, and save it with its predictions.

    The validation rows choose the learning rate, unless one is given. Called again with the same arguments, it does
    only what is left of that run.

    Args:
        model ([`PretrainingRun`] or `str`):
            A run or its folder, a checkpoint, or a model on the Hub; or a `.json` or `.yaml` file of flags.
        train_dataset (`datasets.Dataset` or `list[dict]`, *optional*):
            The rows to train on, in place of `train_file`.
        eval_dataset (`datasets.Dataset` or `list[dict]`, *optional*):
            In place of `validation_file`.
        test_dataset (`datasets.Dataset` or `list[dict]`, *optional*):
            In place of `test_file`.
        metric (`str` or `Callable`, *optional*):
            `"exact_match"`, the default, `"word_accuracy"`, `"macro_f1"`, `"chrf"` or `"rouge"`. Or a function from a
            list of predictions and one of targets to a score, of which higher is better.
        model_class (`type` or `str`, *optional*):
            The model's own class. By default the one that this user gave to the run.
        transform (`Callable[[str], str]` or `str`, *optional*):
            A function through which every input and target passes. By default the one that this user gave to the run.
        callbacks (`list[TrainerCallback]`, *optional*):
            Further callbacks for each [`Seq2SeqTrainer`].
        flags:
            The flags of `transformers finetune`, by name. They include most of [`Seq2SeqTrainingArguments`].

    Returns:
        [`FinetuningRun`]: The model, the tokenizer, the metrics and the folder.
    """
    flags, objects = _parse(model, flags, metric=metric, model_class=model_class, transform=transform)
    tables = {"train_dataset": train_dataset, "eval_dataset": eval_dataset, "test_dataset": test_dataset}
    run = _run(without(flags, ["with_control"]), objects, tables, callbacks or [])
    if flags.get("with_control"):
        say("\nThe control, without the pretrained weights:")
        control = {"untrained": True, "output_dir": f"{run.output_dir}-untrained"}
        _run(without(flags, ["with_control"]) | control, objects, tables, callbacks or [])
    return run


def _run(
    flags: Flags, objects: dict[str, Any], tables: dict[str, Any], callbacks: list[TrainerCallback]
) -> FinetuningRun:
    launch = launch_processes(flags)
    with ExitStack() as cleanup, tolerant_console():
        processes = cleanup.enter_context(closing(Processes(range(launch.world_size), launch.process_index)))

        # Read the task
        saved = SavedModel.open(flags["model_name_or_path"], flags, **objects)
        config = load_config(saved, flags)
        rows, counts = load_splits(flags, dict(zip(SPLITS, tables.values())))
        own_metric = metric_of(objects.get("metric") or flags.get("metric", TaskArguments.metric))
        for each in filter(None, (own_metric.function, saved.code("model_class"), saved.code("transform"))):
            cleanup.enter_context(unchanged_by_use(each))
        are_classes, tokenizer = has_classes(rows["train"], own_metric), load_tokenizer(saved, flags, config)
        kind = task_class(flags.get("answers"), config, saved.code("model_class"), are_classes)
        prefix = default_prefix(saved.flags, are_classes)
        task = kind(_as_in_pretraining(rows, saved), own_metric, tokenizer, prefix, flags, config)
        counts.update(task.count_flaws())
        report_flaws(counts)

        # Plan and place
        longest = max(map(task.size, task.examples["validation"]))
        plan = plan_training(flags, config, len(rows["train"]), longest, launch.world_size * max(launch.n_gpu, 1))
        folder, record = _place(flags, plan, saved, task, rows, tables, processes, cleanup)

        # Train and publish
        if record.stage != "finished":
            cleanup.callback(logging.set_tqdm_hook, logging.set_tqdm_hook(_without_a_bar))
            start = partial(new_model, saved, task)
            trials = Trials(folder, record, for_this_machine(plan), task, start, processes, callbacks)
            try:
                _train_and_publish(trials, first_rate(plan, config), counts)
            except Exception as error:
                if explained := explain_full_disk(error, folder.path, cache_folder(flags.get("cache_dir"))):
                    raise explained from error
                raise
        return _result(folder.path, saved, task)


def _without_a_bar(make: Callable[..., Any], args: Any, options: dict[str, Any]) -> Any:
    """Each training loads and saves a model, and their bars would bury its one line."""
    return make(*args, **options | {"disable": True})


def _parse(model: Any, flags: Flags, **code: Any) -> tuple[Flags, dict[str, Any]]:
    """The flags, and the user's own code that is given as objects."""
    if not isinstance(model, str | os.PathLike | None):
        raise TypeError(f"`model` must be a run, its folder or a name, not a {type(model).__name__}. Save it first.")
    objects = {name: each for name, each in code.items() if callable(each)}
    flags = flags | {name: each for name, each in code.items() if each is not None and name not in objects}
    if model is not None:
        name = "flags_file" if os.fspath(model).lower().endswith(FILE_SUFFIXES) else "model_name_or_path"
        if name in flags:
            raise ValueError(f"The first argument is given, so `{name}` would not be used. Pass only one of them.")
        flags[name] = os.fspath(model)
    flags = without(gather_flags(flags), objects)
    own = without(getattr(model, "_own_code", {}), [*flags, "objective"])
    inherited = {name: each for name, each in own.items() if each}
    return flags, inherited | objects


def _as_in_pretraining(rows: dict[str, list[Row]], saved: SavedModel) -> dict[str, list[Row]]:
    if name := saved.lacking_transform:
        raise ValueError(
            f"The model was trained under the transform {name}. Name it in --transform module:function or, if these "
            "rows are in that form already, pass --transform builtins:str."
        )
    transform = saved.code("transform")
    return {split: transformed(each, transform) for split, each in rows.items()} if transform else rows


def _place(
    flags: Flags,
    plan: Flags,
    saved: SavedModel,
    task: Task,
    rows: dict[str, list[Row]],
    tables: dict[str, Any],
    processes: Processes,
    cleanup: ExitStack,
) -> tuple[RunFolder, RunRecord]:
    """The first process locks the folder, until `cleanup`."""
    wanted = Path(flags.get("output_dir", DEFAULT_OUTPUT_DIR)).expanduser().resolve()
    inherited = without(code_flags(saved.flags), ["objective", *saved.objects])
    codes = {"src_lang": source_language(saved), "tgt_lang": saved.flags.get("tgt_lang")}
    inherited |= {name: code for name, code in codes.items() if code}
    derived = {"metric": task.metric.name, "prefix": task.prefix, "do_train": True}
    derived["pretraining"] = {} if flags.get("untrained") else pretraining_facts(Path(saved.source), saved.record)
    record = RunRecord(
        without(flags, (*SECRETS, *LOCATION_FLAGS)),
        without(plan, (*SECRETS, *LOCATION_FLAGS)) | inherited | derived,
        overwrote=bool(flags.get("overwrite_output_dir")),
        objects={name: name_of(each) for name, each in (saved.objects | tables).items() if each is not None},
        kind="finetuning",
        tracked_as={"trials": uuid4().hex} if flags.get("report_to") else {},
    )
    folders: list[RunFolder] = []

    def place() -> tuple[Path, RunRecord]:
        model = {"model_name_or_path": saved.source, "cache_dir": flags.get("cache_dir")} | inherited
        inputs = Inputs({}, model_class=saved.code("model_class"))
        digests = InputDigests(inputs, without(model, ["transform"]), wanted / WORK_NAME)
        digests.steady |= {f"{split} rows": digest(each) for split, each in rows.items()}
        digests.steady["tokens"] = digest(task.examples)
        if task.metric.is_own:
            digests.add_code("metric", CodeDigest(task.metric.function))
        folder, placed = place_run(wanted, digests.noted_in(record), digests, saved.source)
        cleanup.callback(folder.release)
        folders.append(folder)
        remember_consent(inherited, folder.path)
        return folder.path, placed

    path, record = processes.first(place)
    with processes.failing_together():
        if RunRecord.peek(path) is None:
            raise ValueError(f"Not every node sees {path}. Fine-tune on one node, or in a folder that they share.")
    return folders[0] if folders else RunFolder(path), record


def _train_and_publish(trials: Trials, first: float, counts: Counter[str]) -> None:
    folder, record, plan, task = trials.folder, trials.record, trials.record.plan, trials.task
    seed: int = (declared_defaults() | plan)["seed"]
    say(f"Each training has {plan['max_steps']:,} steps of {plan['total_batch_size']:,} rows, with {plan['optim']}.")
    rate = plan.get("learning_rate")
    if rate is None:
        rate = search_rate(first, lambda rate: trials.train(rate, seed).merit)
        say(f"The validation rows choose a learning rate of {rate:g}.")
    chosen = [trials.train(rate, (seed + index) % 2**32) for index in range(plan.get("seeds", TaskArguments.seeds))]
    if failed := [each for each in chosen if not each.predictions]:
        raise FloatingPointError(f"{failed[0]}. Pass a lower --learning_rate, and --bf16 in place of any --fp16.")
    predictions = {"validation": [each.predictions for each in chosen]}
    predictions |= {"test": [trials.test(each) for each in chosen]} if "test" in task.splits else {}

    def publish() -> None:
        best = max(chosen, key=lambda trial: trial.merit)
        model = trials.model_of(best)
        tried = {
            f"{r:g}": each.score for (r, s), each in sorted(trials.done.items()) if s == seed and each.predictions
        }
        metrics: dict[str, Any] = {"learning_rate": rate, "validation_score_by_rate": tried, **counts}
        metrics |= {"seed": best.seed, "seeds": [each.seed for each in chosen], "parameters": model.num_parameters()}
        metrics["runtime"] = sum(each.seconds for each in trials.done.values())
        folder.clear_staging()
        for split, by_seed in predictions.items():
            metrics |= scores_of(task, split, by_seed)
            write_predictions(folder.staging, split, task.splits[split], by_seed, chosen.index(best))
        model.save_pretrained(folder.staging)
        carry_code(model, folder.staging)
        task.tokenizer.save_pretrained(folder.staging)
        write_card(folder.staging, folder.path.name, record, task, model, metrics)
        folder.stage_results("all", metrics)
        record.step = plan["max_steps"]
        folder.publish(record, "trained", is_whole=True)
        folder.finish(record)

    trials.processes.first(publish)


def _result(path: Path, saved: SavedModel, task: Task) -> FinetuningRun:
    metrics = json.loads((path / "all_results.json").read_bytes())
    for split in ("validation", "test"):
        if scores := metrics.get(f"{split}_scores"):
            by_seed = f" ({', '.join(f'{each:.1f}' for each in scores)})" if len(scores) > 1 else ""
            say(f"The {split} score is {metrics[f'{split}_score']:.1f}{by_seed}.")
    if "test_score" not in metrics and len(metrics["validation_score_by_rate"]) > 1:
        warn("That score is a little high, since the same rows chose the learning rate. Add a --test_file.")
    say(f"The model, its predictions and the results are in {path}")
    own = {name: saved.code(name) for name in ("model_class", "transform")}
    result = SavedModel(str(path), None, saved.flags, own)
    builder = replace(result.builder, classifies=task.classifies)
    return FinetuningRun(str(path), metrics, lambda: (builder.load(str(path)), result.tokenizer()), **own)
