"""Loads each PEFT adapter of a checkpoint into the adapter that it was saved from."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.modules.module import _IncompatibleKeys

from ..trainer_utils import _is_peft_model
from ..utils import (
    ADAPTER_SAFE_WEIGHTS_NAME,
    ADAPTER_WEIGHTS_NAME,
    SAFE_WEIGHTS_INDEX_NAME,
    SAFE_WEIGHTS_NAME,
    WEIGHTS_INDEX_NAME,
    WEIGHTS_NAME,
    is_sagemaker_mp_enabled,
)


if TYPE_CHECKING:
    from ..trainer import Trainer


def _holds_any(folder: str, names: tuple[str, ...]) -> bool:
    return any(os.path.isfile(os.path.join(folder, name)) for name in names)


def inner_model(model: nn.Module) -> tuple[str, Any]:
    """What `torch.compile` and data parallelism put before the model's names, and the model within them."""
    prefix = ""
    while "_orig_mod" in model._modules or isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        name, model = next(model.named_children())
        prefix += f"{name}."
    return prefix, model


def _active_adapters(model: Any) -> list[str]:
    return list(model.active_adapters if _is_peft_model(model) else model.active_adapters())


def adapter_folders(model: Any, checkpoint: str) -> dict[str, str]:
    """A `PeftModel` saves "default" at the top and the others below. After `add_adapter`, the active one is on top."""
    files = (ADAPTER_SAFE_WEIGHTS_NAME, ADAPTER_WEIGHTS_NAME)
    below = {name: os.path.join(checkpoint, name) for name in sorted(os.listdir(checkpoint))}
    folders = {name: folder for name, folder in below.items() if _holds_any(folder, files)}
    if not _is_peft_model(model):
        return {_active_adapters(model)[0]: checkpoint} if _holds_any(checkpoint, files) else {}
    if _holds_any(checkpoint, files):
        folders["default" if folders or "default" in model.peft_config else _active_adapters(model)[0]] = checkpoint
    return folders


def holds_only_adapters(trainer: Trainer, model: nn.Module, checkpoint: str, with_networks: bool = False) -> bool:
    """
    Whether `checkpoint` has adapters in place of a model, and no backend that shards the model has to load them.

    A model with a `prompt_network` counts only under `with_networks`, since its adapters alone do not restore it.
    """
    is_sharded = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or trainer.is_fsdp_xla_enabled
    if is_sharded or trainer.is_distributed_loading_by_transformers or is_sagemaker_mp_enabled():
        return False
    _, inner = inner_model(model)
    if not (_is_peft_model(inner) or getattr(inner, "_hf_peft_config_loaded", False)) or not os.path.isdir(checkpoint):
        return False
    if not with_networks and any(prompt_network(inner, name) for name in inner.peft_config):
        return False
    whole = (SAFE_WEIGHTS_NAME, WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_INDEX_NAME)
    return not _holds_any(checkpoint, whole) and bool(adapter_folders(inner, checkpoint))


def prompt_network(model: Any, name: str) -> dict[str, nn.Parameter]:
    """The parameters of a prompt encoder that is more than an embedding. PEFT saves only what it puts out."""
    if name not in model.peft_config or not model.peft_config[name].is_prompt_learning:
        return {}
    encoder = model.prompt_encoder[name]
    is_network = any(list(child.parameters()) for child in encoder.children() if child is not encoder.embedding)
    return dict(encoder.named_parameters(f"prompt_encoder.{name}")) if is_network else {}


def read_adapter(model: Any, folder: str) -> dict[str, torch.Tensor]:
    """An adapter's file, without the prefix that only a `PeftModel` has."""
    from peft import load_peft_weights

    prefix = "" if _is_peft_model(model) else "base_model.model."
    return {key.removeprefix(prefix): value for key, value in load_peft_weights(folder, device="cpu").items()}


def _load_adapter(model: Any, name: str, folder: str, is_trainable: bool) -> tuple[list[str], list[str]]:
    """Returns the missing and the unexpected keys."""
    from peft import set_peft_model_state_dict

    result: Any
    if network := prompt_network(model, name):
        # PEFT would take the encoder's output for its input.
        kept = {"prompt_embeddings": model.prompt_encoder[name].embedding.weight}
        result = set_peft_model_state_dict(model, read_adapter(model, folder) | kept, name)
        return list(network), [key for key in result.unexpected_keys if key not in kept]
    if _is_peft_model(model):
        is_new = name not in model.peft_config
        result = model.load_adapter(
            folder, name, is_trainable=is_trainable, autocast_adapter_dtype=is_new, strict_adapter_check="ignore"
        )
        missing = result.missing_keys
    else:
        result = set_peft_model_state_dict(model, read_adapter(model, folder), name)
        trained = {key for key, each in model.named_parameters(remove_duplicate=False) if each.requires_grad}
        missing = [key for key in result.missing_keys if key in trained]
    missing = [key for key in missing if name in key.split(".")]
    if missing and len(missing) == len(result.unexpected_keys):
        # PEFT saves the model's own names, but converts them as published ones on loading, which spoils some.
        saved, names = read_adapter(model, folder), {key: "".join(key.rsplit(f".{name}", 1)) for key in missing}
        if saved.keys() >= set(names.values()):
            return [], model.load_state_dict({key: saved[names[key]] for key in missing}, False).unexpected_keys
    return missing, result.unexpected_keys


def load_adapters(model: nn.Module, checkpoint: str, is_resume: bool) -> _IncompatibleKeys:
    """
    Restores the adapters in place. Which of them are active, and which parameters are trained, stays as it is.

    Only on a resume does the model gain the saved adapters that it lacks.
    """
    prefix, inner = inner_model(model)
    active, folders = _active_adapters(inner), adapter_folders(inner, checkpoint)
    missing: list[str] = []
    unexpected: list[str] = []
    for name, folder in folders.items():
        if is_resume or name in inner.peft_config:
            try:
                absent, spare = _load_adapter(inner, name, folder, is_resume and name in active)
            except KeyError as error:
                raise ValueError(
                    f"The adapter in {folder} has no value for {error}. Configure the adapter as the saved run did, "
                    "with the same `modules_to_save`, or name another checkpoint."
                ) from error
            missing, unexpected = missing + absent, unexpected + spare
    parameters = dict(inner.named_parameters(remove_duplicate=False))
    if is_resume and not any(parameter.requires_grad for parameter in parameters.values()):
        inner.set_adapter(active[0])  # `from_pretrained` freezes the adapter that it loads.
    unsaved = inner.peft_config.keys() - folders.keys()
    missing += [key for key, each in parameters.items() if each.requires_grad and unsaved.intersection(key.split("."))]
    return _IncompatibleKeys([prefix + key for key in missing], unexpected)
