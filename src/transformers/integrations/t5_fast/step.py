"""An opt-in training step for T5, mT5 and umT5 that computes the loss and nothing else."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from ...loss.loss_chunked import IGNORE_INDEX, chunked_cross_entropy, z_loss_of_logits
from ...utils import logging
from ...utils.cpu_memory import keep_freed_memory
from .layers import Module, additive_mask, run_stack
from .ops import TrainingOps
from .ops_cpu import CpuTrainingOps


logger = logging.get_logger(__name__)

# A tensor, or `None`, for the encoder and for the decoder.
Pair = tuple[Any, Any]

# The chunked loss computes each logit twice, which on a CPU is not worth the memory of so few.
_MOST_KEPT_LOGITS = 2**23
# `Trainer` passes the first, and neither changes what the model computes.
_NEUTRAL_ARGUMENTS = ("num_items_in_batch", "return_dict")
_STANDARD_MODULES = ("torch.nn.modules.", "transformers.models.", "transformers.activations")
_ROLES: dict[str, type] = {
    **dict.fromkeys(("q", "k", "v", "o", "wi", "wi_0", "wi_1", "wo", "lm_head"), nn.Linear),
    **dict.fromkeys(("shared", "embed_tokens", "relative_attention_bias"), nn.Embedding),
    "dropout": nn.Dropout,
}


@dataclass(frozen=True)
class FastTraining:
    """The arguments of [`enable_fast_training`]."""

    z_loss: float
    compile: bool
    keep_memory: bool


def enable_fast_training(self: Module, z_loss: float = 0.0, compile: bool = False, keep_memory: bool = True) -> None:
    """
    Makes training steps faster and smaller.

    From now on a call in training mode with `labels` returns only the loss, unless it passes `output_logits=True`.
    Loss and gradients are the usual ones up to rounding, but dropout draws other masks from the same seed. Evaluation,
    generation and the saved model are unchanged, so call this again after loading a model.

    Args:
        z_loss (`float`, *optional*, defaults to 0.0):
            Adds this factor times the mean of `logsumexp(logits) ** 2` to the training loss. T5 used 1e-4.
        compile (`bool`, *optional*, defaults to `False`):
            Whether to run each block through `torch.compile`. It is meant for CUDA devices.
        keep_memory (`bool`, *optional*, defaults to `True`):
            Whether the first step on a CPU tells glibc to keep freed memory for reuse. That holds for the whole process
            until it ends, so its memory stays at its peak.
    """
    if not (math.isfinite(z_loss) and z_loss >= 0):
        raise ValueError(f"`z_loss` must be zero or a positive number such as 1e-4, but is {z_loss}.")
    self.fast_training = FastTraining(z_loss, compile, keep_memory)
    if compile and type(self).forward.__module__.startswith(_STANDARD_MODULES):
        # Otherwise `Trainer` watches the first pass to find that out, and each block is compiled again for its sake.
        self.returns_mean_loss = True


def disable_fast_training(self: Module) -> None:
    """Returns to the ordinary training step, without z-loss."""
    self.fast_training = None


def can_train_fast(model: Module, ids: Pair, masks: Pair, arguments: dict[str, Any]) -> bool:
    """Whether the fast step serves a call with these token ids, padding masks and further arguments."""
    if not model.training or arguments.get("output_logits"):
        return False
    obstacle = _obstacle_in_call(model, ids, masks, arguments) or _obstacle_in_model(model)
    if obstacle:
        logger.warning_once(f"Fast training is enabled, but this step takes the ordinary path because {obstacle}.")
    return not obstacle


def _obstacle_in_call(model: Module, ids: Pair, masks: Pair, arguments: dict[str, Any]) -> str | None:
    if ids[0] is None:
        return "it has no `input_ids`"
    if any(mask is not None and mask.ndim != 2 for mask in masks):
        return "an attention mask is not of shape (batch, length)"
    defaults = {name: getattr(model.config, name) for name in ("output_attentions", "output_hidden_states")}
    for name, value in {**defaults, **arguments}.items():
        if value is not None and value is not False and name not in _NEUTRAL_ARGUMENTS:
            return f"`{name}` is set"
    return None


def _obstacle_in_model(model: Module) -> str | None:
    """Within a block the fast step reads weights without calling their modules, so it would skip what those add."""
    if model.shared.weight.dtype == torch.float16:
        return "the weights are in float16, where T5 has to clamp its activations"
    # It may read the logits.
    if not type(model).forward.__module__.startswith(_STANDARD_MODULES):
        return f"{type(model).__name__} has a `forward` of its own"
    gathered: set[nn.Module] = set()
    for name, module in model.named_modules():
        if module is model:
            continue
        if _is_called_block(name, module):
            gathered.update(module.modules())
            continue
        if not _is_as_built(name, module):
            return f"`{name}` is a {type(module).__name__}"
        # Embeddings are called if they have hooks, as they do under activation checkpointing.
        if _is_hooked(module) and not isinstance(module, nn.Embedding):
            return f"`{name}` has a hook"
        if isinstance(module, nn.Linear):
            is_plain = type(module.weight) in (nn.Parameter, torch.Tensor)
            is_plain = is_plain and module.weight.dtype == model.shared.weight.dtype
            is_sharded = module in gathered and hasattr(module.weight, "device_mesh")
            if module.bias is not None or not (is_plain or is_sharded):
                return f"`{name}` has a bias, or a weight of another type than the embedding's"
    return None


def _is_called_block(name: str, module: nn.Module) -> bool:
    """Whether it is a block that FSDP2 has sharded, or wrapped for checkpointing. Their hooks run as usual."""
    is_block = name.rpartition(".")[0].endswith(".block")
    inner = getattr(module, "_checkpoint_wrapped_module", module)
    is_wrapped = any(base.__module__.startswith("torch.distributed.") for base in type(module).__mro__)
    return is_block and is_wrapped and type(inner).forward.__module__.startswith("transformers.models.")


def _is_as_built(name: str, module: nn.Module) -> bool:
    """A module that was swapped for another of torch's, say a norm for `nn.LayerNorm`, would be computed as T5's."""
    role, origin = name.rpartition(".")[2], type(module).__module__
    if role in _ROLES:
        return type(module) is _ROLES[role]
    if role == "layer":
        return len(module) == (3 if name.startswith("decoder.") else 2)  # type: ignore[arg-type]
    return origin.startswith(_STANDARD_MODULES if role in ("act", "block") else "transformers.models.")


def _is_hooked(module: nn.Module) -> bool:
    # One call with `output_hidden_states=True` leaves hooks behind, which do nothing in other calls.
    return bool(
        module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or any(getattr(hook, "__name__", "") != "output_capturing_hook" for hook in module._forward_hooks.values())
    )


def fast_training_loss(model: Module, ids: Pair, masks: Pair, labels: torch.Tensor) -> torch.Tensor:
    """The mean loss over the labels that are not -100, for a call that [`can_train_fast`] accepted."""
    weight = model.shared.weight
    device_type = weight.device.type
    has_autocast = torch.is_autocast_enabled(device_type)
    compile = _compiles_blocks(model)
    is_compiled = compile or torch.compiler.is_compiling()
    is_eager_cpu = weight.is_cpu and weight.dtype != torch.bfloat16 and not has_autocast and not is_compiled
    ops = CpuTrainingOps if is_eager_cpu else TrainingOps
    if weight.is_cpu and model.fast_training.keep_memory and not torch.compiler.is_compiling():
        keep_freed_memory()

    input_ids, decoder_input_ids = ids
    if decoder_input_ids is None:
        decoder_input_ids = model._shift_right(labels)
    for tokens, mask in zip((input_ids, decoder_input_ids), masks):
        if mask is not None and mask.shape != tokens.shape:
            raise ValueError(
                f"An attention mask has shape {tuple(mask.shape)}, but its tokens have shape {tuple(tokens.shape)}."
            )
    inputs, decoder_inputs = _embed(model, input_ids, decoder_input_ids, is_eager_cpu)
    mask, decoder_mask = (additive_mask(mask, weight.dtype) for mask in masks)

    memory = run_stack(ops, model.encoder, inputs, mask, compile=compile)
    if has_autocast:
        # Every decoder block would otherwise cast it, and keep its own copy.
        memory = memory.to(torch.get_autocast_dtype(device_type))
    hidden = run_stack(ops, model.decoder, decoder_inputs, decoder_mask, memory, mask, compile=compile)
    if model.config.model_type != "mt5" and model.config.scale_decoder_outputs:
        hidden = hidden * model.model_dim**-0.5
    head, z_loss = model.lm_head.weight, model.fast_training.z_loss
    if is_eager_cpu and labels.shape == hidden.shape[:-1] and labels.numel() * len(head) <= _MOST_KEPT_LOGITS:
        logits, labels = ops.linear(hidden.flatten(0, 1), head), labels.flatten()
        loss = F.cross_entropy(logits, labels, reduction="sum") / (labels != IGNORE_INDEX).sum().clamp(min=1)
        return loss + z_loss * z_loss_of_logits(logits, labels) if z_loss else loss
    return chunked_cross_entropy(hidden, head, labels, z_loss, compile=compile)


def _compiles_blocks(model: Module) -> bool:
    # `torch.compile` of the whole model covers the blocks. `DataParallel` runs its replicas in threads, which
    # `torch.compile` does not support.
    return model.fast_training.compile and not (torch.compiler.is_compiling() or getattr(model, "_is_replica", False))


def _embed(
    model: Module, input_ids: torch.Tensor, decoder_input_ids: torch.Tensor, may_be_sparse: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    encoder_table, decoder_table = model.encoder.embed_tokens, model.decoder.embed_tokens
    weight = encoder_table.weight
    is_special = any(_is_hooked(table) or table.padding_idx is not None for table in (encoder_table, decoder_table))
    if is_special or decoder_table.weight is not weight:
        return encoder_table(input_ids), decoder_table(decoder_input_ids)
    # Each lookup has a gradient of the size of the table, so both stacks share one. If the head is tied, its
    # gradient is dense anyway, and autograd adds a sparse one into it.
    ids = torch.cat([input_ids.reshape(-1), decoder_input_ids.reshape(-1)])
    embeddings = F.embedding(ids, weight, sparse=may_be_sparse and model.lm_head.weight is weight)
    inputs, decoder_inputs = embeddings.split([input_ids.numel(), decoder_input_ids.numel()])
    return inputs.view(*input_ids.shape, -1), decoder_inputs.view(*decoder_input_ids.shape, -1)


def add_z_loss(model: Module, loss: torch.Tensor, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Gives a training step on the ordinary path the same objective as the fast one."""
    if model.fast_training is None or not model.fast_training.z_loss or not model.training:
        return loss
    return loss + model.fast_training.z_loss * z_loss_of_logits(logits, labels)
