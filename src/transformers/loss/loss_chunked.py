"""An output projection and cross-entropy that hold the logits of only a slice of the vocabulary at a time."""

from collections.abc import Iterator
from typing import Any

import torch

from ..utils.compile_or_eager import compile_or_eager
from ..utils.onednn import matmul


IGNORE_INDEX = -100

# Logits per chunk. A CPU wants them in its cache; an accelerator wants few, large kernels.
_CPU_CHUNK_LOGITS = 2**20
_ACCELERATOR_CHUNK_LOGITS = 2**26
_MIN_CHUNKS = 8
_ALIGNMENT = 128


def chunked_cross_entropy(
    hidden_states: torch.Tensor,
    weight: torch.Tensor,
    labels: torch.Tensor,
    z_loss: float = 0.0,
    chunk_size: int | None = None,
    compile: bool = False,
) -> torch.Tensor:
    """
    The mean cross-entropy of the logits `hidden_states @ weight.T`, which are never held in full.

    The backward pass computes each chunk of logits again. Under autocast the products run in its precision. The softmax
    is always taken in at least float32.

    Args:
        hidden_states (`torch.Tensor` of shape `(..., hidden_size)`):
            The input of the output projection.
        weight (`torch.Tensor` of shape `(vocab_size, hidden_size)`):
            The weight of the output projection.
        labels (`torch.LongTensor` of shape `(...)`):
            The target of each position, or -100 to leave it out. They are not shifted.
        z_loss (`float`, *optional*, defaults to 0.0):
            Adds this factor times the mean of `logsumexp(logits) ** 2`, which keeps the logits from drifting.
        chunk_size (`int`, *optional*):
            Vocabulary entries per chunk. By default it follows the device and the number of labels.
        compile (`bool`, *optional*, defaults to `False`):
            Whether to fuse the elementwise work on each chunk with `torch.compile`.
    """
    if labels.shape != hidden_states.shape[:-1]:
        raise ValueError(
            f"There must be one label per hidden state, but `labels` has shape {tuple(labels.shape)} and "
            f"`hidden_states` has shape {tuple(hidden_states.shape)}."
        )
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"`chunk_size` must be at least 1, but is {chunk_size}.")

    hidden_states, labels = hidden_states.reshape(-1, weight.shape[1]), labels.reshape(-1)
    counted = labels != IGNORE_INDEX
    torch._assert_async(
        (~counted | ((labels >= 0) & (labels < weight.shape[0]))).all(),
        "A label is neither -100 nor within the vocabulary. Check that the tokenizer matches the model.",
    )
    if torch.is_autocast_enabled(weight.device.type):
        dtype = torch.get_autocast_dtype(weight.device.type)
        hidden_states, weight = hidden_states.to(dtype), weight.to(dtype)

    log_z, label_logits = _softmax_terms(hidden_states, weight, labels, chunk_size, compile)
    losses = log_z - label_logits + z_loss * log_z.square()
    return torch.where(counted, losses, 0.0).sum() / counted.sum().clamp(min=1)


def z_loss_of_logits(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """The mean of `logsumexp(logits) ** 2` over the positions whose label counts."""
    counted = labels != IGNORE_INDEX
    return torch.where(counted, _widen(logits).logsumexp(-1).square(), 0.0).sum() / counted.sum().clamp(min=1)


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _chunks(weight: torch.Tensor, num_labels: int, chunk_size: int | None) -> Iterator[slice]:
    vocab_size = weight.shape[0]
    if chunk_size is None:
        budget = _CPU_CHUNK_LOGITS if weight.is_cpu else _ACCELERATOR_CHUNK_LOGITS
        wanted = min(budget // max(num_labels, 1), vocab_size // _MIN_CHUNKS)
        chunk_size = (wanted // _ALIGNMENT + 1) * _ALIGNMENT
    return (slice(start, start + chunk_size) for start in range(0, vocab_size, chunk_size))


def _locate(columns: torch.Tensor, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A valid index into a chunk for each label, and whether the label really lies there."""
    index = columns.clamp(0, width - 1)
    return index[:, None], index == columns


def _chunk_terms(logits: torch.Tensor, columns: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    logits = _widen(logits)
    index, inside = _locate(columns, logits.shape[1])
    label_logits = torch.where(inside, logits.gather(1, index)[:, 0], 0.0)
    largest = logits.amax(1)
    return (logits - largest[:, None]).exp_().sum(1).log() + largest, label_logits


def _chunk_gradient(
    logits: torch.Tensor,
    columns: torch.Tensor,
    log_z: torch.Tensor,
    grad_log_z: torch.Tensor,
    grad_label: torch.Tensor,
) -> torch.Tensor:
    grad = (logits - log_z[:, None]).exp_().mul_(grad_log_z[:, None])
    if torch.compiler.is_compiling():
        # A comparison fuses with the line above, which a scatter does not.
        is_label = torch.arange(logits.shape[1], device=logits.device) == columns[:, None]
        grad = grad + is_label * grad_label[:, None]
    else:
        index, inside = _locate(columns, logits.shape[1])
        grad.scatter_add_(1, index, (inside * grad_label)[:, None])
    return grad.to(logits.dtype)


# These are custom operators so that `torch.compile` does not look inside. It would see that the backward pass repeats
# the forward pass's products, and keep all the logits.
@torch.library.custom_op("transformers::chunked_softmax_terms", mutates_args=())
def _softmax_terms(
    hidden_states: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor, chunk_size: int | None, compile: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each position's `logsumexp(logits)`, and the logit of its label."""
    chunk_terms = compile_or_eager(_chunk_terms) if compile else _chunk_terms
    log_zs, label_logits = zip(
        *(
            chunk_terms(matmul(hidden_states, weight[chunk].T), labels - chunk.start)
            for chunk in _chunks(weight, len(labels), chunk_size)
        )
    )
    return torch.stack(log_zs).logsumexp(0), torch.stack(label_logits).sum(0)


@torch.library.custom_op("transformers::chunked_softmax_terms_backward", mutates_args=())
def _softmax_terms_backward(
    hidden_states: torch.Tensor,
    weight: torch.Tensor,
    labels: torch.Tensor,
    log_z: torch.Tensor,
    grad_log_z: torch.Tensor,
    grad_label: torch.Tensor,
    chunk_size: int | None,
    compile: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    chunk_gradient = compile_or_eager(_chunk_gradient) if compile else _chunk_gradient
    grad_hidden = log_z.new_zeros(hidden_states.shape)
    grad_weight = weight.new_empty(weight.shape)
    for chunk in _chunks(weight, len(labels), chunk_size):
        logits = matmul(hidden_states, weight[chunk].T)
        grad_logits = chunk_gradient(logits, labels - chunk.start, log_z, grad_log_z, grad_label)
        grad_hidden += matmul(grad_logits, weight[chunk])
        grad_weight[chunk] = matmul(grad_logits.T, hidden_states)
    return grad_hidden.to(hidden_states.dtype), grad_weight


@_softmax_terms.register_fake
def _terms_like(hidden_states: torch.Tensor, *_: object) -> tuple[torch.Tensor, torch.Tensor]:
    terms = _widen(hidden_states.new_empty(hidden_states.shape[0]))
    return terms, torch.empty_like(terms)


@_softmax_terms_backward.register_fake
def _gradients_like(hidden_states: torch.Tensor, weight: torch.Tensor, *_: object) -> tuple[torch.Tensor, ...]:
    return hidden_states.new_empty(hidden_states.shape), weight.new_empty(weight.shape)


def _save_for_backward(ctx: Any, inputs: tuple, output: tuple) -> None:
    ctx.save_for_backward(*inputs[:3], output[0])
    ctx.options = inputs[3:]


def _backward(ctx: Any, grad_log_z: torch.Tensor, grad_label: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return *_softmax_terms_backward(*ctx.saved_tensors, grad_log_z, grad_label, *ctx.options), None, None, None


_softmax_terms.register_autograd(_backward, setup_context=_save_for_backward)
