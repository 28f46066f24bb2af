"""The operations of a T5 training step, arranged for float32 on a CPU: few passes over memory, few random numbers."""

import math
from typing import Any

import torch
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from ...utils.onednn import matmul, suits_onednn, transposed
from .ops import TrainingOps


# From this size on, taking the heads one by one costs no time. It lets oneDNN multiply, and dropout keep less.
MIN_HEAD_MULTIPLICATIONS = 2**24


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


class _OneDnnLinear(torch.autograd.Function):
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
        norms = torch.linalg.vector_norm(inputs, dim=1, keepdim=True)
        scale = torch.full_like(norms, eps).addcmul_(norms, norms, value=1 / len(weight)).rsqrt_()
        ctx.save_for_backward(inputs, weight, scale)
        return (inputs * scale).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, weight, scale = ctx.saved_tensors
        # torch has a fused CPU kernel for LayerNorm only. Given a mean of zero, it differs by one term.
        grad_inputs, grad_weight, _ = torch.ops.aten.native_layer_norm_backward.default(
            grad, inputs, weight.shape, torch.zeros_like(scale), scale, weight, None, [True, True, False]
        )
        return grad_inputs.add_(grad.mv(weight).view_as(scale).mul_(scale), alpha=1 / len(weight)), grad_weight, None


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
        _zero_(inputs.relu_().mul_(ctx.gain), *sample_dropped(1, inputs.numel(), p))
        ctx.mark_dirty(inputs)
        ctx.save_for_backward(inputs)
        return inputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return torch.ops.aten.threshold_backward.default(grad, *ctx.saved_tensors, 0).mul_(ctx.gain), None


def _by_head(states: torch.Tensor | None, like: torch.Tensor) -> list[Any]:
    """A matrix for each head of each example of `like`. The examples of a head follow each other: they share a bias."""
    if states is None:
        return [None] * like.shape[:2].numel()
    return [matrix for head in states.expand(*like.shape[:2], -1, -1).unbind(1) for matrix in head.unbind()]


def _joined(matrices: list[torch.Tensor], like: torch.Tensor, transpose: bool = False) -> torch.Tensor:
    heads = torch.stack(matrices).unflatten(0, (like.shape[1], -1))
    return (transposed(heads) if transpose else heads).transpose(0, 1)


class _AttentionByHead(torch.autograd.Function):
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
        ctx.gain, count = _gain(p), query.shape[:2].numel()
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous() * ctx.gain
        all_dropped: list[Any] = sample_dropped(count, query.shape[2] * key.shape[2], p) if p else [None] * count

        outputs, all_weights = [], []
        heads = (_by_head(each, query) for each in (query, key.mT, value, bias, key_mask))
        for queries, keys, values, biases, mask, dropped in zip(*heads, all_dropped):
            scores = matmul(queries, keys, add=biases)
            weights = (scores if mask is None else scores.add_(mask)).softmax(-1)
            all_weights.append(weights)
            outputs.append(matmul(weights if dropped is None else _zero_(scores.copy_(weights), dropped), values))
        ctx.save_for_backward(query, key, value, *all_weights, *all_dropped)
        return _joined(outputs, query)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value, *saved = ctx.saved_tensors
        grad_bias = query.new_zeros(1, *query.shape[1:3], key.shape[2]) if ctx.needs_input_grad[3] else None
        grad, count = grad.contiguous(), len(saved) // 2

        # The gradients of keys and values are computed transposed, so that no matrix of scores has to be.
        grad_queries, grad_keys, grad_values = [], [], []
        heads = (
            _by_head(each, query) for each in (transposed(query), key, value.mT, grad, transposed(grad), grad_bias)
        )
        for queries_t, keys, values_t, grads, grads_t, grad_biases, weights, dropped in zip(
            *heads, saved[:count], saved[count:]
        ):
            grad_values.append(matmul(grads_t, weights if dropped is None else _zero_(weights.clone(), dropped)))
            grad_weights = matmul(grads, values_t)
            if dropped is not None:
                _zero_(grad_weights, dropped)
            grad_scores = torch._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
            grad_queries.append(matmul(grad_scores, keys))
            grad_keys.append(matmul(queries_t, grad_scores))
            if grad_biases is not None:
                grad_biases += grad_scores
        grad_key, grad_value = (_joined(each, query, transpose=True) for each in (grad_keys, grad_values))
        return _joined(grad_queries, query), grad_key, grad_value.mul_(ctx.gain), grad_bias, None, None


class CpuTrainingOps(TrainingOps):
    @staticmethod
    def linear(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        is_faster = suits_onednn(inputs, len(inputs) * weight.numel())
        return _OneDnnLinear.apply(inputs, weight) if is_faster else F.linear(inputs, weight)

    @staticmethod
    def rms_norm(inputs: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        return _RMSNorm.apply(inputs, weight, eps)

    @staticmethod
    def dropout(inputs: torch.Tensor, p: float) -> torch.Tensor:
        return _Dropout.apply(inputs, p) if p else inputs

    @classmethod
    def relu_dropout(cls, inputs: torch.Tensor, p: float) -> torch.Tensor:
        return _ReluDropout.apply(inputs, p) if p else inputs.relu_()

    @staticmethod
    def attention(
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        bias: torch.Tensor | None,
        key_mask: torch.Tensor | None,
        p: float,
    ) -> torch.Tensor:
        if bias is None and not p:
            # torch's fused kernel has no dropout, and gives a bias no gradient.
            return TrainingOps.attention(query, key, value, bias, key_mask, p)
        if query.shape[2:].numel() * key.shape[2] >= MIN_HEAD_MULTIPLICATIONS:
            return _AttentionByHead.apply(query, key, value, bias, key_mask, p)
        scores = query @ key.mT
        for term in (bias, key_mask):
            scores = scores if term is None else scores.add_(term)
        return CpuTrainingOps.dropout(scores.softmax(-1), p) @ value
