"""Gives the weights that need other settings than the rest their own groups in the optimizer."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch

from ..families import Family
from ..settings.plan import Plan
from ..settings.recipe import ZERO_START_SCALE, head_rate, takes_tuned_recipe, zero_starts
from ..tuned_init.t5 import has_t5_blocks


# The library's usual `initializer_range`.
_USUAL_SIZE = 0.02


def raise_least_scales(
    optimizer: torch.optim.Optimizer, model: Any, family: Family, names: Collection[str] | None = None
) -> None:
    """
    Steps that are relative to a tensor's size would nearly freeze one that starts at zero, or that is stored as its
    distance from 1. This gives those a least size. It comes before the scheduler is made, and leaves an optimizer
    with absolute rates as it is.

    Args:
        optimizer (`torch.optim.Optimizer`): A new optimizer of `model`.
        model ([`PreTrainedModel`]): The model.
        family (`Family`): Its family.
        names (`Collection[str]`, *optional*): By default its `zero_starts`. A resume needs those that it began with.
    """
    norms = {each.weight for each in model.modules() if type(each).__name__ == family.offset_norms}
    _set_apart(optimizer, norms, partial(_with_least_scale, scale=1.0))
    names = set(zero_starts(model) if names is None else names)
    zeros = {each for name, each in model.named_parameters() if name in names}
    _set_apart(optimizer, zeros - norms, partial(_with_least_scale, scale=ZERO_START_SCALE))


def decay_position_biases(optimizer: torch.optim.Optimizer, model: Any, decay: float, **settings: Any) -> None:
    """[`Trainer`] spares them for their name. Without decay, a head that has become near-sighted stays so."""
    biases = {each for name, each in model.named_parameters() if name.endswith("relative_attention_bias.weight")}
    _set_apart(optimizer, biases, lambda _: {"weight_decay": decay, **settings})


def speed_up_embeddings(optimizer: torch.optim.Optimizer, model: Any) -> None:
    """Under an absolute rate, token embeddings that are larger than a new model's get steps that are as much larger."""
    table = model.get_input_embeddings().weight
    factor = max(table.detach().float().square().mean().sqrt().item() / _USUAL_SIZE, 1.0)
    _set_apart(optimizer, {table}, lambda group: {} if group.get("scale_parameter") else {"lr": factor * group["lr"]})


def regroup(optimizer: torch.optim.Optimizer, model: Any, plan: Plan) -> None:
    raise_least_scales(optimizer, model, plan.family, plan.values.get("zero_starts", ()))
    if (decay := plan.values.get("position_decay")) is not None:
        # Steps that were relative to the near heads' large biases would fill the far heads' with noise.
        decay_position_biases(optimizer, model, decay, scale_parameter=False)
    if factor := plan.run.embedding_rate:
        table, head = model.get_input_embeddings(), model.get_output_embeddings()
        _set_apart(optimizer, {table.weight}, partial(_at_absolute_rate, factor=factor))
        if (has_t5_blocks(model) or takes_tuned_recipe(plan.values, plan.family)) and head.weight is not table.weight:
            factor *= head_rate(plan.training.optim, model.config.d_model)
            _set_apart(optimizer, {head.weight}, partial(_at_absolute_rate, factor=factor))


def _set_apart(optimizer: torch.optim.Optimizer, weights: set[Any], changes: Callable[[dict], dict]) -> None:
    """Moves `weights` into groups of their own, with the `changes` to their groups' settings, if there are any."""
    for group in list(optimizer.param_groups):
        if (moved := [weight for weight in group["params"] if weight in weights]) and (changed := changes(group)):
            group["params"] = [weight for weight in group["params"] if weight not in weights]
            optimizer.add_param_group({**group, **changed, "params": moved})


def _with_least_scale(group: dict[str, Any], scale: float) -> dict[str, Any]:
    if not group.get("scale_parameter"):
        return {}
    return {"min_scale": scale} if "min_scale" in group else {"eps": (group["eps"][0], scale)}


def _at_absolute_rate(group: dict[str, Any], factor: float) -> dict[str, Any]:
    """A high rate that was relative to their size would make embeddings grow without bound."""
    if group["lr"] is None:
        raise ValueError("This optimizer sets its own rates, so --embedding_rate cannot apply. Drop it.")
    return {"lr": factor * group["lr"]} | ({"scale_parameter": False} if "scale_parameter" in group else {})
