"""Chooses a run's training step. On a GPU, the fast one is tried before the run relies on it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from typing import Any, Literal

import numpy as np
import torch

from ...data.denoising.collator_t5 import raw_tokens
from ...integrations.t5_fast.step import can_train_fast
from ...training_args import TrainingArguments
from ...utils.import_utils import enable_tf32
from ..console import say, warn
from ..data.loader import pad_examples
from ..distributed.group import Processes
from ..objectives.base import Objective, make_arrays
from ..settings.plan import Plan


StepKind = Literal["compiled", "fast", "ordinary"]
Batch = dict[str, torch.Tensor]

_TOLD = {"compiled": "the fast step with compiled blocks", "fast": "the fast step", "ordinary": "the ordinary step"}
# The fast step may be this many times as far from float32 as the ordinary one is, and by this share of a gradient more.
_TIMES, _SHARE = 3, 0.01
_SAMPLES = 4


def _stand_in(model: Any, dropout: float, args: TrainingArguments) -> Any:
    """
    Two blocks of each stack, which fit the device even if the model has to be sharded. They are of the model's sizes,
    so it will run the kernels that were tried, and need not compile them again.
    """
    config = deepcopy(model.config)
    config.num_layers, config.num_decoder_layers = min(config.num_layers, 2), min(config.num_decoder_layers, 2)
    config.dropout_rate = dropout
    plain = next(base for base in type(model).__mro__ if base.__module__.startswith("transformers.models."))
    with torch.device(args.device):
        return plain(config).train()


def _outcome(model: Any, batch: Batch, args: TrainingArguments, is_mixed: bool = True) -> dict[str, torch.Tensor]:
    """The loss, and each weight's gradient."""
    dtype = torch.float16 if args.fp16 else torch.bfloat16
    with torch.autocast(args.device.type, dtype, enabled=is_mixed and (args.bf16 or args.fp16)):
        loss = model(**{name: each.to(args.device) for name, each in batch.items()}).loss
    names, weights = zip(*model.named_parameters())
    gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
    return {"the loss": loss.detach()} | {f"the gradient of {name}": each for name, each in zip(names, gradients)}


def _exact_outcome(model: Any, batch: Batch, args: TrainingArguments) -> dict[str, torch.Tensor]:
    with ExitStack() as afterwards:
        if args.tf32:
            enable_tf32(False)
            afterwards.callback(enable_tf32, True)
        return _outcome(model, batch, args, is_mixed=False)


def _compare(model: Any, batches: Sequence[Batch], args: TrainingArguments, compile: bool) -> None:
    stand_in = _stand_in(model, 0.0, args)
    for batch in batches:
        stand_in.disable_fast_training()
        exact, ordinary = _exact_outcome(stand_in, batch, args), _outcome(stand_in, batch, args)
        stand_in.enable_fast_training(compile=compile)
        for name, value in _outcome(stand_in, batch, args).items():
            size, error, usual = (
                each.norm() for each in (exact[name], value - exact[name], ordinary[name] - exact[name])
            )
            if not error <= _TIMES * usual + _SHARE * size:
                raise ArithmeticError(f"{name} is off by {error / size:.0%}")
    if model.config.dropout_rate:
        # Other kernels, whose masks cannot be compared with the ordinary step's.
        stand_in = _stand_in(model, model.config.dropout_rate, args)
        stand_in.enable_fast_training(compile=compile)
        for batch in batches:
            for name, value in _outcome(stand_in, batch, args).items():
                if not value.isfinite().all():
                    raise ArithmeticError(f"with dropout, {name} is not finite")


def _failure(trial: Callable[[], None], device: torch.device) -> str | None:
    """Why `trial` fails, if it does. The run's random numbers are not touched."""
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            trial()
    except Exception as error:
        return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"
    return None


def checked_step(model: Any, batches: Sequence[Batch], args: TrainingArguments, processes: Processes) -> StepKind:
    """The fastest step that gives the ordinary one's loss and gradients on `batches`, in every process."""
    # The whole model is compiled in the first case. `DataParallel` runs in threads, which cannot be.
    steps: list[StepKind] = (
        ["fast", "ordinary"] if args.torch_compile or args.n_gpu > 1 else ["compiled", "fast", "ordinary"]
    )
    say(f"Checking {_TOLD[steps[0]]} against the ordinary one. --no_fast_training skips both.")
    for step, slower in zip(steps, steps[1:]):
        own = _failure(partial(_compare, model, batches, args, step == "compiled"), args.device)
        if not (failure := next(filter(None, processes.gather(own)), None)):
            say(f"They agree, so the run takes {_TOLD[step]}.")
            return step
        warn(f"Falling back from {_TOLD[step]} to {_TOLD[slower]}. {failure}")
    return "ordinary"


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
    if not hasattr(model, "enable_fast_training"):
        if is_asked and run.fast_training:
            raise ValueError(f"--fast_training and --z_loss are for T5's classes, and not {type(model).__name__}.")
        return
    if model.fast_training is not None and not is_asked:
        say("The fast step stays as it was set up on the model.")
        return
    step: StepKind = "fast" if run.fast_training else "ordinary"
    if run.fast_training and _is_tried(args):
        batches = _sample_batches(objective, rows, args.per_device_train_batch_size)
        # Otherwise each step takes the ordinary path, and the model has said why.
        if can_train_fast(model.train(), (batches[0]["input_ids"], None), (None, None), {}):
            step = checked_step(model, batches, args, processes)
    if step != "ordinary":
        model.enable_fast_training(z_loss=run.z_loss, compile=step == "compiled")
    elif run.z_loss:
        raise ValueError("--z_loss is part of the fast step, which has failed its check on this device. Drop it.")
    else:
        model.disable_fast_training()
