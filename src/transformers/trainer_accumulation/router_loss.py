"""Gives the router loss of a mixture of experts its share of an optimizer step."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from .model_loss import weigh_mean_loss
from .reduction import Reduction


if TYPE_CHECKING:
    from ..trainer import Trainer


def weigh_router_loss(
    trainer: "Trainer", loss: torch.Tensor, reduction: Reduction | None, outputs: Any, inputs: Any, count: Any
) -> torch.Tensor:
    """
    A model such as Mixtral divides its cross-entropy by the `count` of the whole step, and adds its router loss in
    full. Returns `loss` with the router loss weighed by the micro-batch's share of the labels.
    """
    if reduction is None or not reduction.adds_router_loss or not isinstance(outputs, Mapping):
        return loss
    router_loss, coefficient = outputs.get("aux_loss"), _coefficient(trainer.model)
    if not isinstance(router_loss, torch.Tensor) or coefficient is None:
        return loss
    added = coefficient * router_loss.to(loss.device)
    share = weigh_mean_loss(added, inputs, count, trainer._loss_shifts_labels, trainer.args.n_gpu)
    return trainer._loss_weigher.pass_on(trainer, loss, loss - added + share)


def _coefficient(model: Any) -> float | None:
    """It is read for each batch, since a callback may change it."""
    for module in model.modules():
        config = getattr(module, "config", None)
        for holder in (module, getattr(config, "text_config", None)):
            for name in ("router_aux_loss_coef", "aux_loss_coef"):
                if hasattr(holder, name):
                    return getattr(holder, name)
    return None
