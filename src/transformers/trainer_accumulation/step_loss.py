"""Weighs the loss of a training step that no model was asked to scale."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from .loss_watch import LossWatch
from .model_loss import StepBatches, overrides, scale_loss
from .reduction import Counting, Reduction


if TYPE_CHECKING:
    from ..trainer import Trainer


class StepLossWeigher:
    """
    For a model that takes no `num_items_in_batch`, a batch without `labels`, and a subclass's own `compute_loss`.

    Args:
        trainer (`Trainer`):
            Whose `model_accepts_loss_kwargs` is still what Trainer itself found.
    """

    def __init__(self, trainer: "Trainer") -> None:
        self.accepts_loss_kwargs = trainer.model_accepts_loss_kwargs
        self.forget()

    def forget(self) -> None:
        """The next step is watched again, since the model may have been changed or replaced."""
        self.watch: LossWatch | None = None

    def on_save(self) -> None:
        """See `LossWatch.on_save`."""
        if self.watch is not None:
            self.watch.on_save()

    def compute_loss(self, trainer: "Trainer", model: nn.Module, inputs: Any, count: Any) -> torch.Tensor:
        """The loss of `trainer.compute_loss`, such that `training_step` makes it the micro-batch's due share."""
        try:
            return self._compute_loss(trainer, model, inputs, count)
        finally:
            trainer._loss_weigher.choose = None

    def _compute_loss(self, trainer: "Trainer", model: nn.Module, inputs: Any, count: Any) -> torch.Tensor:
        def forward(model: nn.Module, inputs: Any) -> Any:
            return trainer.compute_loss(model, inputs, num_items_in_batch=count)

        inner = trainer._loss_weigher
        step = inner.step
        if step is None or step.is_whole or not step.can_count or self._is_settled(trainer):
            return forward(model, inputs)
        if not isinstance(inputs, Mapping):  # A subclass may take batches of any type.
            return forward(model, inputs)
        is_divided = count is None or not trainer.model_accepts_loss_kwargs
        is_overridden = overrides(trainer, "compute_loss")
        if not is_overridden and (not is_divided or inner.declared is False):
            return forward(model, inputs)

        held: list[tuple[torch.Tensor, torch.Tensor]] = []

        def hold(loss: torch.Tensor, weighed: torch.Tensor) -> torch.Tensor:
            """The subclass gets the model's own loss, until it is known what it does with it."""
            # A batch without labels has no mean. The factor shows the trace a loss that needs no further weight.
            loss = torch.where(weighed == 0, weighed, loss)
            held.append((loss, weighed))
            return loss * torch.ones_like(torch.as_tensor(count)).flatten()[0]

        calls = inner.calls
        if not is_overridden and inner.declared:
            ndim = getattr(inputs.get("labels"), "ndim", 0)
            reduction = Reduction("mean", Counting("labels", "labels", ndim, shifted=trainer._loss_shifts_labels))
            loss = forward(model, inputs)
        else:
            self.watch = self.watch or self._make_watch(trainer, step, is_overridden)
            if (known := self.watch.known(model, step.is_spread)) is None:
                inner.choose = hold
            elif known.kind == "scaled":
                inner.choose = lambda loss, weighed: weighed
            device = trainer.args.device
            loss, reduction = self.watch.run(forward, model, inputs, count, step.batches, device, step.is_spread)
        if reduction.kind == "scaled":
            # The subclass is linear in what was held back, so this is what it would have made of the weighed losses.
            for own, weighed in (pair for pair in held if pair[0].requires_grad):
                if (factor := torch.autograd.grad(loss, own, create_graph=True, allow_unused=True)[0]) is not None:
                    loss = loss + (factor * (weighed - own)).sum()

        steps = len(step.batches)
        if reduction.kind == "mean" and reduction.counting is not None:
            weight = step.weight(trainer, reduction.counting)
            if inner.calls == calls:  # Otherwise the model was given the count, and its loss is scaled.
                return scale_loss(loss, weight if is_divided else weight / steps)
        elif reduction.kind == "sum" and inner.calls == calls:
            # Gradients are averaged over the processes.
            processes = trainer.args.world_size // trainer.get_tp_size() if step.is_spread else 1
            return loss * (processes * steps if is_divided else processes)
        return loss

    def _is_settled(self, trainer: "Trainer") -> bool:
        """Whether the script has said how its loss is to be scaled."""
        return (
            trainer.loss_is_scaled_for_ga is not None
            or trainer.compute_loss_func is not None
            or trainer.model_accepts_loss_kwargs != self.accepts_loss_kwargs
        )

    @staticmethod
    def _make_watch(trainer: "Trainer", step: StepBatches, is_overridden: bool) -> LossWatch:
        if not is_overridden:
            return LossWatch(trainer._loss_weigher.watch.subject, trainer._loss_weigher.watch.advice)
        advice = (
            "Set `loss_is_scaled_for_ga` on the Trainer: `False` for a mean over the batch, `True` to leave it alone."
        )
        steps = {len(step.batches), trainer.args.gradient_accumulation_steps} - {1}
        return LossWatch(f"`{type(trainer).__name__}.compute_loss`", advice, steps, trainer._loss_weigher.watch)
