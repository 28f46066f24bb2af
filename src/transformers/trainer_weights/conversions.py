"""
Loads a checkpoint's tensors into a model that exists, as the inverse of saving them.

`save_pretrained` renames, splits and transposes tensors into the format that the family was published in. Which format
a checkpoint has depends on how the saved model was built, so it is read off the names.
"""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import _IncompatibleKeys

from ..conversion_mapping import get_model_conversion_mapping
from ..core_model_loading import (
    WeightConverter,
    WeightRenaming,
    WeightTransform,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
from ..modeling_utils import PreTrainedModel
from ..utils import logging


logger = logging.get_logger(__name__)

_COMPILED = "_orig_mod."


def wrapper_prefix(model: nn.Module) -> str:
    """What `torch.compile` and data parallelism have put before each of the model's names. Trainer saves it too."""
    if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return "module." + wrapper_prefix(model.module)
    return _COMPILED + wrapper_prefix(model.get_submodule("_orig_mod")) if "_orig_mod" in model._modules else ""


def unwrapped(model: nn.Module) -> Any:
    return model.get_submodule(wrapper_prefix(model).removesuffix("."))


def named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and buffers themselves, under each of their names."""
    return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))


def _on_meta(value: Any) -> Any:
    return torch.empty(value.shape, dtype=value.dtype, device="meta") if isinstance(value, torch.Tensor) else value


@dataclass
class _Conversion:
    """Saved tensors that together make one or more of the model's."""

    converter: WeightConverter
    patterns: dict[str, str] = field(default_factory=dict)

    def run(self, model: nn.Module, target: str, saved: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        inner, prefix, converter = unwrapped(model), wrapper_prefix(model), deepcopy(self.converter)
        for name, pattern in self.patterns.items():
            converter.add_tensor(target, name, pattern, saved[name])
        made = converter.convert(target.removeprefix(prefix), model=inner, config=inner.config)
        return {prefix + name: each[0] if isinstance(each, list) else each for name, each in made.items()}


@dataclass
class Placement:
    """Where saved tensors go. The keys are names in the model."""

    copied: dict[str, str] = field(default_factory=dict)
    converted: dict[str, _Conversion] = field(default_factory=dict)
    # What `copied` and `converted` yield, without the values in the case of the latter.
    arrivals: dict[str, Any] = field(default_factory=dict)
    unplaced: list[str] = field(default_factory=list)


def _place(
    model: nn.Module,
    saved: Mapping[str, Any],
    transforms: list[WeightTransform],
    written_as: Mapping[str, str | None] | None = None,
) -> Placement:
    """Places by `written_as` if it is given, and else as `from_pretrained` would under `transforms`."""
    inner, transforms = unwrapped(model), deepcopy(transforms)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    names, prefix = [*named_tensors(model), *model.state_dict()], wrapper_prefix(model)
    own = {form.replace(_COMPILED, ""): name for name in names for form in (name, name.removeprefix(prefix))}

    def readings(name: str) -> Iterator[tuple[str, str | None]]:
        if written_as is not None and name not in written_as:
            return
        if written_as is not None and (known := written_as[name]):
            yield known, None
        if transforms:
            yield rename_source_key(name, renamings, converters)
            yield rename_source_key(name, renamings, converters, inner.base_model_prefix, own)
        yield name, None

    placement = Placement()
    for name in sorted(saved, key=dot_natural_key):
        found = ((own.get(new.replace(_COMPILED, "")), pattern) for new, pattern in readings(name))
        target, pattern = next((each for each in found if each[0]), (None, None))
        if target is None or target in placement.copied:
            placement.unplaced.append(name)
        elif pattern is None:
            placement.copied[target], placement.arrivals[target] = name, saved[name]
        else:
            placement.converted.setdefault(target, _Conversion(by_pattern[pattern])).patterns[name] = pattern
    for target, conversion in list(placement.converted.items()):
        try:
            shapes = {name: _on_meta(saved[name]) for name in conversion.patterns}
            placement.arrivals |= conversion.run(model, target, shapes)
        except Exception as error:  # A part is absent, or has another shape. The operations may be anyone's.
            logger.debug(f"{target} cannot be put together: {error}")
            placement.unplaced += placement.converted.pop(target).patterns
    return placement


def _names_when_saved(model: nn.Module, prefix: str) -> dict[str, str | None]:
    """Each name that saving `model` would write, with its name in the model unless the tensor is converted."""
    inner = unwrapped(model)
    try:
        shapes = {prefix + name: _on_meta(value) for name, value in inner.state_dict().items()}
        written = revert_weight_conversion(inner, shapes)
    except Exception as error:
        logger.debug(f"The names that {type(inner).__name__} is saved under are not known: {error}")
        return {}
    names = {id(value): name for name, value in shapes.items()}
    # A converter may hand a tensor on as it is, and renaming always does.
    return {name: names.get(id(value)) for name, value in written.items()}


def _placements(model: nn.Module, saved: Mapping[str, Any]) -> Iterator[Placement]:
    """The formats that the checkpoint may have, the likeliest first."""
    inner = unwrapped(model)
    if not isinstance(inner, PreTrainedModel) or getattr(inner, "is_quantized", False):
        yield _place(model, saved, [])
        return
    published = get_model_conversion_mapping(inner)
    prefix = next(each for each in (wrapper_prefix(model) or _COMPILED, "") if all(n.startswith(each) for n in saved))
    loaded_with = getattr(inner, "_weight_conversions", None)
    yield _place(model, saved, loaded_with or published, _names_when_saved(model, prefix))
    yield _place(model, saved, [])
    yield _place(model, saved, published)


def place_saved_weights(model: nn.Module, saved: Mapping[str, Any]) -> Placement:
    """Finds where each of the `saved` tensors belongs in `model`, and changes neither."""
    tried = []
    for placement in _placements(model, saved):
        tried.append(placement)
        if not placement.unplaced:
            break
    placement = min(tried, key=lambda each: len(each.unplaced))
    # A tensor with two names can take only one value.
    tensors, first_names = named_tensors(model), dict[int, str]()
    for target in [target for target in tensors if target in placement.copied]:
        first = placement.arrivals[first_names.setdefault(id(tensors[target]), target)]
        value = placement.arrivals[target]
        if value is not first and value.data_ptr() != first.data_ptr() and not torch.equal(value, first):
            del placement.arrivals[target]
            placement.unplaced.append(placement.copied.pop(target))
    return placement


def load_saved_weights(model: nn.Module, saved: Mapping[str, Any]) -> _IncompatibleKeys:
    """
    Copies the `saved` tensors into those of `model`, and converts one group of them at a time.

    Everything goes through the model's `load_state_dict`. Returns the `missing_keys` under the model's names, and the
    `unexpected_keys` under the checkpoint's.
    """
    placement = place_saved_weights(model, saved)
    taken = named_tensors(model).keys() | placement.arrivals.keys()
    refused = [name for name in placement.unplaced if name in taken]
    # The model's own hooks may know what to do with the rest.
    sources = {name: name for name in placement.unplaced if name not in taken} | placement.copied
    is_unchanged = sources == {name: name for name in saved}
    results = [model.load_state_dict(saved if is_unchanged else {n: saved[s] for n, s in sources.items()}, False)]
    for target, conversion in placement.converted.items():
        results.append(model.load_state_dict(conversion.run(model, target, saved), False))
    missing = set.intersection(*(set(result.missing_keys) for result in results))
    unexpected = [name for result in results for name in result.unexpected_keys]
    return _IncompatibleKeys([name for name in results[0].missing_keys if name in missing], unexpected + refused)
