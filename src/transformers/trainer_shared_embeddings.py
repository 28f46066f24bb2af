"""Lets FSDP2 shard a model whose embedding serves several modules, as an encoder-decoder's does."""

from contextlib import ExitStack
from typing import Any

from torch import nn


_GETTERS = {"get_input_embeddings", "get_output_embeddings"}


def _has_shared_embeddings(model: nn.Module) -> bool:
    """Whether a weight of the input or the output embedding is also that of a third module."""
    try:
        named = {getattr(model, name)() for name in _GETTERS if hasattr(model, name)} - {None}
    except NotImplementedError:
        return False
    weights = {weight for module in named for weight in module.parameters()}
    inner = {each for module in named for each in module.modules()}
    others = (module for module in model.modules() if module not in inner)
    return any(weight in weights for module in others for weight in module.parameters(recurse=False))


def hide_shared_embeddings(accelerator: Any, model: nn.Module) -> ExitStack:
    """
    To be called before `accelerator.prepare(model)`. Closing the result undoes it.

    Under FSDP2, accelerate shards the two embeddings that the model names apart from the rest, and torch refuses a
    weight that is in two groups. While the model names none, they stay in the root's group with all that shares them.
    So they do for a model whose `reads_output_weight` is set, because its loss does not call that layer.
    """
    hidden = ExitStack()
    is_fsdp2 = getattr(accelerator, "is_fsdp2", False)
    if is_fsdp2 and (getattr(model, "reads_output_weight", False) or _has_shared_embeddings(model)):
        for name in _GETTERS - vars(model).keys():
            setattr(model, name, lambda: None)
            hidden.callback(delattr, model, name)
    return hidden
