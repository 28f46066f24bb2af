"""Finds the tensors of a variant that play the parts of a plain model's."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from copy import deepcopy
from functools import cache, partial
from itertools import chain, islice, permutations, product
from typing import Any

import torch
from torch.func import functional_call


Tensors = dict[str, torch.Tensor]
# Enough for an attention's four matrices and a pair of others, in any order.
_MOST_TRIALS = 48


def tensors_of(model: Any) -> Tensors:
    return dict(chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)))


def find_counterparts(plain: Any, model: Any) -> Tensors:
    """
    The tensors of `model`, under their names in `plain`. One counts if it has that name, if it alone in its block has a
    name that ends so, or if the layer around it is seen to compute what the plain one does.
    """
    wanted, spare, found = tensors_of(plain), tensors_of(model), {}
    for parts in (0, 3, 2):
        offered, asked = _by_ending(spare, parts), _by_ending(wanted, parts)
        for name, own in ((name, offered[key]) for key, name in asked.items() if key in offered):
            if wanted[name].ndim == spare[own].ndim and wanted[name].shape[:1] == spare[own].shape[:1]:
                found[name], _ = spare.pop(own), wanted.pop(name)
    calls = _calls(model) if wanted and spare else {}
    # Inner layers come before those that hold them.
    for path in (path for path, _ in reversed(list(plain.eval().named_modules())) if path in calls):
        for pairs in islice(_pairings(_within(wanted, path), _within(spare, path)), _MOST_TRIALS):
            trial = found | {name: spare[own] for name, own in pairs.items()}
            if pairs and _compute_alike(plain, model, path, trial, calls[path]):
                for name, own in pairs.items():
                    found[name], _ = spare.pop(own), wanted.pop(name)
                break
    return found


def _by_ending(tensors: Tensors, parts: int) -> dict[tuple, str]:
    """The names that their stack, their block and their last `parts` tell from all others. 0 is for the whole name."""
    keys = [(*re.findall(r"\b(?:encoder|decoder|\d+)\b", name)[:2], *name.split(".")[-parts:]) for name in tensors]
    return {key: name for key, name in zip(keys, tensors) if not parts or keys.count(key) == 1}


def _within(tensors: Tensors, path: str) -> Tensors:
    return {name: each for name, each in tensors.items() if not path or name.startswith(f"{path}.")}


def _pairings(wanted: Tensors, spare: Tensors) -> Iterator[dict[str, str]]:
    """The ways to give each of `wanted` one of `spare` that has its shape, beginning with their own order."""
    names, orders = [], []
    for shape in dict.fromkeys(each.shape for each in wanted.values()):
        asked, offered = ([name for name in side if side[name].shape == shape] for side in (wanted, spare))
        names += asked
        orders.append(islice(permutations(offered, len(asked)), _MOST_TRIALS))
    return (dict(zip(names, chain(*order))) for order in product(*orders))


def _calls(model: Any) -> dict[str, Any]:
    """The arguments that each module gets for a few tokens."""
    calls, ids = {}, torch.arange(3, 9, device=model.device)[None]

    def note(path: str, _: Any, *arguments: Any) -> None:
        calls[path] = deepcopy(arguments)

    # A class of one's own may raise anything. Its later layers then have no counterparts.
    with ExitStack() as undo, suppress(Exception):
        undo.callback(model.train, model.training)
        for path, module in model.eval().named_modules():
            undo.enter_context(module.register_forward_pre_hook(partial(note, path), prepend=True, with_kwargs=True))
        model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids)
    return calls


def _compute_alike(plain: Any, model: Any, path: str, pairs: Tensors, arguments: Any) -> bool:
    """With random values in the `pairs`, since first values such as zeros and ones would hide a wrong pair."""
    generator, paired, outputs = torch.Generator().manual_seed(0), set(_within(pairs, path).values()), []

    @cache
    def value(like: torch.Tensor) -> torch.Tensor:
        return (torch.randn(like.shape, generator=generator) * like.shape[1:].numel() ** -0.5).to(like)

    with ExitStack() as undo, suppress(Exception):
        undo.callback(model.train, model.training)
        for owner, tensors in ((plain, pairs), (model.eval(), tensors_of(model))):
            inner = _within(tensors, path).items()
            values = {name[len(path) :].lstrip("."): value(each) for name, each in inner if each in paired}
            output = functional_call(owner.get_submodule(path), values, *deepcopy(arguments), tie_weights=False)
            outputs.append(output if torch.is_tensor(output) else getattr(output, "logits", output[0]))
        return bool((outputs[0] - outputs[1]).norm() < 1e-4 * outputs[0].norm())
    return False
