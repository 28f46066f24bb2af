"""Stops a run whose checkpoint did not restore its model, unless the script leaves those tensors out on purpose."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import nn
from torch.nn.modules.module import _IncompatibleKeys

from ..utils import logging
from .conversions import named_tensors, place_saved_weights, unwrapped
from .harmless_keys import left_out_on_save, matching
from .shards import holds_whole_weights, read_saved_weights


if TYPE_CHECKING:
    from ..trainer import Trainer


logger = logging.get_logger(__name__)

_NAMES_SHOWN = 20


def _listed(names: list[str]) -> str:
    rest = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + rest


def _describe(model: nn.Module, missing: list[str], unexpected: list[str]) -> str:
    faults = [f"it has no value for {_listed(missing)}"] if missing else []
    if unexpected:
        faults.append(f"the model has no separate place for its {_listed(unexpected)}")
    return f"The checkpoint does not fit {type(unwrapped(model)).__name__}: {'; and '.join(faults)}."


def _saves_in_its_own_way(trainer: Trainer, model: nn.Module) -> bool:
    methods = [trainer._save, trainer.save_model, getattr(unwrapped(model), "save_pretrained", None)]
    packages = {str(getattr(method, "__module__", "")).partition(".")[0] for method in methods if method}
    return not packages <= {"transformers", "peft"}


def preview_restored(model: nn.Module, checkpoint: str) -> tuple[dict[str, Any], bool]:
    """The tensors that loading would copy, under the model's names, and whether none would be missing or left over."""
    placement, tensors = place_saved_weights(model, read_saved_weights(checkpoint)), named_tensors(model)
    needed = {tensors[name] for name in model.state_dict().keys() - left_out_on_save(model) if name in tensors}
    return placement.arrivals, not placement.unplaced and needed <= {tensors.get(name) for name in placement.arrivals}


def check_restored(trainer: Trainer, load_result: Any) -> _IncompatibleKeys:
    """
    Raises a `ValueError` for the tensors that were not restored, and warns of those that may be meant so.

    Returns:
        `NamedTuple`: The keys that are left to report.
    """
    missing, unexpected = load_result.missing_keys, load_result.unexpected_keys
    if not (missing or unexpected) or not holds_whole_weights(trainer):
        return load_result
    model: Any = trainer.model
    tensors, written, absent = named_tensors(model), model.state_dict().keys(), set(missing)
    untrained = {name for name, tensor in tensors.items() if not tensor.requires_grad}
    frozen = {name for name in untrained if isinstance(tensors[name], nn.Parameter)}
    is_own_way = _saves_in_its_own_way(trainer, model)

    # The script that leaves out a frozen parameter builds it again.
    missing = [name for name in missing if name not in frozen or (name in written and not is_own_way)]
    lost = absent.intersection(missing, written) - matching(model, "_keys_to_ignore_on_load_missing", missing)
    if is_own_way or untrained & written <= absent:
        lost -= untrained
    # Quantized layers write entries that they do not read back.
    stray = [name for name in unexpected if name in tensors or name not in written]
    if any(getattr(module, "is_quantized", False) for module in model.modules()):
        lost, stray = lost - untrained, []

    # A script's own saving may drop a teacher, or add an average. Both at once means that the names are wrong.
    if (lost and stray) if is_own_way else (lost or stray):
        raise ValueError(
            f"{_describe(model, [name for name in missing if name in lost], stray)} Build the model as the saved run "
            "did, or name another checkpoint. If the difference is meant, list these names in "
            "`model._keys_to_ignore_on_load_missing` or `model._keys_to_ignore_on_load_unexpected`."
        )
    if missing or unexpected:
        logger.warning(f"{_describe(model, missing, unexpected)} This may be meant, so they stay as they are.")
    return _IncompatibleKeys([], [])
