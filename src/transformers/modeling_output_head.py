"""
The output head of the T5 family.

These models always share one input embedding between encoder and decoder, so for them `tie_word_embeddings` speaks of
the head alone. They say so with `_always_ties_input_embeddings`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from torch import nn

from . import initialization as init


_HEAD = "lm_head.weight"
_EMBEDDING = "shared.weight"


def input_embedding_ties(tied_weights_keys: dict[str, str] | None) -> dict[str, str]:
    """Return the ties that hold even when the head is separate."""
    return {target: source for target, source in (tied_weights_keys or {}).items() if target != _HEAD}


def _has_optional_tie(model: Any) -> bool:
    return getattr(model, "_always_ties_input_embeddings", False) and (
        (model._tied_weights_keys or {}).get(_HEAD) == _EMBEDDING
    )


def _scales_outputs(config: Any) -> bool:
    # mT5 never scales, and has no such setting.
    return config.model_type != "mt5" and config.scale_decoder_outputs


def _unit_logit_scale(config: Any) -> float:
    """The factor that gives logits a variance of 1, from hidden states and head weights that each have that variance."""
    return config.initializer_factor * (1.0 if _scales_outputs(config) else config.d_model**-0.5)


def init_output_head(model: Any) -> None:
    """Initialize `model` so that its first loss is close to ln(vocabulary)."""
    if not hasattr(model, "lm_head"):
        return
    if not model.config.tie_word_embeddings:
        init.normal_(model.lm_head.weight, std=_unit_logit_scale(model.config))
    elif not _scales_outputs(model.config):
        # A tied head has the embedding's variance, so the last norm has to carry the factor.
        init.constant_(model.decoder.final_layer_norm.weight, _unit_logit_scale(model.config))


def init_head_of_subclass(module: Any) -> None:
    """In a class from outside the library, `_init_weights` is not called on a module that holds no weight itself."""
    if _has_optional_tie(module) and not getattr(module, "_is_hf_initialized", False):
        init_output_head(module)


def init_resized_head(model: Any, head: nn.Linear) -> None:
    """Give the rows that a resize adds to a separate head the scale of a new head."""
    if _has_optional_tie(model) and not model.config.tie_word_embeddings:
        init.normal_(head.weight, std=_unit_logit_scale(model.config))


def _models_with_optional_tie(root: nn.Module) -> Iterator[tuple[str, Any]]:
    for name, module in root.named_modules():
        if _has_optional_tie(module):
            yield f"{name}." if name else "", module


def fill_absent_heads(root: Any, missing_keys: Collection[str]) -> None:
    """
    Tie each separate head for which the checkpoint just loaded holds one matrix instead of two.

    Earlier releases tied a new model's head whatever its config said, and saved it so.

    Args:
        root (`nn.Module`):
            The model that was loaded, which may hold T5 models at any depth.
        missing_keys (`Collection[str]`):
            The names that the checkpoint lacked.
    """
    for prefix, model in _models_with_optional_tie(root):
        embeddings = [_EMBEDDING, *input_embedding_ties(model._tied_weights_keys)]
        has_head = prefix + _HEAD not in missing_keys
        has_embedding = any(prefix + key not in missing_keys for key in embeddings)
        if model.config.tie_word_embeddings or has_head == has_embedding:
            continue
        held, absent = (model.lm_head, model.shared) if has_head else (model.shared, model.lm_head)
        if held.weight.requires_grad and not absent.weight.requires_grad:
            continue  # The script saved only what it trains.
        if _scales_outputs(model.config) and prefix + _EMBEDDING not in missing_keys:
            # No saved model reads as separate and scaled without holding a head, so the caller has asked to untie.
            model.lm_head.weight = nn.Parameter(model.shared.weight.detach().clone())
            if isinstance(missing_keys, (set, list)):
                missing_keys.remove(prefix + _HEAD)
            continue
        if not has_head:
            model.lm_head.weight = model.shared.weight
        model.config.tie_word_embeddings = True
        model.all_tied_weights_keys[_HEAD] = _EMBEDDING
        getattr(root, "all_tied_weights_keys", {})[prefix + _HEAD] = prefix + _EMBEDDING


def record_separate_heads(root: Any) -> None:
    """Correct each config that says tied although its checkpoint held a head, lest a resize overwrite that head."""
    for prefix, model in _models_with_optional_tie(root):
        if prefix + _HEAD not in root.all_tied_weights_keys:
            model.config.tie_word_embeddings = False
            model.all_tied_weights_keys.pop(_HEAD, None)
