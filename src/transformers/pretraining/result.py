"""What [`pretrain`] returns, for a run that it has just finished or one that was finished before."""

import json
import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from ..modeling_utils import PreTrainedModel
from ..tokenization_utils_base import PreTrainedTokenizerBase
from ..trainer_callback import TrainerState
from .console import say
from .distributed.fsdp import own_class
from .fill import fill_with
from .folder.names import STATE_NAME
from .folder.record import RunRecord
from .job import Job
from .model.build import ModelBuilder, load_weights, require_same_class
from .model.saved import SavedModel
from .model.token_ids import fit_to_tokenizer, take_vocabulary
from .objectives.languages import load_with_codes
from .report.notebook import summary_html
from .report.plot import LossFigure, plot_loss
from .settings.arguments import ModelArguments
from .settings.flags import Flags, part_of, without
from .settings.inputs import mark_as_pretrained
from .settings.user_code import without_unasked_code
from .training.trainer import PretrainingTrainer


class PretrainingRun:
    """
    What [`pretrain`] returns.

    - `model`: The trained model, in evaluation mode. After `prepare_only` or `dry_run` it is `None`.
    - `tokenizer`: Its tokenizer.
    - `metrics`: The results of training and of evaluation, as in `all_results.json`. After `dry_run`, its figures.
    - `history`: All that was logged, as dicts with a `step` and, for one, a `loss` or an `eval_loss`.
    - `output_dir`: Where all of these were saved. It is not the folder asked for if that one was taken.

    A notebook shows it as a table and its curve.
    """

    def __init__(
        self, output_dir: str, metrics: dict[str, Any], load: Callable[[], tuple[Any, Any]], **own_code: Any
    ) -> None:
        self.output_dir, self.metrics, self._load, self._own_code = output_dir, metrics, load, own_code

    @classmethod
    def from_folder(
        cls,
        folder: str | os.PathLike,
        model_class: Any = None,
        transform: Any = None,
        objective: Any = None,
        trust_remote_code: bool = False,
    ) -> "PretrainingRun":
        """
        A run again, from its folder or one of its checkpoints. An unfinished one is taken at its newest checkpoint.

        Args:
            folder (`str` or `os.PathLike`):
                The run's `output_dir`.
            model_class, transform, objective, trust_remote_code (*optional*):
                As for [`pretrain`]. By default the flags that this user gave to the run.
        """
        path = Path(folder).expanduser().resolve()
        if not (record := RunRecord.load(path)) or not record.pretrains:
            raise ValueError(f"{path} holds no run of `pretrain` that trains a model. Name its --output_dir.")
        given = {"model_class": model_class, "transform": transform, "objective": objective}
        flags: Flags = {name: each for name, each in given.items() if isinstance(each, str)}
        flags |= {"trust_remote_code": True} if trust_remote_code else {}
        saved = SavedModel.open(str(path), flags, **without(given, flags))
        metrics = {} if record.stage == "training" else _results(path)
        run = cls(str(path), metrics, lambda: (saved.builder.load(saved.source), saved.tokenizer()), **saved.objects)
        run._saved = saved
        return run

    def __fspath__(self) -> str:
        return self.output_dir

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

    @cached_property
    def _saved(self) -> SavedModel:
        if self.model is None:
            raise ValueError("This call has trained no model. Make it again without `prepare_only` or `dry_run`.")
        return SavedModel.open(self.output_dir, {}, **self._own_code)

    @cached_property
    def history(self) -> list[dict[str, float]]:
        path = Path(self._saved.source if "_saved" in vars(self) else self.output_dir, STATE_NAME)
        if "training_seconds" in self.metrics or not path.is_file():
            return []
        state = TrainerState.load_from_json(str(path))
        scores = {name: value for name, value in self.metrics.items() if name.startswith("eval_")}
        return state.log_history + ([scores | {"step": state.global_step}] if scores else [])

    def plot(self) -> LossFigure:
        """The losses by step, as a figure of matplotlib's."""
        if not self.history:
            raise ValueError(f"The run in {self.output_dir} has logged no pretraining, so there is nothing to plot.")
        return plot_loss(self.history)

    def fill(self, text: str, max_new_tokens: int | None = None) -> str:
        """
        `text` as the model completes it, as `transformers fill` prints it.

        Args:
            text (`str`):
                With `<mask>` or `<extra_id_0>` for each blank. A causal model continues it.
            max_new_tokens (`int`, *optional*):
                The most tokens to generate. By default 20 for each blank.
        """
        return fill_with(self._saved, lambda: self._loaded, text, max_new_tokens)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(output_dir={self.output_dir!r}, metrics={self.metrics!r})"

    def _repr_html_(self) -> str:
        return summary_html(self.output_dir, self.metrics, self.plot() if self.history else None)


def _results(path: Path) -> dict[str, Any]:
    results = path / "all_results.json"
    return json.loads(results.read_bytes()) if results.is_file() else {}


def _own_code(job: Job) -> dict[str, Any]:
    """What was passed as an object, and so cannot be found again by its name."""
    inputs = job.inputs
    model_class = inputs.model_class if inputs.model is None else own_class(inputs.model)
    return {"model_class": model_class, "transform": inputs.transform, "objective": inputs.objective}


def result_of(trainer: PretrainingTrainer, metrics: dict[str, float]) -> PretrainingRun:
    job, trains, model, tokenizer = trainer.job, trainer.record.trains, trainer.given_model, trainer.text.tokenizer
    path = job.start.path
    if trains:
        mark_as_pretrained(model, path)
    say(f"\nThe {'model, its tokenizer and the results' if trains else 'results'} were saved in {path}")
    if trainer.is_fsdp_enabled and trains and job.inputs.model is None:
        # A sharded model can only be used by all processes together.
        builder = ModelBuilder(trainer.plan.model, job.code("model_class"))
        return PretrainingRun(str(path), metrics, lambda: (builder.load(str(path)), tokenizer), **_own_code(job))
    return PretrainingRun(str(path), metrics, lambda: (model.eval(), tokenizer), **_own_code(job))


def stored_result(job: Job) -> PretrainingRun:
    inputs, path, record = job.inputs, job.start.path, job.start.record
    more = "" if record.was_stopped else " and a higher --max_steps or another --max_minutes"
    say(
        f"The run in {path} finished at step {record.step:,}, so nothing is left to do. To train it further, pass "
        f"--resume_from_checkpoint true{more}; to train it anew, --overwrite_output_dir."
    )
    flags = without_unasked_code(record.flags, path) | inputs.flags

    def load() -> tuple[Any, Any]:
        args = part_of(flags, ModelArguments)
        tokenizer = load_with_codes(str(path), trust_remote_code=args.trust_remote_code)
        # The run may have added tokens for its objective.
        if inputs.tokenizer is not None and len(inputs.tokenizer) == len(tokenizer):
            tokenizer = inputs.tokenizer
        if inputs.model is None:
            return ModelBuilder(args, inputs.code("model_class", flags)).load(str(path)), tokenizer
        require_same_class(inputs.model, str(path))
        take_vocabulary(inputs.model, str(path))
        fit_to_tokenizer(inputs.model, tokenizer)
        load_weights(inputs.model, path)
        mark_as_pretrained(inputs.model, path)
        return inputs.model.eval(), tokenizer

    metrics = _results(path)
    if inputs.model is None:
        return PretrainingRun(str(path), metrics, load, **_own_code(job))
    # The caller's own object has to end up trained, whether or not the result is looked at.
    loaded = load()
    return PretrainingRun(str(path), metrics, lambda: loaded, **_own_code(job))
