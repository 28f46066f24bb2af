"""Learns from the first forward pass how a loss is reduced, and remembers it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from copy import copy
from typing import Any

import torch
from torch import nn

from ..utils import logging
from .loss_trace import LossTrace
from .reduction import Reduction, find_reduction
from .trial_forward import can_run_uncompiled, has_users_hooks, hides_forward, trial


logger = logging.get_logger(__name__)

# Takes a model and a batch, and returns the loss or the model's outputs.
Forward = Callable[[nn.Module, Any], Any]

_UNSEEN = Reduction("unknown", doubt="is computed where it cannot be watched")


def declared_mean_loss(model: nn.Module) -> bool | None:
    """The `returns_mean_loss` attribute, unless it was inherited from a class whose `forward` is overridden."""
    for holder in (model, *type(model).__mro__):
        if "returns_mean_loss" in vars(holder):
            return bool(vars(holder)["returns_mean_loss"])
        if holder is not model and "forward" in vars(holder):
            break
    return None


def _batch(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name != "num_items_in_batch"}


class LossWatch:
    """
    Args:
        subject (`str`):
            What computes the loss, for the warning.
        advice (`str`):
            How its author can say what could not be seen.
        steps (`Collection[int]`, *optional*):
            Numbers of accumulation steps. A mean that is divided by one of them may have been scaled by hand.
        inner (`LossWatch`, *optional*):
            The watch of the model, if this one is of the user's code around it. Such code is never run an extra time,
            and only one of the two watches warns.
    """

    def __init__(
        self, subject: str, advice: str, steps: Collection[int] = (), inner: "LossWatch | None" = None
    ) -> None:
        self.subject, self.advice, self.steps, self.inner = subject, advice, steps, inner
        self._known: dict[tuple, Reduction] = {}
        self._ran_uncompiled = self._has_warned = False

    def known(self, model: nn.Module, together: bool) -> Reduction | None:
        """What an earlier pass has shown."""
        return self._known.get((type(model), getattr(model, "training", None), together))

    def on_save(self) -> None:
        """A run that resumes from here takes its first batch uncompiled, which draws other masks. So must this one."""
        if self._ran_uncompiled:
            self._known.clear()

    def run(
        self,
        forward: Forward,
        model: nn.Module,
        inputs: Any,
        count: Any,
        others: Sequence[Any],
        device: torch.device,
        together: bool,
    ) -> tuple[Any, Reduction]:
        """
        Returns `forward(model, inputs)` and how its loss is reduced. `count` is the `num_items_in_batch` that `forward`
        uses, and `others` are the step's batches. With `together`, all processes must make this call, and all get the
        same answer.
        """
        if (known := self.known(model, together)) is not None:
            return forward(model, inputs), known

        batch = _batch(inputs)
        is_hidden = isinstance(model, nn.Module) and hides_forward(model)
        may_repeat = self.inner is None
        uncompiled = is_hidden and (not may_repeat or has_users_hooks(model)) and can_run_uncompiled(model)
        if is_hidden and may_repeat and not uncompiled:
            found = self._try(forward, model, inputs, count, others, device)
            result = forward(model, inputs)
        else:
            self._ran_uncompiled |= uncompiled
            before = copy(inputs)
            stance = torch.compiler.set_stance("force_eager") if uncompiled else nullcontext()
            with stance, LossTrace(batch, count) as trace:
                result = forward(model, inputs)
            found = self._judge(trace, result, batch, others)
            if trace.has_gaps and found.kind == "unknown" and may_repeat:
                found = self._try(forward, model, before, count, others, device)

        # A model may take a shortcut for a batch without labels, so such a batch settles nothing.
        labels = batch.get("labels")
        findings = [(isinstance(labels, torch.Tensor) and bool(labels.eq(-100).all()), found)]
        if together:
            from accelerate.utils import gather_object

            findings = gather_object(findings)
        if telling := [each for is_empty, each in findings if not is_empty]:
            found = min(telling, key=lambda each: bool(each.doubt))
            if len({each.kind for each in telling}) > 1:
                found = Reduction("unknown", doubt="is not reduced in the same way by all processes")
            self._known[type(model), getattr(model, "training", None), together] = found
            if not together or torch.distributed.get_rank() == 0:
                self._warn(found)
            return result, found
        return result, findings[0][1]

    def _try(
        self, forward: Forward, model: nn.Module, inputs: Any, count: Any, others: Sequence[Any], device: torch.device
    ) -> Reduction:
        try:
            inputs = copy(inputs)
            inputs.update({name: value.clone() for name, value in _batch(inputs).items() if torch.is_tensor(value)})
            batch = _batch(inputs)
            with trial(model, device) as bare, LossTrace(batch, count) as trace:
                result = forward(bare, inputs)
        except Exception as error:  # The real pass decides whether the model works.
            logger.info(f"A trial forward pass failed: {error!r}")
            return _UNSEEN
        return _UNSEEN if trace.has_gaps else self._judge(trace, result, batch, others)

    def _judge(self, trace: LossTrace, result: Any, batch: Mapping[str, Any], others: Sequence[Any]) -> Reduction:
        if isinstance(result, Mapping):
            result = result.get("loss")
        elif isinstance(result, (tuple, list)):
            result = result[:1]
        try:
            found = find_reduction(trace, result, batch, others)
        except (RuntimeError, TypeError, ValueError) as error:  # Not every kind of tensor can be counted.
            logger.info(f"The labels could not be counted: {error!r}")
            return _UNSEEN
        if found.kind in ("mean", "scaled") and not trace.divisors.isdisjoint(self.steps):
            return Reduction("unknown", doubt="may already be divided by the number of accumulation steps")
        return found

    def _warn(self, found: Reduction) -> None:
        if found.doubt is None or self._has_warned or (self.inner is not None and self.inner._has_warned):
            return
        self._has_warned = True
        outcome = "Its scale is right." if found.kind == "mean" else f"It is not weighed. {self.advice}"
        logger.warning(
            "Batches that are accumulated or spread over processes may not equal one large batch, because the loss of "
            f"{self.subject} {found.doubt}. {outcome}"
        )
