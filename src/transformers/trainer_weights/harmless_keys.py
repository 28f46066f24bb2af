"""Tells the keys that a sound checkpoint lacks, or has to spare, from those that matter."""

import re
from typing import Any

from torch import nn
from torch.nn.modules.module import _IncompatibleKeys


def left_out_on_save(model: nn.Module) -> set[str]:
    return {
        f"{path}.{name}" if path else name
        for path, module in model.named_modules()
        for name in getattr(module, "_keys_to_ignore_on_save", None) or ()
    }


def matching(model: nn.Module, attribute: str, names: list[str]) -> set[str]:
    """The `names` that match a pattern which `model`, or the part of it that they lie in, lists in `attribute`."""
    return {
        name
        for path, module in model.named_modules()
        for pattern in getattr(module, attribute, None) or ()
        for name in names
        if name.startswith(prefix := f"{path}." if path else "") and re.search(pattern, name.removeprefix(prefix))
    }


def drop_false_alarms(model: Any, load_result: Any) -> _IncompatibleKeys:
    """`load_result` without the keys that are as they should be."""
    missing, unexpected = load_result.missing_keys, load_result.unexpected_keys
    if not missing and not unexpected:
        return load_result
    absent, left_out = set(missing), left_out_on_save(model)
    if absent and absent == set(getattr(model, "_keys_to_ignore_on_save", None) or ()):
        model.tie_weights()  # A model may rebuild there what it leaves out.

    buffers = dict(model.named_buffers(remove_duplicate=False))
    tensors = dict(model.named_parameters(remove_duplicate=False)) | buffers
    # A tied tensor is saved under one of its names.
    restored = {id(tensor) for name, tensor in tensors.items() if name not in absent}
    missing = [name for name in missing if name not in left_out and id(tensors.get(name)) not in restored]

    # Earlier releases saved buffers that are computed today, such as `embeddings.position_ids`.
    computed = {tuple(name.split(".")[-2:]) for name in buffers.keys() - model.state_dict().keys()}
    spare = matching(model, "_keys_to_ignore_on_load_unexpected", unexpected) - tensors.keys()
    unexpected = [name for name in unexpected if name not in spare and tuple(name.split(".")[-2:]) not in computed]
    return _IncompatibleKeys(missing, unexpected)
