"""
Initial values with which a new model reads its input from the first steps.

To fill a blank, the decoder must find its place among the inputs, and the encoder must have put the neighbouring words
there. From a model's own values, neither is rewarded until the other exists. These values start with both.
"""

from collections.abc import Callable
from typing import Any

import torch

from ..families import plain_outline
from .bart import has_bart_layers, tune_bart
from .bert import has_bert_layers, tune_bert
from .counterparts import Tensors, find_counterparts, tensors_of
from .t5 import has_t5_blocks, tune_t5
from .t5gemma import has_t5gemma_layers, tune_t5gemma


_TUNINGS = {
    has_t5_blocks: tune_t5,
    has_bart_layers: tune_bart,
    has_t5gemma_layers: tune_t5gemma,
    has_bert_layers: tune_bert,
}


def _tuning(model: Any) -> Callable[[Any, torch.Generator], None] | None:
    return next((tune for fits, tune in _TUNINGS.items() if fits(model)), None)


def _lend(plain: Any, tensors: Tensors, device: Any) -> None:
    """Puts `tensors` in place of those of `plain`, which has no memory for its own, and zeros in place of the rest."""
    named = tensors_of(plain)
    lent = {named[name]: each for name, each in tensors.items()}
    lent |= {each: torch.zeros_like(each, device=device) for each in named.values() if each not in lent}
    for name, each in named.items():
        path, _, last = name.rpartition(".")
        module = plain.get_submodule(path)
        (module._parameters if last in module._parameters else module._buffers)[last] = tensors.get(name, lent[each])


def _set_by_tuning(model: Any, seed: int) -> list[str]:
    """Tunes `model`, if its layers allow, and returns the names of the tensors that were written to."""
    versions = {name: each._version for name, each in tensors_of(model).items()}
    if tune := _tuning(model):
        # Another stream than that of the model's own values, if those are of the same seed.
        tune(model, torch.Generator().manual_seed(seed ^ 0x5EED))
    return [name for name, each in tensors_of(model).items() if each._version != versions[name]]


class TunedStart:
    """
    What `model` can get of the tuned values of its baseline, which is the library's class with the same config.

    Attributes:
        is_possible (`bool`): Whether it can get any. That takes the baseline's attention, under whatever names.
        untuned (`list[str]`): The baseline's tuned tensors that it cannot get.
    """

    @torch.no_grad()
    def __init__(self, model: Any) -> None:
        self.model, self.is_possible = model, _tuning(model) is not None
        self._plain = plain = plain_outline(model.config)
        self._pairs = find_counterparts(plain, model) if plain else {}
        lacking = tensors_of(plain).keys() - self._pairs.keys() if plain else set()
        untuned = [name for name in self.all_names() if name in lacking] if lacking else []
        if plain:
            # A tuning may read buffers, such as rotary frequencies.
            has_buffers = lacking.isdisjoint(dict(plain.named_buffers()))
            _lend(plain, self._pairs, model.device)
            self.is_possible = (self.is_possible or not untuned) and has_buffers and _tuning(plain) is not None
        self.untuned = untuned if self.is_possible else self.all_names()

    @torch.no_grad()
    def all_names(self) -> list[str]:
        """Of the tensors that are tuned in the baseline. Without a baseline, of all the model's parameters."""
        if (plain := plain_outline(self.model.config)) is None:
            return list(dict(self.model.named_parameters()))
        _lend(plain, {}, "cpu")
        return _set_by_tuning(plain, 0)

    @torch.no_grad()
    def apply(self, seed: int) -> list[str]:
        """Returns the names of the model's own parameters, beyond the baseline's, that keep their values."""
        paired = set(self._pairs.values())
        own, tuned = [name for name, each in self.model.named_parameters() if each not in paired], []
        if own:
            # Further layers of the baseline's kinds are tuned as those are, without shifting what the others draw.
            before = {each: each.clone() for each in paired}
            tuned = _set_by_tuning(self.model, seed + 1 if paired else seed)
            for each, values in before.items():
                each.copy_(values)
        if paired:
            _set_by_tuning(self._plain, seed)
        return [name for name in own if name not in tuned]


def tune_initial_values(model: Any, seed: int = 0) -> list[str]:
    """
    Replaces some of the initial values of a new T5, mT5, umT5, LongT5, Switch Transformer, BART, mBART, T5Gemma, BERT,
    RoBERTa or BigBird, with those of `seed`. Returns the names of the parameters that only this variant has, and that
    keep their values.

    Only values change, so the model stays one that any release loads.
    """
    if not (start := TunedStart(model)).is_possible:
        raise ValueError(f"There are no tuned initial values for the layers of this {type(model).__name__}.")
    return start.apply(seed)
