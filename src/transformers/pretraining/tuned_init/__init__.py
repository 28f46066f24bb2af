"""
Initial values with which a new model reads its input from the first steps.

To fill a blank, the decoder must find its place among the inputs, and the encoder must have put the neighbouring words
there. From a model's own values, neither is rewarded until the other exists. These values start with both.
"""

from collections.abc import Callable
from typing import Any

import torch

from .bart import has_bart_layers, tune_bart
from .t5 import has_t5_blocks, tune_t5
from .t5gemma import has_t5gemma_layers, tune_t5gemma


_TUNINGS = {has_t5_blocks: tune_t5, has_bart_layers: tune_bart, has_t5gemma_layers: tune_t5gemma}


def _tuning(model: Any) -> Callable[[Any, torch.Generator], None] | None:
    return next((tune for fits, tune in _TUNINGS.items() if fits(model)), None)


def can_be_tuned(model: Any) -> bool:
    return _tuning(model) is not None


@torch.no_grad()
def tune_initial_values(model: Any, seed: int = 0) -> None:
    """
    Replaces some of the initial values of a new T5, mT5, umT5, LongT5, Switch Transformer, BART, mBART or T5Gemma, with
    those of `seed`.

    Only values change, so the model stays one that any release loads.
    """
    if not (tune := _tuning(model)):
        raise ValueError(f"There are no tuned initial values for the layers of this {type(model).__name__}.")
    # Another stream than that of the model's own values, if those are of the same seed.
    tune(model, torch.Generator().manual_seed(seed ^ 0x5EED))
