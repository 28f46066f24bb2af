"""The objectives that `--objective` names: their flags, and what they need of a tokenizer."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tokenizers import AddedToken

from ...data.denoising.collator_t5 import DataCollatorForT5MLM, find_sentinel_ids
from ...models.byt5.tokenization_byt5 import ByT5Tokenizer
from ...tokenization_utils_base import PreTrainedTokenizerBase
from .bart import BartDenoising
from .base import Objective
from .prefix_lm import PrefixLM
from .span import SpanCorruption
from .ul2 import DENOISERS, UL2, Denoiser


_SENTINELS = 100
# Those of a ByT5 whose stored run began with them.
_BYTE_SENTINELS = tuple(range(258, 158, -1))


@dataclass(frozen=True)
class Entry:
    """`build` takes a tokenizer and the flags in `defaults`. The tokenizer `needs` `"sentinels"`, a `"mask"` or neither."""

    build: Callable[..., Objective]
    defaults: dict[str, Any] = field(default_factory=dict)
    needs: str = ""


def _span(
    tokenizer: PreTrainedTokenizerBase, mlm_probability: float, mean_noise_span_length: float, **options: Any
) -> Objective:
    return SpanCorruption(DataCollatorForT5MLM(tokenizer, mlm_probability, mean_noise_span_length, **options))


OBJECTIVES = {
    "span": Entry(_span, {"mlm_probability": 0.15, "mean_noise_span_length": 3.0}, "sentinels"),
    "ul2": Entry(UL2, {"denoisers": list(DENOISERS)}, "sentinels"),
    "prefix_lm": Entry(PrefixLM),
    "bart": Entry(
        BartDenoising, {"mlm_probability": 0.3, "poisson_lambda": 3.0, "permute_sentence_ratio": 1.0}, "mask"
    ),
}
NOISE_FLAGS = tuple(dict.fromkeys(name for entry in OBJECTIVES.values() for name in entry.defaults))


def noise_defaults(name: str | None) -> dict[str, Any]:
    """An objective of the user's own has no flags."""
    return copy.deepcopy(OBJECTIVES[name].defaults) if name in OBJECTIVES else {}


def check_objective(flags: Mapping[str, Any]) -> None:
    """Refuses an unknown objective, and a flag that the chosen one would not use."""
    name = flags.get("objective")
    if name is not None and name not in OBJECTIVES and ":" not in name:
        raise ValueError(f"--objective must be {', '.join(OBJECTIVES)}, or your own as module:Class, not {name!r}.")
    for flag in NOISE_FLAGS:
        if flags.get(flag) is not None and flag not in noise_defaults(name):
            users = " or ".join(each for each, entry in OBJECTIVES.items() if flag in entry.defaults)
            raise ValueError(
                f"--{flag} is for --objective {users}, and this run's is {name or 'your own'}. Drop one of them."
            )


def build_objective(flags: Mapping[str, Any], own: Any, tokenizer: PreTrainedTokenizerBase) -> Objective:
    """The objective that `flags` name, or the user's `own`: an instance, or what makes one from a tokenizer."""
    if own is None:
        entry = OBJECTIVES[flags["objective"]]
        options = {name: flags.get(name, value) for name, value in entry.defaults.items()}
        if flags.get("byte_sentinels") and entry.needs == "sentinels" and isinstance(tokenizer, ByT5Tokenizer):
            options["sentinel_ids"] = _BYTE_SENTINELS
        return entry.build(tokenizer, **options)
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
    needs = OBJECTIVES[flags["objective"]].needs if flags["objective"] in OBJECTIVES else ""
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
