"""Chooses a run's training step. On a GPU, the fast one is tried before the run relies on it."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch

from ...data.denoising.collator_t5 import raw_tokens
from ...integrations.t5_fast.step import can_train_fast
from ...training_args import TrainingArguments
from ..console import say, warn
from ..data.loader import pad_examples
from ..distributed.group import Processes
from ..families import ENCODER, family_of_config
from ..model.short_head import drop_short_head
from ..objectives.base import Objective, make_arrays
from ..settings.plan import Plan
from .step_check import Batch, StepCheck, enable_fast_step


StepKind = Literal["compiled", "fast", "ordinary"]

_TOLD = {"compiled": "the compiled fast step", "fast": "the fast step", "ordinary": "the ordinary step"}
_SAMPLES = 4


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"


def _best_step(check: StepCheck, steps: Sequence[StepKind]) -> StepKind:
    """The first of `steps` that gives the ordinary one's loss and gradients."""
    try:
        references = check.references()
        for step in steps:
            try:
                check.compare(references, step == "compiled")
                return step
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                warn(f"Falling back from {_TOLD[step]}. {_cause(error)}")
    except Exception as error:
        # That says nothing against the fast step, and the ordinary one might not fit.
        warn(f"The steps cannot be compared, so none is compiled. {_cause(error)}")
        return "fast"
    return "ordinary"


def checked_step(model: Any, batches: Sequence[Batch], args: TrainingArguments, processes: Processes) -> StepKind:
    """The fastest step that works in every process."""
    # In the first case the whole model is compiled. `DataParallel`'s threads cannot be, and a masked head need not.
    compiles = (
        not args.torch_compile and args.n_gpu <= 1 and family_of_config(model.config).architecture is not ENCODER
    )
    steps: list[StepKind] = ["compiled", "fast"] if compiles else ["fast"]
    say(f"Checking {_TOLD[steps[0]]} against the ordinary one. --no_fast_training skips both.")
    step = max(processes.gather(_best_step(StepCheck(model, batches, args), steps)), key=list(_TOLD).index)
    say(f"The run takes {_TOLD[step]}.")
    return step


def _sample_batches(objective: Objective, rows: Any, size: int) -> list[Batch]:
    """Batches as training makes them: one, or two if their shapes vary, since that is compiled in another way."""
    batches = {}
    for generator in map(np.random.default_rng, range(_SAMPLES)):
        task, raw = objective.choose(generator), (raw_tokens(rows[index % len(rows)]) for index in range(size))
        examples = [make_arrays(task, row[None].astype(np.int64), generator) for row in raw]
        batch = pad_examples(examples, objective.tokenizer.pad_token_id)
        batches[tuple(each.shape for each in batch.values())] = batch
    return list(batches.values())[:2]


def _is_tried(args: TrainingArguments) -> bool:
    return args.device.type == "cuda"


def choose_step(model: Any, plan: Plan, objective: Objective, rows: Any, processes: Processes) -> None:
    """Sets `model` up for the step that the `plan` asks for, or for the best one that works here."""
    run, args = plan.run, plan.training
    is_asked = run.z_loss or "fast_training" in plan.given
    is_t5 = hasattr(model, "enable_fast_training")
    if not (is_t5 or hasattr(model, "short_head")):
        if is_asked and run.fast_training:
            raise ValueError(f"{type(model).__name__} has no fast step. Drop --fast_training and --z_loss.")
        return
    if is_t5 and model.fast_training is not None and not is_asked:
        say("The fast step stays as it was set up on the model.")
        return
    step: StepKind = "fast" if run.fast_training else "ordinary"
    if run.fast_training and _is_tried(args):
        batches = _sample_batches(objective, rows, args.per_device_train_batch_size)
        # Otherwise each step takes the ordinary path, and the model has said why.
        if not is_t5 or can_train_fast(model.train(), (batches[0]["input_ids"], None), (None, None), {}):
            step = checked_step(model, batches, args, processes)
    if step != "ordinary":
        enable_fast_step(model, run.z_loss, step == "compiled")
    elif run.z_loss:
        raise ValueError("--z_loss is part of the fast step, which has failed its check on this device. Drop it.")
    elif is_t5:
        model.disable_fast_training()
    else:
        drop_short_head(model)
