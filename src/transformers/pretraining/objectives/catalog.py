"""The objectives that `--objective` names: their flags, and what they need of a tokenizer."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenizers import AddedToken

from ...data.byte_level_tokenizer_training import BART_TOKENS, TokenLayout
from ...data.denoising.collator_t5 import DataCollatorForT5MLM, find_sentinel_ids
from ...tokenization_utils_base import PreTrainedTokenizerBase
from ..families import DECODER, ENCODER, ENCODER_DECODER, Architecture, family_of
from .bart import BartDenoising
from .base import Objective
from .causal_lm import CausalLM
from .mlm import MaskedLM
from .prefix_lm import PrefixLM
from .span import SpanCorruption
from .ul2 import DENOISERS, UL2, Denoiser


_SENTINELS = 100


@dataclass(frozen=True)
class ObjectiveKind:
    """
    Attributes:
        build (`Callable`): Makes the objective from a tokenizer and the flags in `defaults`.
        defaults (`dict`): Its flags.
        needs (`str`): What the tokenizer must have: `"sentinels"`, a `"mask"` or neither.
        tag (`str`): What the model card's tags call it.
        tokens (`TokenLayout`, *optional*): Those of a tokenizer that is trained for it, unless that is to be T5's.
        architecture (`Architecture`): The kind of model that it can train.
        model_type (`str`): The type of model that it trains, if none is given.
        has_one_shape (`bool`): Whether all its batches have the same lengths.
        marks_language (`bool`): Whether its rows get the tokenizer's language code.
    """

    build: Callable[..., Objective]
    defaults: dict[str, Any] = field(default_factory=dict)
    needs: str = ""
    tag: str = ""
    tokens: TokenLayout | None = None
    architecture: Architecture = ENCODER_DECODER
    model_type: str = "t5"
    has_one_shape: bool = False
    marks_language: bool = False


def _span(
    tokenizer: PreTrainedTokenizerBase, mlm_probability: float, mean_noise_span_length: float, **options: Any
) -> Objective:
    return SpanCorruption(DataCollatorForT5MLM(tokenizer, mlm_probability, mean_noise_span_length, **options))


OBJECTIVES = {
    "span": ObjectiveKind(
        _span,
        {"mlm_probability": 0.15, "mean_noise_span_length": 3.0},
        "sentinels",
        "span-corruption",
        has_one_shape=True,
    ),
    "ul2": ObjectiveKind(UL2, {"denoisers": list(DENOISERS)}, "sentinels", "ul2"),
    "prefix_lm": ObjectiveKind(PrefixLM, tag="prefix-lm"),
    "bart": ObjectiveKind(
        BartDenoising,
        {"mlm_probability": 0.3, "poisson_lambda": 3.0, "permute_sentence_ratio": 1.0},
        needs="mask",
        tag="denoising",
        tokens=BART_TOKENS,
        model_type="bart",
        marks_language=True,
    ),
    "mlm": ObjectiveKind(
        MaskedLM,
        {"mlm_probability": 0.15, "whole_word_mask": False},
        needs="mask",
        tag="fill-mask",
        architecture=ENCODER,
        model_type="bert",
        has_one_shape=True,
    ),
    "causal_lm": ObjectiveKind(
        CausalLM, tag="text-generation", architecture=DECODER, model_type="gpt2", has_one_shape=True
    ),
}
NOISE_FLAGS = tuple(dict.fromkeys(name for kind in OBJECTIVES.values() for name in kind.defaults))


def kind_of(name: str | None) -> ObjectiveKind:
    """An objective of the user's own has no flags, and needs nothing."""
    return OBJECTIVES.get(name or "", ObjectiveKind(Objective))


def noise_defaults(name: str | None) -> dict[str, Any]:
    return copy.deepcopy(kind_of(name).defaults)


def check_objective(flags: Mapping[str, Any], model_type: str) -> None:
    """Refuses an objective that is unknown or for another kind of model, and a flag that it would not use."""
    name = flags.get("objective")
    if name is not None and name not in OBJECTIVES and ":" not in name:
        raise ValueError(f"--objective must be {', '.join(OBJECTIVES)}, or your own as module:Class, not {name!r}.")
    if name in OBJECTIVES and OBJECTIVES[name].architecture is not (kind := family_of(model_type).architecture):
        fitting = " or ".join(each for each in OBJECTIVES if OBJECTIVES[each].architecture is kind)
        raise ValueError(
            f"--objective {name} is for {OBJECTIVES[name].architecture.name}, such as {OBJECTIVES[name].model_type}, "
            f"and {model_type} is {kind.name}. Choose another model, or --objective {fitting}."
        )
    for flag in NOISE_FLAGS:
        if flags.get(flag) is not None and flag not in noise_defaults(name):
            users = " or ".join(each for each, kind in OBJECTIVES.items() if flag in kind.defaults)
            raise ValueError(
                f"--{flag} is for --objective {users}, and this run's is {name or 'your own'}. Drop one of them."
            )


def build_objective(
    flags: Mapping[str, Any], own: Any, tokenizer: PreTrainedTokenizerBase, sentinel_ids: Sequence[int] = ()
) -> Objective:
    """The objective that `flags` name, or the user's `own`: an instance, or what makes one from a tokenizer."""
    if own is None:
        kind = OBJECTIVES[flags["objective"]]
        options = {name: flags.get(name, value) for name, value in kind.defaults.items()}
        options |= {"sentinel_ids": sentinel_ids} if sentinel_ids and kind.needs == "sentinels" else {}
        return kind.build(tokenizer, **options)
    objective = own(tokenizer) if callable(own) and not isinstance(own, Objective) else own
    if not isinstance(objective, Objective):
        raise ValueError(f"An objective of your own must be a subclass of `transformers.Objective`, not {own!r}.")
    return objective


def prefix_tokens(flags: Mapping[str, Any]) -> list[str]:
    """The prefixes that a new tokenizer gets as tokens of their own, since its corpus may lack their characters."""
    prefixes = (Denoiser.parse(text).prefix for text in flags.get("denoisers") or ())
    return list(
        dict.fromkeys(each for each in prefixes if each[:1] in "[<" and len(each) > 1 and each.split() == [each])
    )


def with_needed_tokens(flags: Mapping[str, Any], tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """`tokenizer` or, if it was made for another objective, a copy with the tokens that this one needs."""
    needs = kind_of(flags["objective"]).needs
    unknown = tokenizer.unk_token_id
    lacking = [each for each in prefix_tokens(flags) if unknown in tokenizer.encode(each, add_special_tokens=False)]
    if needs == "sentinels" and not find_sentinel_ids(tokenizer):
        lacking += [f"<extra_id_{index}>" for index in reversed(range(_SENTINELS))]
    if lacking:
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.add_tokens([AddedToken(each, lstrip=True, special=True) for each in lacking], special_tokens=True)
    if needs == "mask" and tokenizer.mask_token_id is None:
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.add_special_tokens({"mask_token": AddedToken("<mask>", lstrip=True, special=True)})
    return tokenizer
