"""What [`pretrain`] returns, for a run that it has just finished or one that was finished before."""

import json
from collections.abc import Callable
from functools import cached_property
from typing import Any

from ..modeling_utils import PreTrainedModel
from ..tokenization_utils_base import PreTrainedTokenizerBase
from .console import say
from .distributed.fsdp import own_class
from .job import Job
from .model.build import ModelBuilder, load_weights, require_same_class
from .model.token_ids import fit_to_tokenizer, take_vocabulary
from .objectives.languages import load_with_codes
from .settings.arguments import ModelArguments
from .settings.flags import part_of
from .settings.inputs import mark_as_pretrained
from .settings.user_code import without_unasked_code
from .training.trainer import PretrainingTrainer


class PretrainingRun:
    """
    What [`pretrain`] returns.

    - `model`: The trained model, in evaluation mode. After `prepare_only` it is `None`.
    - `tokenizer`: Its tokenizer.
    - `metrics`: The results of training and of evaluation, as in `all_results.json`.
    - `output_dir`: Where all of these were saved. It is not the folder asked for if that one was taken.
    """

    def __init__(
        self, output_dir: str, metrics: dict[str, Any], load: Callable[[], tuple[Any, Any]], **own_code: Any
    ) -> None:
        self.output_dir, self.metrics, self._load, self._own_code = output_dir, metrics, load, own_code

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

    def __repr__(self) -> str:
        return f"{type(self).__name__}(output_dir={self.output_dir!r}, metrics={self.metrics!r})"


def _own_code(job: Job) -> dict[str, Any]:
    """What was passed as an object, and so cannot be found again by its name."""
    inputs = job.inputs
    model_class = inputs.model_class if inputs.model is None else own_class(inputs.model)
    return {"model_class": model_class, "transform": inputs.transform}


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
    more = "" if record.was_stopped else " and a higher --max_steps"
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

    results = path / "all_results.json"
    metrics = json.loads(results.read_bytes()) if results.is_file() else {}
    if inputs.model is None:
        return PretrainingRun(str(path), metrics, load, **_own_code(job))
    # The caller's own object has to end up trained, whether or not the result is looked at.
    loaded = load()
    return PretrainingRun(str(path), metrics, lambda: loaded, **_own_code(job))
