"""
The operations of a T5 training step on an NVIDIA GPU, in 16 bits.

Of torch's fused attentions only the slowest gives a bias its gradient, and it first writes one out for every row.
"""

import math
from typing import Any

import torch
from torch.nn import functional as F

from .ops import TrainingOps


# A program's queries, keys, warps and loads in flight.
_TILES = {
    "attend": (128, 64, 8, 3),
    "query_gradient": (128, 64, 8, 3),
    "key_and_value_gradients": (64, 64, 4, 3),
    "bias_gradient": (64, 64, 4, 3),
}
_WHOLE_TILES = 128
# Enough to fill a device several times.
_BIAS_PROGRAMS = 2048


def suits_kernels(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    is_ampere_or_later = (
        device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8,)
    )
    return is_ampere_or_later and dtype.itemsize == 2 and head_size in (16, 32, 64)


class CudaTrainingOps(TrainingOps):
    @classmethod
    def self_attention(
        cls, states: torch.Tensor, bias: torch.Tensor, key_mask: torch.Tensor | None, p: float
    ) -> torch.Tensor:
        batch_size, length, _, heads, _ = states.shape
        extra, lots = -length % _WHOLE_TILES, None
        if key_mask is not None:
            key_mask = F.pad(key_mask[:, 0, 0].float() / math.log(2), (0, extra))
        if p:
            shape = (batch_size, heads, 2, length + extra)
            lots = torch.randint(-(2**31), 2**31, shape, device=states.device).int()
        return _attention(states, bias[0], key_mask, lots, p)[0]


def _launch(name: str, states: torch.Tensor, p: float, *arguments: Any) -> None:
    # Triton comes only with torch's builds for GPUs.
    from . import kernels

    batch_size, length, _, heads, dim = states.shape
    queries, keys, warps, stages = _TILES[name]
    down, across = math.ceil(length / queries), math.ceil(length / keys)
    grid = {
        "key_and_value_gradients": (across, heads, batch_size),
        "bias_gradient": (down * across, heads, _shares(states)),
    }.get(name, (down, heads, batch_size))
    sizes = length, length + -length % _WHOLE_TILES, int(p * 2**32) - 2**31, 1 / (1 - p)
    with torch.cuda.device_of(states):
        getattr(kernels, name)[grid](states, *arguments, *sizes, heads, dim, queries, keys, stages, num_warps=warps)


def _shares(states: torch.Tensor) -> int:
    batch_size, length, _, heads, _ = states.shape
    queries, keys, *_ = _TILES["bias_gradient"]
    return min(batch_size, math.ceil(_BIAS_PROGRAMS / heads / math.ceil(length / queries) / math.ceil(length / keys)))


def _in_tiles(bias: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    extra = -bias.shape[-1] % _WHOLE_TILES
    return F.pad((bias.float() / math.log(2)).to(dtype), (0, extra, 0, extra), value=-math.inf).contiguous()


@torch.library.custom_op("transformers::biased_attention", mutates_args=())
def _attention(
    states: torch.Tensor, bias: torch.Tensor, key_mask: torch.Tensor | None, lots: torch.Tensor | None, p: float
) -> tuple[torch.Tensor, torch.Tensor]:
    output, log_sums = _results_like(states)
    _launch("attend", states.contiguous(), p, _in_tiles(bias, states.dtype), key_mask, lots, output, log_sums)
    return output, log_sums


@torch.library.custom_op("transformers::biased_attention_backward", mutates_args=())
def _attention_backward(
    states: torch.Tensor,
    bias: torch.Tensor,
    key_mask: torch.Tensor | None,
    lots: torch.Tensor | None,
    output: torch.Tensor,
    log_sums: torch.Tensor,
    grad_output: torch.Tensor,
    p: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    states, tiles, length = states.contiguous(), _in_tiles(bias, states.dtype), states.shape[1]
    grad_states, grad_biases = torch.empty_like(states), log_sums.new_empty(_shares(states), *tiles.shape)
    known = log_sums, grad_output.contiguous(), torch.zeros_like(log_sums)
    _launch("query_gradient", states, p, tiles, key_mask, lots, output, *known, grad_states)
    _launch("key_and_value_gradients", states, p, tiles.mT.contiguous(), key_mask, lots, *known, grad_states)
    _launch("bias_gradient", states, p, tiles, key_mask, lots, *known, grad_biases, len(states))
    return grad_states, grad_biases[..., :length, :length].sum(0).to(bias.dtype)


@_attention.register_fake
def _results_like(states: torch.Tensor, *_: object) -> tuple[torch.Tensor, torch.Tensor]:
    batch_size, length, _, heads, dim = states.shape
    log_sums = states.new_zeros(batch_size, heads, length + -length % _WHOLE_TILES, dtype=torch.float32)
    return states.new_empty(batch_size * length, heads * dim), log_sums


@_attention_backward.register_fake
def _gradients_like(states: torch.Tensor, bias: torch.Tensor, *_: object) -> tuple[torch.Tensor, torch.Tensor]:
    return states.new_empty(states.shape), bias.new_empty(bias.shape)


def _save_for_backward(ctx: Any, inputs: tuple, output: tuple) -> None:
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.p = inputs[4]


def _backward(ctx: Any, grad_output: torch.Tensor, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return *_attention_backward(*ctx.saved_tensors, grad_output, ctx.p), None, None, None


_attention.register_autograd(_backward, setup_context=_save_for_backward)
