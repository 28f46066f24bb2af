"""
What training changes in a model with adapters, but PEFT does not save.

That is a base parameter which the script has unfrozen, the running statistics of a batch norm, and the network of a
prompt encoder. A checkpoint holds these in one more file, which is absent if there are none.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.modules.module import _IncompatibleKeys

from .trainer_adapter_weights import adapter_folders, holds_only_adapters, inner_model, prompt_network, read_adapter
from .utils import logging


if TYPE_CHECKING:
    from .trainer import Trainer


logger = logging.get_logger(__name__)

BESIDE_ADAPTERS_NAME = "beside_adapters.safetensors"
FORMAT_VERSION = 1


def _named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))


def _left_out(model: Any, checkpoint: str) -> dict[str, torch.Tensor]:
    """The tensors that training changes and that no adapter's file holds, under each of their names."""
    tensors = _named_tensors(model)
    norms = [module for module in model.modules() if getattr(module, "track_running_stats", False)]
    changing = {each for each in tensors.values() if each.requires_grad}
    changing |= {buffer for norm in norms for buffer in norm.buffers(recurse=False)}
    saved = {key for folder in adapter_folders(model, checkpoint).values() for key in read_adapter(model, folder)}
    changing -= {each for key, each in tensors.items() if key in saved or model.peft_config.keys() & key.split(".")}
    changing |= {each for name in model.peft_config for each in prompt_network(model, name).values()}
    return {key: each for key, each in tensors.items() if each in changing}


def save_beside_adapters(trainer: Trainer, checkpoint: str) -> None:
    """Completes a checkpoint whose adapters have just been saved."""
    model: Any = trainer.model
    if not trainer.args.should_save or not holds_only_adapters(trainer, model, checkpoint, with_networks=True):
        return
    _, inner = inner_model(model)
    names = {tensor: key for key, tensor in _left_out(inner, checkpoint).items() if not tensor.is_meta}
    if names:
        values = {key: tensor.detach().to("cpu", copy=True).contiguous() for tensor, key in names.items()}
        metadata = {"format": "pt", "version": str(FORMAT_VERSION)}
        save_file(values, os.path.join(checkpoint, BESIDE_ADAPTERS_NAME), metadata)


def load_beside_adapters(model: nn.Module, checkpoint: str, load_result: Any) -> _IncompatibleKeys:
    """Restores what `save_beside_adapters` saved. Returns the adapters' `load_result`, brought up to date."""
    prefix, inner = inner_model(model)
    path = os.path.join(checkpoint, BESIDE_ADAPTERS_NAME)
    saved, unexpected = {}, []
    if os.path.isfile(path):
        with safe_open(path, "pt") as file:
            if int((file.metadata() or {}).get("version", FORMAT_VERSION)) > FORMAT_VERSION:
                raise ValueError(f"{path} was written by a newer release. Load it with that release.")
        saved = load_file(path)
        unexpected = inner.load_state_dict(saved, False).unexpected_keys
    tensors = _named_tensors(model)
    restored = {tensors.get(prefix + key) for key in saved}
    absent = {prefix + key: each for key, each in _left_out(inner, checkpoint).items() if each not in restored}
    missing = [key for key in load_result.missing_keys if tensors.get(key, key) not in restored]
    if saved:
        missing += [key for key, each in absent.items() if each.requires_grad and key not in missing]
    # Earlier releases wrote no such file, and their checkpoints must still resume.
    if never_saved := [key for key, each in absent.items() if not (saved and each.requires_grad)]:
        logger.warning(
            f"{checkpoint} has no {BESIDE_ADAPTERS_NAME} with these tensors, which are trained beside the adapters: "
            f"{', '.join(never_saved[:20])}. They stay as they are, so what they had learnt is lost."
        )
        missing = [key for key in missing if key not in never_saved]
    return _IncompatibleKeys(missing, load_result.unexpected_keys + unexpected)
