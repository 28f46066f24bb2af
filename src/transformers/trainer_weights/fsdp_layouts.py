"""Loads a checkpoint whether or not FSDP2 wrote it, and whether or not FSDP2 reads it, on any number of processes."""

import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn


SHARDED_MODEL_NAME, SHARDED_OPTIMIZER_NAME = "pytorch_model_fsdp_0", "optimizer_0"
_GATHERED_MODEL_NAME, _GATHERED_OPTIMIZER_NAME = "pytorch_model_fsdp.bin", "optimizer.bin"
_WRAPPERS = re.compile(r"(_orig_mod|_checkpoint_wrapped_module)\.")


def _plain(name: str) -> str:
    return _WRAPPERS.sub("", name)


def _is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")


def _as(value: Any, like: Any) -> Any:
    """This process's part of a whole tensor, if it has the shape of the sharded tensor `like`."""
    if not _is_sharded(like) or _is_sharded(value) or getattr(value, "shape", None) != like.shape:
        return value
    from torch.distributed.tensor import distribute_tensor

    part = distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None)
    # A copy, since the part may be a view that keeps the whole alive.
    return part.to(like.device, copy=True)


def _read_sharded(folder: Path, tensors: dict[str, Any], depth: int) -> dict[tuple, Any]:
    """The key at `depth` names the one of `tensors` that a value belongs to."""
    from .fsdp_shards import read_sharded

    def like(keys: tuple, shape: torch.Size) -> Any:
        tensor: Any = tensors.get(_plain(str(keys[depth])))
        return tensor if _is_sharded(tensor) and tensor.shape == shape else None

    return read_sharded(folder, like)


def _load(file: Path) -> Any:
    return torch.load(file, map_location="cpu", mmap=True, weights_only=True)


def _handles(trainer: Any) -> bool:
    """DeepSpeed, FSDP1 and XLA have files of their own, and of a model with adapters only those are saved."""
    is_other = trainer.is_deepspeed_enabled or trainer.is_fsdp_xla_enabled or hasattr(trainer.model, "peft_config")
    return not is_other and (getattr(trainer.accelerator, "is_fsdp2", False) or not trainer.is_fsdp_enabled)


def _fsdps_weights(checkpoint: str | Path) -> Path | None:
    paths = (Path(checkpoint, name) for name in (SHARDED_MODEL_NAME, _GATHERED_MODEL_NAME))
    return next(filter(Path.exists, paths), None)


def _whole_weights(checkpoint: str | Path) -> list[Path]:
    return sorted(Path(checkpoint).glob("model*.safetensors"))


def load_by_name(model: nn.Module, checkpoint: str | Path) -> None:
    """Gives `model`, sharded or not, the weights in `checkpoint`, in any layout."""
    own = model.state_dict(keep_vars=True)
    names = {_plain(name): name for name in own}
    if (path := _fsdps_weights(checkpoint)) is None:
        saved = {name: each for file in _whole_weights(checkpoint) for name, each in load_file(file).items()}
    elif path.is_dir():
        found = _read_sharded(path, {plain: own[name] for plain, name in names.items()}, depth=1)
        saved = {_plain(keys[1]): value for keys, value in found.items()}
    else:
        saved = {_plain(name): value for name, value in _load(path).items()}
    # A tied weight may be saved under only one of its names.
    covered = {own[names[name]] for name in saved.keys() & names.keys()}
    if misfits := sorted(saved.keys() - names.keys()) or [name for name in own if own[name] not in covered]:
        raise ValueError(
            f"Only one of {checkpoint} and the model has a tensor named {misfits[0]}. Resume with the model that saved "
            "it, and with `fsdp` set as it was then."
        )
    model.load_state_dict({names[name]: _as(each, own[names[name]]) for name, each in saved.items()}, strict=False)


def load_weights(trainer: Any, checkpoint: str) -> bool:
    """Loads the weights if FSDP wrote them or FSDP2 is to read them. Returns whether it did."""
    is_ours = _fsdps_weights(checkpoint) or (trainer.is_fsdp_enabled and _whole_weights(checkpoint))
    if not is_ours or not _handles(trainer):
        return False
    load_by_name(trainer.model, checkpoint)
    return True


def _nested(flat: dict[tuple, Any]) -> dict[Any, Any]:
    tree: dict[Any, Any] = {}
    for keys, value in flat.items():
        branch = tree
        for key in keys[:-1]:
            branch = branch.setdefault(key, {})
        branch[keys[-1]] = value
    return tree


def load_optimizer(trainer: Any, checkpoint: str | None) -> bool:
    """Like `load_weights`, for the optimizer and its scheduler."""
    if checkpoint is None or not _handles(trainer) or not (trainer.is_fsdp_enabled or _fsdps_weights(checkpoint)):
        return False
    paths = (Path(checkpoint, name) for name in (SHARDED_OPTIMIZER_NAME, _GATHERED_OPTIMIZER_NAME, "optimizer.pt"))
    path, schedule = next(filter(Path.exists, paths), None), Path(checkpoint, "scheduler.pt")
    if path is None or not schedule.is_file():
        return False
    params = {_plain(name): param for name, param in trainer.model.named_parameters()}
    if path.is_dir():
        saved = _nested(_read_sharded(path, params, depth=2))["optimizer"]
        saved["param_groups"] = [group for _, group in sorted(saved["param_groups"].items())]
    else:
        saved = _load(path)

    # FSDP names the parameters, where an optimizer numbers them in the order of its groups.
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    own = [param for group in trainer.optimizer.param_groups for param in group["params"]]
    if any(isinstance(key, str) for key in keys):
        names = {param: name for name, param in params.items()}
        by_name = {_plain(key): key for key in keys}
        keys = [by_name.get(names[param]) for param in own]
    state = {
        index: {name: _detached(_as(value, param)) for name, value in saved["state"][key].items()}
        for index, (key, param) in enumerate(zip(keys, own))
        if key in saved.get("state", ())
    }
    numbers = iter(range(sum(len(group["params"]) for group in saved["param_groups"])))
    groups = [{**group, "params": [next(numbers) for _ in group["params"]]} for group in saved["param_groups"]]
    trainer.optimizer.load_state_dict({"state": state, "param_groups": groups})
    trainer.lr_scheduler.load_state_dict(torch.load(schedule, weights_only=True))
    return True


def _detached(value: Any) -> Any:
    """From the file that it is mapped from, which may be deleted."""
    return value.clone() if type(value) is torch.Tensor else value
