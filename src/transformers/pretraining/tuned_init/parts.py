"""What the families' tuned values share."""

from typing import Any

import torch
from torch import nn


def draw(weight: torch.Tensor, gain: float, generator: torch.Generator) -> torch.Tensor:
    """Values that multiply the size of an input by `gain`. They are drawn on the CPU, so a seed means one thing."""
    return torch.randn(weight.shape, generator=generator) * (gain * weight.shape[1] ** -0.5)


def head_sides(heads: int) -> torch.Tensor:
    """An encoder's heads look left (-1) and right (1) in turn."""
    return 2 * (torch.arange(heads) % 2) - 1


def head_sharpness(heads: int) -> torch.Tensor:
    """From 1 for the first pair of heads down toward a quarter."""
    return 0.25 ** (torch.arange(heads) // 2 * 2 / heads)


def projects_plainly(attention: Any, *names: str) -> bool:
    return all(isinstance(getattr(attention, f"{name}_proj", None), nn.Linear) for name in names)
