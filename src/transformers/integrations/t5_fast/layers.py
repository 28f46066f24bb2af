"""T5's stacks for a training step. Each block is called, so that FSDP2 gathers it, and its layers' weights are read."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from ...activations import NewGELUActivation
from ...utils.compile_or_eager import compile_or_eager
from .ops import TrainingOps


Ops = type[TrainingOps]
# T5, mT5 and umT5 have modules of the same layout, but no class in common.
Module = Any


def run_stack(
    ops: Ops,
    stack: Module,
    embeddings: torch.Tensor,
    key_mask: torch.Tensor | None,
    memory: torch.Tensor | None = None,
    memory_mask: torch.Tensor | None = None,
    compile: bool = False,
) -> torch.Tensor:
    """
    The last hidden states of an encoder, or of a decoder that attends to `memory`.

    The masks come from [`additive_mask`].
    """
    block_function: Callable = _decoder_block if stack.is_decoder else _encoder_block
    if compile:
        # All blocks of a stack share one compiled graph, so compiling takes the same time at any depth.
        block_function = compile_or_eager(block_function)

    step = partial(_run_block, partial(block_function, ops))
    hidden, bias = ops.dropout(embeddings.flatten(0, 1), _rate(stack.dropout)).view_as(embeddings), None
    # The first block's input would be a view, and need a graph of its own.
    hidden = hidden.clone() if compile else hidden
    memory = None if memory is None else memory.flatten(0, 1)
    for block in stack.block:
        # By position, as reentrant checkpointing needs. Each of umT5's blocks makes its own bias, and takes none.
        inherited = () if stack.config.model_type == "umt5" else (bias,)
        hidden, *made = block(hidden, key_mask, *inherited, memory, memory_mask, fast_block=step)
        bias = made[0] if made else bias
    hidden = ops.dropout(_norm(ops, stack.final_layer_norm, hidden.flatten(0, 1)), _rate(stack.dropout))
    return hidden.view_as(embeddings)


def _run_block(
    block_function: Callable,
    block: Module,
    hidden: torch.Tensor,
    key_mask: torch.Tensor | None,
    bias: torch.Tensor | None,
    memory: torch.Tensor | None,
    memory_mask: torch.Tensor | None,
) -> tuple[torch.Tensor, ...]:
    """The block's output and, if it has weights for one, its position bias."""
    attention = block.layer[0].SelfAttention
    made = (_position_bias(attention, hidden.shape[1]),) if attention.has_relative_attention_bias else ()
    others = (memory, memory_mask) if block.is_decoder else ()
    # Not the block, to which FSDP2 gives another class, and so another compiled graph.
    return block_function(block.layer, hidden, made[0] if made else bias, key_mask, *others), *made


def additive_mask(mask: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor | None:
    """Turns a padding mask of shape `(batch, length)` into a term of the attention scores."""
    if mask is None:
        return None
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask == 0, _masked_score(mask.device))[:, None, None, :]


def _masked_score(device: torch.device) -> float:
    """Far below any real score, yet finite when two masks add up, in whichever precision attention runs."""
    is_half = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type) == torch.float16
    return -3e4 if is_half else -1e9


def _position_bias(attention: Module, length: int) -> torch.Tensor:
    # The bias depends only on the distance, so one row that spans all distances holds every value.
    row = attention.compute_bias(1, 2 * length - 1, past_seen_tokens=length - 1)[:, :, 0]
    if attention.is_decoder:
        row = F.pad(row[..., :length], (0, length - 1), value=_masked_score(row.device))
    # Repeating that row, and reading it back in rows that are one shorter, shifts each row by one.
    repeated = F.pad(row, (0, 1)).repeat(1, 1, length)[..., :-length]
    return repeated.unflatten(-1, (length, 2 * length - 1))[..., length - 1 :].contiguous()


def _encoder_block(
    ops: Ops, layers: Module, inputs: torch.Tensor, bias: torch.Tensor, key_mask: torch.Tensor | None
) -> torch.Tensor:
    hidden = _self_attention(ops, layers[0], len(inputs), inputs.flatten(0, 1), bias, key_mask)
    return hidden.view_as(inputs) + _feed_forward(ops, layers[1], hidden).view_as(inputs)


def _decoder_block(
    ops: Ops,
    layers: Module,
    inputs: torch.Tensor,
    bias: torch.Tensor,
    key_mask: torch.Tensor | None,
    memory: torch.Tensor,
    memory_mask: torch.Tensor | None,
) -> torch.Tensor:
    batch_size = len(inputs)
    hidden = _self_attention(ops, layers[0], batch_size, inputs.flatten(0, 1), bias, key_mask)
    layer = layers[1]
    attention = layer.EncDecAttention
    (query,) = _project(ops, _norm(ops, layer.layer_norm, hidden), attention.q)
    key, value = _project(ops, memory, attention.k, attention.v)
    output = _attend(ops, attention, batch_size, (query, key, value), None, memory_mask)
    hidden = hidden + ops.dropout(output, _rate(layer.dropout))
    return hidden.view_as(inputs) + _feed_forward(ops, layers[2], hidden).view_as(inputs)


def _self_attention(
    ops: Ops, layer: Module, batch_size: int, hidden: torch.Tensor, bias: torch.Tensor, key_mask: torch.Tensor | None
) -> torch.Tensor:
    attention = layer.SelfAttention
    states = _project(ops, _norm(ops, layer.layer_norm, hidden), attention.q, attention.k, attention.v)
    return hidden + ops.dropout(_attend(ops, attention, batch_size, states, bias, key_mask), _rate(layer.dropout))


def _attend(
    ops: Ops,
    attention: Module,
    batch_size: int,
    states: tuple[torch.Tensor, ...],
    bias: torch.Tensor | None,
    key_mask: torch.Tensor | None,
) -> torch.Tensor:
    shape = (batch_size, -1, attention.n_heads, attention.key_value_proj_dim)
    query, key, value = (tensor.view(shape).transpose(1, 2) for tensor in states)
    output = ops.attention(query, key, value, bias, key_mask, attention.dropout if attention.training else 0.0)
    return ops.linear(output.transpose(1, 2).reshape(-1, attention.inner_dim), attention.o.weight)


def _feed_forward(ops: Ops, layer: Module, hidden: torch.Tensor) -> torch.Tensor:
    dense = layer.DenseReluDense
    normed, p = _norm(ops, layer.layer_norm, hidden), _rate(dense.dropout)
    if hasattr(dense, "wi_0"):
        gate, inner = _project(ops, normed, dense.wi_0, dense.wi_1)
        inner = ops.dropout(_activate(dense.act, gate) * inner, p)
    elif isinstance(dense.act, nn.ReLU):
        inner = ops.relu_dropout(ops.linear(normed, dense.wi.weight), p)
    else:
        inner = ops.dropout(_activate(dense.act, ops.linear(normed, dense.wi.weight)), p)
    return ops.dropout(ops.linear(inner, dense.wo.weight), _rate(layer.dropout))


def _activate(activation: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    # The same function in one kernel instead of eight.
    return F.gelu(inputs, approximate="tanh") if isinstance(activation, NewGELUActivation) else activation(inputs)


def _project(ops: Ops, inputs: torch.Tensor, *linears: nn.Linear) -> tuple[torch.Tensor, ...]:
    """Applies equally wide projections of the same input as one product."""
    if len(linears) == 1:
        return (ops.linear(inputs, linears[0].weight),)
    return ops.linear(inputs, torch.cat([linear.weight for linear in linears])).chunk(len(linears), dim=1)


def _norm(ops: Ops, norm: Module, hidden: torch.Tensor) -> torch.Tensor:
    return ops.rms_norm(hidden, norm.weight, norm.variance_epsilon)


def _rate(dropout: nn.Dropout) -> float:
    return dropout.p if dropout.training else 0.0
