"""What pretraining needs of FSDP2 beyond what [`Trainer`] does."""

import copy
from dataclasses import replace
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin

from ...modeling_layers import GradientCheckpointingLayer
from ..console import warn


def set_up_fsdp(trainer: Any) -> None:
    """Comes after `trainer` has made its accelerator."""
    args, state = trainer.args, trainer.accelerator.state
    if args.fsdp_plugin_args and not trainer.is_fsdp_enabled and args.device.type == "cpu":
        # accelerate turns FSDP on only for accelerators, though torch's works over gloo.
        state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        state.fsdp_plugin = FullyShardedDataParallelPlugin(**args.fsdp_plugin_args)
        if state.mixed_precision != "no":
            state.fsdp_plugin.set_mixed_precision(state.mixed_precision)
        trainer.is_fsdp_enabled = True
    if not trainer.accelerator.is_fsdp2:
        return
    if not trainer.given_model.config.is_encoder_decoder and not state.fsdp_plugin.transformer_cls_names_to_wrap:
        # BERT names its embeddings as a unit, which cannot be apart from its tied head. BigBird names none.
        layers = {
            type(each).__name__
            for each in trainer.given_model.modules()
            if isinstance(each, GradientCheckpointingLayer)
        }
        state.fsdp_plugin.transformer_cls_names_to_wrap = sorted(layers) or None
    if state.fsdp_plugin.activation_checkpointing:
        # accelerate's would draw other dropout masks when it computes a block again.
        state.fsdp_plugin.activation_checkpointing, args.activation_checkpointing = False, True
    if policy := state.fsdp_plugin.mixed_precision_policy:
        # As DDP does: the sum then depends less on the number of processes, and the loss is not rounded.
        policy = replace(policy, reduce_dtype=torch.float32, output_dtype=None)
        # A router casts its weights to float32, and FSDP2 refuses gradients of two types.
        has_routers = trainer.plan.family.has_experts
        state.fsdp_plugin.mixed_precision_policy = replace(policy, param_dtype=None) if has_routers else policy
    # Otherwise each process would keep the whole gradient between the batches of a step.
    trainer.accelerator.gradient_state.plugin_kwargs.setdefault("sync_each_batch", True)


def await_unused_weights(model: Any, is_known: bool) -> None:
    """A model that is not `is_known` may skip other weights in each process, yet all must exchange the same ones."""
    sharded = [] if is_known else [module for module in model.modules() if hasattr(module, "reshard")]
    if sharded and not hasattr(sharded[0], "set_reduce_scatter_unused_params"):
        warn("If this model skips layers for some batches, --fsdp needs torch 2.13 or later.")
        return
    for module in sharded:
        module.set_reduce_scatter_unused_params(True)


def own_class(model: Any) -> type:
    """FSDP2 gives a model a subclass of its class."""
    return next(each for each in type(model).__mro__ if not hasattr(each, "reshard"))


def whole_weights(trainer: Any) -> dict[str, torch.Tensor]:
    """In the first process, all weights, with those that are tied still one tensor. All processes must call it."""
    weights = trainer.accelerator.get_state_dict(trainer.model)
    first_names: dict[torch.Tensor, str] = {}
    for name, weight in trainer.model.named_parameters(remove_duplicate=False):
        if name in weights:
            weights[name] = weights[first_names.setdefault(weight, name)]
    return weights


def save_description(trainer: Any, folder: str) -> None:
    """What a sharded checkpoint lacks, if a model is to be made from it."""
    config = copy.deepcopy(trainer.model.config)
    config.architectures = [
        own_class(trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)).__name__
    ]
    config.save_pretrained(folder)
    if trainer.model.can_generate():
        trainer.model.generation_config.save_pretrained(folder)
    trainer.processing_class.save_pretrained(folder)
