"""Tries the fast step against the ordinary one, on a shallow model and the run's own batches."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from functools import partial
from typing import Any

import torch

from ...loss.loss_chunked import IGNORE_INDEX
from ...training_args import TrainingArguments
from ...utils.compile_or_eager import CompileOrEager
from ..model.short_head import use_short_head
from ..settings.flags import LIVE_OVERRIDES


Batch = dict[str, torch.Tensor]
# The loss and each gradient, by name.
Outcome = dict[str, torch.Tensor]

# The fast step may be this many times as far from float32 as the ordinary one is, and by this share of a gradient more.
_TIMES, _SHARE = 3, 0.01
# A gradient that is zero but for rounding, as that of the keys' bias is, may be off by this share of the largest.
_ROUNDING = 1e-6


def enable_fast_step(model: Any, z_loss: float = 0.0, compile: bool = False) -> None:
    if hasattr(model, "enable_fast_training"):
        model.enable_fast_training(z_loss=z_loss, compile=compile)
    else:
        use_short_head(model, z_loss, compile)


def _outer_rows(batch: Batch) -> Batch:
    return {name: rows[:: max(len(rows) - 1, 1)].contiguous() for name, rows in batch.items()}


def _without_inner_labels(batch: Batch) -> Batch:
    """It has the shape of `batch`, and the loss and gradients of its `_outer_rows`."""
    labels = batch["labels"].clone()
    labels[1:-1] = IGNORE_INDEX
    return batch | {"labels": labels}


def _allowed_errors(exact: Outcome, usual: Outcome) -> Outcome:
    least = _ROUNDING * torch.stack([each.norm() for each in exact.values()])[1:].max()
    return {name: _TIMES * (usual[name] - it).norm() + _SHARE * it.norm() + least for name, it in exact.items()}


class StepCheck:
    """
    The ordinary step needs far more memory, so it gets only two rows of each batch. The fast one gets them all, in the
    run's precision, so that the run takes the kernels that were tried and need not compile them again.
    """

    def __init__(self, model: Any, batches: Sequence[Batch], args: TrainingArguments) -> None:
        self.model, self.batches, self.args = model, batches, args
        self.mixed_dtype = torch.float16 if args.fp16 else torch.bfloat16 if args.bf16 else None
        # FSDP2 gathers the weights in the lower precision.
        self.weight_dtype = self.mixed_dtype if args.fsdp and self.mixed_dtype else torch.float32

    @contextmanager
    def _stand_in(self, dropout: float, dtype: torch.dtype) -> Iterator[Any]:
        """Two blocks of each stack, with the same weights each time. The run's random numbers are not touched."""
        config, device = deepcopy(self.model.config), self.args.device
        for name in filter(partial(hasattr, config), ("num_hidden_layers", "num_decoder_layers")):
            setattr(config, name, min(getattr(config, name), 2))
        config.update({name: dropout for name in LIVE_OVERRIDES if hasattr(config, name)})
        plain = next(base for base in type(self.model).__mro__ if base.__module__.startswith("transformers.models."))
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            with torch.device(device):
                stand_in = plain(config)
            yield stand_in.to(dtype).train()

    def _outcome(self, model: Any, batch: Batch, dtype: torch.dtype | None) -> Outcome:
        device = self.args.device
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            loss = model(**{name: each.to(device) for name, each in batch.items()})["loss"]
        names, weights = zip(*model.named_parameters())
        gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
        found = {"the loss": loss.detach()} | {f"the gradient of {name}": each for name, each in zip(names, gradients)}
        return {name: each.cpu() for name, each in found.items()}

    def references(self) -> list[tuple[Outcome, Outcome]]:
        """For each batch, the outcome in float32, and how far from it the fast step may be."""
        few = [_outer_rows(batch) for batch in self.batches]
        with self._stand_in(0.0, torch.float32) as model, ExitStack() as afterwards:
            if self.args.tf32:
                torch.set_float32_matmul_precision("highest")
                afterwards.callback(torch.set_float32_matmul_precision, "high")
            exacts = [self._outcome(model, batch, None) for batch in few]
            afterwards.close()
            usuals = (self._outcome(model.to(self.weight_dtype), batch, self.mixed_dtype) for batch in few)
            return [(exact, _allowed_errors(exact, usual)) for exact, usual in zip(exacts, usuals)]

    def _fast_outcomes(self, dropout: float, compile: bool) -> list[Outcome]:
        with self._stand_in(dropout, self.weight_dtype) as model:
            enable_fast_step(model, compile=compile)
            # --auto_find_batch_size may yet lower the batch, and --fsdp shard the weights.
            with suppress(torch.OutOfMemoryError):
                return [self._outcome(model, _without_inner_labels(each), self.mixed_dtype) for each in self.batches]
            return [self._outcome(model, _outer_rows(each), self.mixed_dtype) for each in self.batches]

    def compare(self, references: Sequence[tuple[Outcome, Outcome]], compile: bool) -> None:
        """Raises if the fast step fails, or is wrong."""
        CompileOrEager.failure = None
        for outcome, (exact, allowed) in zip(self._fast_outcomes(0.0, compile), references):
            for name, value in outcome.items():
                if not (error := (value - exact[name]).norm()) <= allowed[name]:
                    raise ArithmeticError(f"{name} is off by {error / exact[name].norm():.0%}")
        if dropout := getattr(self.model.config, "dropout_rate", 0):
            # Other kernels, whose masks cannot be compared with the ordinary step's.
            for outcome in self._fast_outcomes(dropout, compile):
                if wrong := [name for name, value in outcome.items() if not value.isfinite().all()]:
                    raise ArithmeticError(f"with dropout, {wrong[0]} is not finite")
        if CompileOrEager.failure:
            raise RuntimeError(CompileOrEager.failure)
