"""Keeps the weights that a run ended with when its best checkpoint cannot be loaded over them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import load_file
from torch import nn

from ..trainer_utils import PREFIX_CHECKPOINT_DIR
from ..utils import SAFE_WEIGHTS_NAME, is_sagemaker_mp_enabled, logging


if TYPE_CHECKING:
    from ..trainer import Trainer


logger = logging.get_logger(__name__)

LAST_WEIGHTS_NAME = "last-weights"

# Takes a model and a checkpoint. Returns the tensors that loading would copy, under the model's names, and whether
# loading would accept that set of names.
Preview = Callable[[nn.Module, str], tuple[Mapping[str, Any], bool]]


def can_keep_weights(trainer: Trainer) -> bool:
    """Only a process that has all of the model can copy and save it alone."""
    is_sharded = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or trainer.is_fsdp_xla_enabled
    return not (is_sharded or trainer.is_distributed_loading_by_transformers or is_sagemaker_mp_enabled())


def _preview_by_name(model: nn.Module, checkpoint: str) -> tuple[Mapping[str, Any], bool]:
    return load_file(os.path.join(checkpoint, SAFE_WEIGHTS_NAME)), True


def _tensors_at_risk(model: nn.Module, checkpoint: str, preview: Preview) -> list[torch.Tensor]:
    """What a load that fails may have overwritten by then. Nothing, if all names and shapes fit."""
    if not os.path.isdir(checkpoint):
        return []
    try:
        saved, names_fit = preview(model, checkpoint)
    except Exception:  # If the file is at fault, loading will say what is wrong with it.
        return [each for each in model.parameters() if each.requires_grad]
    buffers: dict[str, torch.Tensor] = dict(model.named_buffers(remove_duplicate=False))
    tensors = dict(model.named_parameters(remove_duplicate=False)) | buffers
    arrivals = {tensors[name]: value for name, value in saved.items() if name in tensors}
    if names_fit and all(value.shape == each.shape for each, value in arrivals.items()):
        return []
    persistent = {buffers[name] for name in model.state_dict() if name in buffers}
    return [each for each in set(tensors.values()) if each.requires_grad or each in arrivals or each in persistent]


def _keep_on_disk(trainer: Trainer, trial: Any) -> str:
    run = trainer._get_output_dir(trial)
    folder = os.path.join(run, f"{PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}")
    best = trainer.state.best_model_checkpoint or ""
    if not os.path.isdir(folder) or os.path.abspath(folder) == os.path.abspath(best):
        folder = os.path.join(run, LAST_WEIGHTS_NAME)
        trainer.save_model(folder, _internal_call=True)
    return folder


@contextmanager
def last_weights_kept(trainer: Trainer, trial: Any, preview: Preview = _preview_by_name) -> Iterator[None]:
    """
    If the block fails, the model gets its weights back, and they are saved unless a checkpoint holds them.

    A process that fails waits once for the others, lest its exit end the one that is saving. Those that do not fail
    must wait once too.
    """
    if not can_keep_weights(trainer):
        yield
        return
    model: Any = trainer.model
    at_risk = _tensors_at_risk(model, str(trainer.state.best_model_checkpoint), preview)
    copies = {tensor: tensor.detach().to("cpu", copy=True) for tensor in at_risk if not tensor.is_meta}
    versions = {each: each._version for each in model.parameters() if each.requires_grad and each not in copies}
    try:
        yield
    except Exception:
        try:
            for tensor, value in copies.items():
                tensor.data.copy_(value)
            # Otherwise the load went through, and the script's own code failed after it.
            if all(parameter._version == version for parameter, version in versions.items()):
                logger.error(
                    f"Training is finished, but {trainer.state.best_model_checkpoint} could not be loaded. No "
                    f"checkpoint was deleted, and the weights of the last step are in {_keep_on_disk(trainer, trial)}."
                )
        finally:
            trainer.accelerator.wait_for_everyone()
        raise
