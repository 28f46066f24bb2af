"""Keeps the weights that a run ended with when its best checkpoint cannot be loaded over them."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..trainer_utils import PREFIX_CHECKPOINT_DIR
from ..utils import logging
from .false_alarms import left_out_on_save
from .saved_weights import holds_whole_weights, named_tensors, place_saved_weights, read_saved_weights


if TYPE_CHECKING:
    from ..trainer import Trainer


logger = logging.get_logger(__name__)

LAST_WEIGHTS_NAME = "last-weights"


def _tensors_at_risk(model: nn.Module, checkpoint: str) -> list[torch.Tensor]:
    """What a load that fails may have overwritten by then. Nothing, if all names and shapes fit."""
    if not os.path.isdir(checkpoint):
        return []
    tensors = named_tensors(model)
    try:
        placement = place_saved_weights(model, read_saved_weights(checkpoint))
    except Exception:  # Loading will meet the same file, and say what is wrong with it.
        return [each for each in model.parameters() if each.requires_grad]
    arrivals = {tensors[name]: value for name, value in placement.arrivals.items() if name in tensors}
    needed = {tensors[name] for name in model.state_dict().keys() - left_out_on_save(model) if name in tensors}
    if not placement.unplaced and all(each in arrivals and arrivals[each].shape == each.shape for each in needed):
        return []
    buffers = needed.intersection(model.buffers())
    return [each for each in set(tensors.values()) if each.requires_grad or each in arrivals or each in buffers]


def _keep_on_disk(trainer: Trainer, trial: Any) -> str:
    run = trainer._get_output_dir(trial)
    folder = os.path.join(run, f"{PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}")
    if not os.path.isdir(folder) or os.path.abspath(folder) == os.path.abspath(
        trainer.state.best_model_checkpoint or ""
    ):
        folder = os.path.join(run, LAST_WEIGHTS_NAME)
        trainer.save_model(folder, _internal_call=True)
    return folder


@contextmanager
def last_weights_kept(trainer: Trainer, trial: Any) -> Iterator[None]:
    """
    If the block fails, the model gets its weights back, and they are saved unless a checkpoint holds them.

    A process that fails waits once for the others, lest its exit end the one that is saving. Those that do not fail
    must wait once too.
    """
    if not holds_whole_weights(trainer):
        yield
        return
    model: Any = trainer.model
    at_risk = _tensors_at_risk(model, str(trainer.state.best_model_checkpoint))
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
