"""The operations of a T5 training step, arranged for float32 on a CPU: few passes over memory, few random numbers."""

import math
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from ...utils.onednn import matmul, suits_onednn, transposed
from .ops import TrainingOps


def sample_dropped(count: int, size: int, p: float) -> list[torch.Tensor]:
    """
    For each of `count` tensors of `size` elements, the indices that dropout zeroes, each with probability `p`.

    torch draws a random number per element, on one thread, which is most of dropout's cost. The gaps between
    dropped elements are geometric, so drawing those gives the same distribution from a fraction `p` of the numbers.
    """
    if p == 1:
        return [torch.arange(size)] * count
    pairs = int(size * p + 4 * math.sqrt(size * p)) // 2 + 1
    positions = _sample_gaps(count, pairs, p, size).cumsum_(1).sub_(1)
    while positions[:, -1].min() < size:
        positions = torch.cat([positions, _sample_gaps(count, pairs, p, size).cumsum_(1) + positions[:, -1:]], dim=1)
    lengths = torch.searchsorted(positions, torch.full((count, 1), size)).view(-1).tolist()
    return [row[:length] for row, length in zip(positions, lengths)]


def _sample_gaps(count: int, pairs: int, p: float, size: int) -> torch.Tensor:
    bits = torch.empty(count, pairs, dtype=torch.int64).random_(-(2**63), None).view(torch.int32)
    uniform = bits.bitwise_and_(2**31 - 1).float().add_(1).mul_(2**-31)
    return uniform.log_().div_(math.log1p(-p)).clamp_(max=size).long().add_(1)


def _zero_(tensor: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    tensor.view(-1).index_fill_(0, indices, 0)
    return tensor


def _gain(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(inputs, weight)
        return matmul(inputs.contiguous(), weight.T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        grad = grad.contiguous()
        return (
            matmul(grad, weight) if ctx.needs_input_grad[0] else None,
            matmul(grad.T, inputs) if ctx.needs_input_grad[1] else None,
        )


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        scale = torch.linalg.vector_norm(inputs, dim=1, keepdim=True).square_().div_(len(weight)).add_(eps).rsqrt_()
        ctx.save_for_backward(inputs, weight, scale)
        return (inputs * scale).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, weight, scale = ctx.saved_tensors
        # torch has a fused CPU kernel for LayerNorm only. Given a mean of zero, it differs by one term.
        grad_inputs, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, inputs, weight.shape, torch.zeros_like(scale), scale, weight, None, [True, True, False]
        )
        return grad_inputs.add_((grad @ weight)[:, None] * scale, alpha=1 / len(weight)), grad_weight, None


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, p: float) -> torch.Tensor:
        (dropped,) = sample_dropped(1, inputs.numel(), p)
        ctx.save_for_backward(dropped)
        ctx.gain = _gain(p)
        return _zero_(inputs.contiguous() * ctx.gain, dropped)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _zero_(grad.contiguous() * ctx.gain, *ctx.saved_tensors), None


class _ReluDropout(torch.autograd.Function):
    """Works in place and saves no mask: the gradient is zero wherever the output is."""

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, p: float) -> torch.Tensor:
        ctx.gain = _gain(p)
        inputs.relu_()
        if p:
            _zero_(inputs.mul_(ctx.gain), *sample_dropped(1, inputs.numel(), p))
        ctx.mark_dirty(inputs)
        ctx.save_for_backward(inputs)
        return inputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        grad = torch.ops.aten.threshold_backward(grad, *ctx.saved_tensors, 0)
        return grad if ctx.gain == 1 else grad.mul_(ctx.gain), None


class _Tiling:
    """Cuts tensors of shape `(batch, heads, ...)` into one matrix per head if those are large, and else not at all."""

    def __init__(self, query: torch.Tensor, key: torch.Tensor) -> None:
        self.batch_size, self.heads, length, head_dim = query.shape
        self.is_by_head = suits_onednn(query, length * key.shape[2] * head_dim)
        self.count = self.batch_size * self.heads if self.is_by_head else 1

    def split(self, tensor: torch.Tensor | None) -> list[Any]:
        if tensor is None or not self.is_by_head:
            return [tensor] * self.count
        # The examples of one head follow each other, because they share its bias.
        return [
            tile for head in tensor.expand(self.batch_size, self.heads, -1, -1).unbind(1) for tile in head.unbind()
        ]

    def join(self, tiles: list[torch.Tensor], transpose: bool = False) -> torch.Tensor:
        joined = torch.stack(tiles).unflatten(0, (self.heads, -1)) if self.is_by_head else tiles[0]
        joined = transposed(joined) if transpose else joined
        return joined.transpose(0, 1) if self.is_by_head else joined


class _Attention(torch.autograd.Function):
    """One head's scores stay in the cache from the first product to the last."""

    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        bias: torch.Tensor | None,
        key_mask: torch.Tensor | None,
        p: float,
    ) -> torch.Tensor:
        query, key = query.contiguous(), key.contiguous()
        value = value.contiguous() if not p else value.clone(memory_format=torch.contiguous_format).mul_(_gain(p))
        tiling = _Tiling(query, key)
        tile_size = query.shape[:3].numel() * key.shape[2] // tiling.count
        all_dropped: list[Any] = sample_dropped(tiling.count, tile_size, p) if p else [None] * tiling.count

        outputs, all_weights = [], []
        tiles = map(tiling.split, (query, key.mT, value, bias, key_mask))
        for queries, keys, values, biases, mask, dropped in zip(*tiles, all_dropped):
            scores = matmul(queries, keys, add=biases)
            weights = (scores if mask is None else scores.add_(mask)).softmax(-1)
            all_weights.append(weights)
            outputs.append(matmul(weights if dropped is None else _zero_(scores.copy_(weights), dropped), values))
        ctx.save_for_backward(query, key, value, *all_weights, *all_dropped)
        ctx.tiling, ctx.gain = tiling, _gain(p)
        return tiling.join(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        tiling, (query, key, value, *saved) = ctx.tiling, ctx.saved_tensors
        grad_bias = query.new_zeros(1, *query.shape[1:3], key.shape[2]) if ctx.needs_input_grad[3] else None
        grad = grad.contiguous()

        # The gradients of keys and values are computed transposed, so that no matrix of scores has to be.
        grad_queries, grad_keys, grad_values = [], [], []
        tiles = map(tiling.split, (transposed(query), key, value.mT, grad, transposed(grad), grad_bias))
        for queries_t, keys, values_t, grads, grads_t, grad_biases, weights, dropped in zip(
            *tiles, saved[: tiling.count], saved[tiling.count :]
        ):
            grad_values.append(matmul(grads_t, weights if dropped is None else _zero_(weights.clone(), dropped)))
            grad_weights = matmul(grads, values_t)
            if dropped is not None:
                _zero_(grad_weights, dropped)
            grad_scores = torch._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
            grad_queries.append(matmul(grad_scores, keys))
            grad_keys.append(matmul(queries_t, grad_scores))
            if grad_biases is not None:
                grad_biases += grad_scores if tiling.is_by_head else grad_scores.sum(0)
        grad_key, grad_value = tiling.join(grad_keys, transpose=True), tiling.join(grad_values, transpose=True)
        return tiling.join(grad_queries), grad_key, grad_value.mul_(ctx.gain), grad_bias, None, None


class CpuTrainingOps(TrainingOps):
    @staticmethod
    def linear(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return _Linear.apply(inputs, weight)

    @staticmethod
    def rms_norm(inputs: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        return _RMSNorm.apply(inputs, weight, eps)

    @staticmethod
    def dropout(inputs: torch.Tensor, p: float) -> torch.Tensor:
        return _Dropout.apply(inputs, p) if p else inputs

    @classmethod
    def relu_dropout(cls, inputs: torch.Tensor, p: float) -> torch.Tensor:
        return _ReluDropout.apply(inputs, p)

    @staticmethod
    def attention(
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        bias: torch.Tensor | None,
        key_mask: torch.Tensor | None,
        p: float,
    ) -> torch.Tensor:
        return _Attention.apply(query, key, value, bias, key_mask, p)
