"""The objectives that `--objective` names: their flags, and what they need of a tokenizer."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenizers import AddedToken

from ...data.bart_tokenizer_training import train_bart_tokenizer
from ...data.denoising.collator_t5 import DataCollatorForT5MLM, find_sentinel_ids
from ...data.t5_tokenizer_training import train_t5_tokenizer
from ...tokenization_utils_base import PreTrainedTokenizerBase
from .bart import BartDenoising
from .base import Objective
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
        train_tokenizer (`Callable`): Trains a tokenizer for it, if none is given.
        model_type (`str`): The type of model that it trains, if none is given.
        has_one_shape (`bool`): Whether all its batches have the same lengths.
        marks_language (`bool`): Whether its rows get the tokenizer's language code.
    """

    build: Callable[..., Objective]
    defaults: dict[str, Any] = field(default_factory=dict)
    needs: str = ""
    tag: str = ""
    train_tokenizer: Callable[..., PreTrainedTokenizerBase] = train_t5_tokenizer
    model_type: str = "t5"
    has_one_shape: bool = False
    marks_language: bool = False


def _train_bart_tokenizer(texts: Any, vocab_size: int, lossless: bool, special_tokens: Any) -> PreTrainedTokenizerBase:
    """It is always lossless."""
    return train_bart_tokenizer(texts, vocab_size, special_tokens=special_tokens)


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
        train_tokenizer=_train_bart_tokenizer,
        model_type="bart",
        marks_language=True,
    ),
}
NOISE_FLAGS = tuple(dict.fromkeys(name for kind in OBJECTIVES.values() for name in kind.defaults))


def kind_of(name: str | None) -> ObjectiveKind:
    """An objective of the user's own has no flags, and needs nothing."""
    return OBJECTIVES.get(name or "", ObjectiveKind(Objective))


def noise_defaults(name: str | None) -> dict[str, Any]:
    return copy.deepcopy(kind_of(name).defaults)


def check_objective(flags: Mapping[str, Any]) -> None:
    """Refuses an unknown objective, and a flag that the chosen one would not use."""
    name = flags.get("objective")
    if name is not None and name not in OBJECTIVES and ":" not in name:
        raise ValueError(f"--objective must be {', '.join(OBJECTIVES)}, or your own as module:Class, not {name!r}.")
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
