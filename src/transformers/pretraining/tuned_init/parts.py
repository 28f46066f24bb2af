"""What the families' tuned values share."""

from typing import Any

import torch
from torch import nn


# Learned positions start as waves, from the first to the second of these in radians a token.
_FASTEST, _SLOWEST = 2.0, 0.02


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


def position_waves(size: int) -> torch.Tensor:
    """The frequencies that fill `size` of the width."""
    return _FASTEST * (_SLOWEST / _FASTEST) ** torch.linspace(0, 1, size // 2)


def waves_at(positions: int, waves: torch.Tensor) -> torch.Tensor:
    angles = torch.arange(positions)[:, None] * waves
    return torch.cat([angles.cos(), angles.sin()], 1)


def look_near(
    query: Any, key: Any, waves: torch.Tensor, position: slice, peaks: torch.Tensor, sides: torch.Tensor
) -> None:
    """Keys are positions, and a query is its position turned to the neighbour's. `peaks` are each head's score there."""
    size, head_size = 2 * len(waves), len(key.weight) // len(peaks)
    for head, (peak, side) in enumerate(zip(peaks, sides)):
        cos, sin = (side * waves).cos().diag(), (side * waves).sin().diag()
        turn = torch.cat([torch.cat([cos, -sin], 1), torch.cat([sin, cos], 1)])
        gain, first = (peak / (size * head_size**-0.5)) ** 0.5, head * head_size
        key.weight[first : first + size, position].copy_(gain * torch.eye(size))
        query.weight[first : first + size, position].copy_(gain * turn)


def projects_plainly(attention: Any, *names: str) -> bool:
    return all(isinstance(getattr(attention, f"{name}_proj", None), nn.Linear) for name in names)
