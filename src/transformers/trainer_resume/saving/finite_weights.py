"""Keeps the last checkpoint with finite weights, once a run has diverged, from being deleted in favour of later ones."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from ...utils import logging


if TYPE_CHECKING:
    import torch


logger = logging.get_logger(__name__)

MARK_NAME = "weights-are-not-finite.txt"


def weights_are_finite(model: torch.nn.Module, device: torch.device) -> torch.Tensor:
    """Whether this process's share of the trained weights is finite, without waiting for the device."""
    import torch

    results = [torch.ones((), dtype=torch.bool, device=device)]
    for weight in model.parameters():
        if weight.requires_grad and not weight.is_meta:
            # ZeRO-3 keeps the shard in `ds_tensor`. FSDP2 and tensor parallelism use a `DTensor`.
            shard = getattr(weight, "ds_tensor", weight).detach()
            shard = shard.to_local() if hasattr(shard, "to_local") else shard
            results.append(shard.isfinite().all().to(device))
    return torch.stack(results).all()


def mark_if_not_finite(checkpoint: str, model: torch.nn.Module, device: torch.device, should_save: bool) -> None:
    """Notes in `checkpoint` what the weights in memory show, so that no sound run has to read its files back."""
    try:
        is_finite = bool(weights_are_finite(model, device))
    except RuntimeError:  # Not every kind of tensor has `isfinite`.
        return
    if should_save and is_finite:
        Path(checkpoint, MARK_NAME).unlink(missing_ok=True)
    elif should_save:
        Path(checkpoint, MARK_NAME).write_text("Some of these weights are NaN or infinite.\n", encoding="utf-8")
        logger.warning(f"The weights in {checkpoint} are not finite. Resume from an earlier checkpoint, by its name.")


def _is_sound(checkpoint: Path) -> bool:
    """Earlier releases left no mark, so the files are read. A mask among them may well hold infinities."""
    if (checkpoint / MARK_NAME).exists() or not (checkpoint / "trainer_state.json").exists():
        return False
    try:
        for path in [*checkpoint.glob("*.safetensors"), *checkpoint.glob("*/*.safetensors")]:
            with safe_open(path, "pt") as file:
                if any(file.get_tensor(name).isnan().any() for name in file.keys()):
                    return False
    except (OSError, SafetensorError):
        return False
    return True


def find_last_finite(checkpoints: list[str]) -> str | None:
    """The last of `checkpoints` whose weights are finite, if any of them is marked as having others."""
    if not any(Path(path, MARK_NAME).exists() for path in checkpoints):
        return None
    return next((path for path in reversed(checkpoints) if _is_sound(Path(path))), None)
