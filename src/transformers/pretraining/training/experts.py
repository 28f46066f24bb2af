"""Gives an expert that no token chose a gradient of zero."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from ...models.switch_transformers.modeling_switch_transformers import SwitchTransformersExperts


def _add_nothing(experts: nn.Module, _: object, output: torch.Tensor) -> torch.Tensor:
    return output + 0 * sum(weight.flatten()[0].to(output.dtype) for weight in experts.parameters())


@contextmanager
def using_every_expert(model: nn.Module) -> Iterator[None]:
    """Under FSDP2 all processes must exchange the same gradients. So each expert takes its step, on any hardware."""
    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, SwitchTransformersExperts):
                hooks.callback(module.register_forward_hook(_add_nothing).remove)
        yield
