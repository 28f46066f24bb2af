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


def head_sharpness(heads: int, is_decoder: bool) -> torch.Tensor:
    """
    From 1 for the first pair of heads down toward a quarter. Half of an encoder's heads get 0, and see all the input:
    a head that starts near-sighted gets no gradient from afar, and stays so.
    """
    near = heads if is_decoder else heads // 2
    return nn.functional.pad(0.25 ** (torch.arange(near) // 2 * 2 / near), (0, heads - near))


def projects_plainly(attention: Any, *names: str) -> bool:
    return all(isinstance(getattr(attention, f"{name}_proj", None), nn.Linear) for name in names)
