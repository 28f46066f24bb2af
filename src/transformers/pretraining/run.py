"""[`pretrain`]: the one call behind `transformers pretrain` and `run_t5_mlm.py`."""

import json
import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ..modeling_utils import PreTrainedModel
from ..models.auto.tokenization_auto import AutoTokenizer
from ..tokenization_utils_base import PreTrainedTokenizerBase
from ..trainer_callback import TrainerCallback
from .agreement import agree_on_start
from .arguments import ModelArguments
from .choice import Chooser, Start, recorded_flags
from .code_digest import unchanged_by_use
from .disks import Disks
from .fitting import fit_to_tokenizer
from .flags import part_of
from .full_disk import explain_full_disk
from .models import ModelBuilder, left_ordinary, load_weights, require_same_class
from .outputs import checkpoints_in
from .own_code import without_unasked_code
from .plan import launch_processes, make_plan
from .record import RunRecord
from .report import say, tolerant_console
from .request import CODE, Request, cache_folder, mark_as_pretrained
from .run_folder import RunFolder, is_torn
from .signals import Preempted, children_ending_with_parent
from .stages import Stages
from .team import Team


class PretrainingRun:
    """
    What [`pretrain`] returns.

    - `model`: The trained model, in evaluation mode. After `prepare_only` it is `None`.
    - `tokenizer`: Its tokenizer.
    - `metrics`: The results of training and of evaluation, as in `all_results.json`.
    - `output_dir`: Where all of these were saved. It is not the folder asked for if that one was taken.
    """

    def __init__(self, output_dir: str, metrics: dict[str, float], load: Callable[[], tuple[Any, Any]]) -> None:
        self.output_dir, self.metrics, self._load = output_dir, metrics, load

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        # A run that was finished already is loaded only if it is looked at.
        return self._load()

    @property
    def model(self) -> PreTrainedModel:
        return self._loaded[0]

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self._loaded[1]

    def __repr__(self) -> str:
        return f"PretrainingRun(output_dir={self.output_dir!r}, metrics={self.metrics!r})"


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
    Pretrain an encoder-decoder, evaluate it, and save it with its tokenizer and a model card.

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
    objects = {"train_dataset": train_dataset, "eval_dataset": eval_dataset, "transform": transform}
    request = Request.gather(flags, model=model, tokenizer=tokenizer, **objects)
    chooser = Chooser(request)
    launch = launch_processes(recorded_flags(chooser.flags) | chooser.flags)
    start = None
    with ExitStack() as cleanup, tolerant_console(), children_ending_with_parent():
        team = cleanup.enter_context(closing(Team(range(launch.world_size), launch.process_index)))
        disks = Disks(team, launch.local_process_index, chooser.wanted)
        cleanup.callback(disks.keepers.close)
        cleanup.callback(lambda: chooser.folder.release() if chooser.folder else None)
        try:
            start = agree_on_start(chooser, disks)
            if start.stage == "finished":
                return _recall(request, start)
            folder = chooser.folder = chooser.folder or RunFolder(start.path)
            for code in filter(None, (request.model, *(request.code(name, start.resolved.values) for name in CODE))):
                cleanup.enter_context(unchanged_by_use(code))
            return _run(request, start, folder, disks, callbacks)
        except KeyboardInterrupt as interrupt:
            interrupt.args = (_how_to_continue(start),)
            raise
        except Exception as error:
            path, flags = (start.path, start.resolved.values) if start else (chooser.wanted, request.flags)
            if explained := explain_full_disk(error, path, cache_folder(flags.get("cache_dir"))):
                raise explained from error
            raise


def _run(
    request: Request, start: Start, folder: RunFolder, disks: Disks, callbacks: list[TrainerCallback] | None
) -> PretrainingRun:
    place = {"output_dir": str(start.path), "resume_from_checkpoint": start.checkpoint}
    plan = make_plan(start.resolved.values | place, start.resolved.record.objects, disks.team.size, disks.is_shared)
    if disks.keepers.rank >= 0 and not folder.is_locked and not folder.lock():
        raise ValueError(f"{start.path} is in use by a run that is still going. Use another --output_dir.")
    if not plan.training.do_train:
        say("Only evaluating. Add --do_train to train as well.")
    stages = Stages(request, start, plan, folder, disks)
    stages.prepare_text()
    tokenizer = stages.tokenizer
    if plan.run.prepare_only:
        say(f"\nThe text is prepared. The same command without --prepare_only trains in {start.path}")
        return PretrainingRun(str(start.path), {}, lambda: (None, tokenizer))
    stages.prepare_training(callbacks)
    with left_ordinary(model := stages.model), stages.signals:
        try:
            if stages.trains:
                stages.train()
            elif start.stage == "trained":
                stages.recall_training()
            stages.evaluate()
        except Preempted:
            say(
                f"Stopped by a signal at step {stages.trainer.state.global_step:,}. The same command continues the run."
            )
            raise
    if plan.training.do_train:
        mark_as_pretrained(model, start.path)
    saved = "model, its tokenizer and the results" if plan.training.do_train else "results"
    say(f"\nThe {saved} were saved in {start.path}")
    if stages.trainer.is_fsdp_enabled and plan.training.do_train and request.model is None:
        # A sharded model can only be used by all processes together.
        return PretrainingRun(str(start.path), stages.metrics, partial(_load, stages.builder, start.path, tokenizer))
    return PretrainingRun(str(start.path), stages.metrics, lambda: (model.eval(), tokenizer))


def _load(builder: ModelBuilder, path: Path, tokenizer: PreTrainedTokenizerBase) -> tuple[Any, Any]:
    return builder.load(str(path)), tokenizer


def _recall(request: Request, start: Start) -> PretrainingRun:
    path, record = start.path, start.resolved.record
    more = "" if record.was_stopped else " and a higher --max_steps"
    say(
        f"The run in {path} finished at step {record.step:,}, so nothing is left to do. To train it further, pass "
        f"--resume_from_checkpoint true{more}; to train it anew, --overwrite_output_dir."
    )
    flags = without_unasked_code(record.flags, path) | request.flags

    def load() -> tuple[Any, Any]:
        args = part_of(flags, ModelArguments)
        tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=args.trust_remote_code)
        # The run may have added tokens for its objective.
        if request.tokenizer is not None and len(request.tokenizer) == len(tokenizer):
            tokenizer = request.tokenizer
        if request.model is None:
            return _load(ModelBuilder(args, request.code("model_class", flags)), path, tokenizer)
        require_same_class(request.model, str(path))
        fit_to_tokenizer(request.model, tokenizer)
        load_weights(request.model, path)
        mark_as_pretrained(request.model, path)
        return request.model.eval(), tokenizer

    results = path / "all_results.json"
    metrics = json.loads(results.read_bytes()) if results.is_file() else {}
    if request.model is None:
        return PretrainingRun(str(path), metrics, load)
    # The caller's own object has to end up trained, whether or not the result is looked at.
    loaded = load()
    return PretrainingRun(str(path), metrics, lambda: loaded)


def _how_to_continue(start: Start | None) -> str:
    if start is None or not start.resolved.record.trains:
        return "Interrupted. Run the same command again to continue."
    saved = RunRecord.peek(start.path)
    has_taken_over = saved and saved.stage != "finished" and saved.command == start.resolved.record.command
    checkpoints = [path for path in checkpoints_in(start.path) if has_taken_over and not is_torn(path)]
    if newest := (checkpoints[-1] if checkpoints else start.checkpoint):
        return f"Interrupted. Run the same command again to continue from {newest}."
    return "Interrupted before the first checkpoint. Run the same command to start again; --save_steps sets when it saves."
