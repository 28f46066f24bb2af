"""
What training changes in a model with adapters, but PEFT does not save.

That is a base parameter which the script has unfrozen, the running statistics of a batch norm, and the network of a
prompt encoder. The first two are added to the adapters' own files, where PEFT finds them. Only a resume needs the rest,
which a checkpoint holds in one more file.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.modules.module import _IncompatibleKeys

from ..trainer_utils import _is_peft_model
from ..utils import ADAPTER_SAFE_WEIGHTS_NAME, logging
from .peft_adapters import adapter_folders, holds_only_adapters, inner_model, prompt_network, read_adapter


if TYPE_CHECKING:
    from ..trainer import Trainer


logger = logging.get_logger(__name__)

BESIDE_ADAPTERS_NAME = "beside_adapters.safetensors"
FORMAT_VERSION = 1


def _named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))


def _left_out(model: Any, folders: Iterable[str]) -> dict[str, torch.Tensor]:
    """The base model's tensors that training changes and that no adapter in `folders` holds, under each of their names."""
    tensors = _named_tensors(model)
    norms = [module for module in model.modules() if getattr(module, "track_running_stats", False)]
    changing = {each for each in tensors.values() if each.requires_grad}
    changing |= {buffer for norm in norms for buffer in norm.buffers(recurse=False)}
    changing -= {each for key, each in tensors.items() if model.peft_config.keys() & key.split(".")}
    for folder in folders if changing else ():
        changing -= {tensors.get(key) for key in read_adapter(model, folder)}
    return {key: each for key, each in tensors.items() if each in changing}


def _unsaved(model: Any, checkpoint: str) -> dict[str, torch.Tensor]:
    networks = {key: each for name in model.peft_config for key, each in prompt_network(model, name).items()}
    return _left_out(model, adapter_folders(model, checkpoint).values()) | networks


def _copies(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {key: each.detach().to("cpu", copy=True).contiguous() for key, each in tensors.items() if not each.is_meta}


def complete_adapters(model: nn.Module, output_dir: str, state_dict: Mapping[str, torch.Tensor] | None) -> None:
    """Adds to each adapter that has just been saved. `state_dict` has the whole tensors of a sharded model."""
    _, inner = inner_model(model)
    if not (_is_peft_model(inner) or getattr(inner, "_hf_peft_config_loaded", False)):
        return
    prefix = "" if _is_peft_model(inner) else "base_model.model."
    for name, folder in adapter_folders(inner, output_dir).items():
        path = os.path.join(folder, ADAPTER_SAFE_WEIGHTS_NAME)
        if name in inner.peft_config and os.path.isfile(path) and (tensors := _left_out(inner, [folder])):
            if state_dict is not None:
                tensors = {key: state_dict[key] for key in tensors if key in state_dict}
            whole = {prefix + key: each for key, each in tensors.items() if not hasattr(each, "device_mesh")}
            # A tied tensor goes in under each of its names, since not every loader keeps the tie.
            values = _copies(load_file(path) | whole)
            save_file(values, path, {"format": "pt"})


def save_beside_adapters(trainer: Trainer, checkpoint: str) -> None:
    """Completes a checkpoint whose adapters have just been saved."""
    model: Any = trainer.model
    if not trainer.args.should_save or not holds_only_adapters(trainer, model, checkpoint, with_networks=True):
        return
    _, inner = inner_model(model)
    if values := _copies(_unsaved(inner, checkpoint)):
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
        # The file may be left from an earlier save of this step, and what the adapters hold is never older.
        held = {key for folder in adapter_folders(inner, checkpoint).values() for key in read_adapter(inner, folder)}
        saved = {key: value for key, value in load_file(path).items() if key not in held}
        unexpected = inner.load_state_dict(saved, False).unexpected_keys
    tensors = _named_tensors(model)
    restored = {tensors.get(prefix + key) for key in saved}
    absent = {prefix + key: each for key, each in _unsaved(inner, checkpoint).items() if each not in restored}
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
