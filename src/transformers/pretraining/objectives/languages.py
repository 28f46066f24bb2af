"""The codes with which a tokenizer such as mBART's marks a text's language."""

import copy
import re
from collections.abc import Sequence
from typing import Any

from ...models.auto.tokenization_auto import AutoTokenizer
from ...models.mbart50.tokenization_mbart50 import FAIRSEQ_LANGUAGE_CODES, MBart50Tokenizer
from ...tokenization_file_model import save_as_plain
from ...tokenization_utils_tokenizers import TokenizersBackend


# As mBART and NLLB spell theirs.
_CODE = re.compile(r"[a-z]{2,3}_[A-Z][A-Za-z]{1,3}")


def has_codes(tokenizer: Any) -> bool:
    return hasattr(type(tokenizer), "src_lang")


def language_codes(tokenizer: Any) -> list[str]:
    return list(filter(_CODE.fullmatch, tokenizer.get_added_vocab())) if has_codes(tokenizer) else []


def with_codes(tokenizer: Any, codes: Sequence[str]) -> Any:
    """`tokenizer` or, if one of `codes` is not a special token of it yet, a copy in which it is."""
    vocab = tokenizer.get_vocab()
    for code in codes:
        if code not in vocab and not (_CODE.fullmatch(code) and isinstance(tokenizer, TokenizersBackend)):
            raise ValueError(
                f"--src_lang {code} is none of the tokenizer's codes. Those look like {tokenizer.src_lang}, and so "
                "must a new one."
            )
    if lacking := [code for code in dict.fromkeys(codes) if code not in tokenizer.all_special_tokens]:
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.add_special_tokens({"extra_special_tokens": lacking}, replace_extra_special_tokens=False)
    return tokenizer


def set_language(tokenizer: Any, name: str, code: str) -> None:
    """Sets its `src_lang` or `tgt_lang`, also for when it is saved."""
    setattr(tokenizer, name, code)
    tokenizer.init_kwargs[name] = code
    if isinstance(tokenizer, MBart50Tokenizer) and tokenizer.src_lang not in FAIRSEQ_LANGUAGE_CODES:
        # In other releases, the class cannot be loaded with a code of one's own.
        save_as_plain(tokenizer)


def load_with_codes(source: str, **options: Any) -> Any:
    """As `AutoTokenizer` does, but one that `set_language` had saved without its class gets that back."""
    tokenizer = AutoTokenizer.from_pretrained(source, **options)
    code = tokenizer.init_kwargs.get("src_lang")
    if type(tokenizer) is TokenizersBackend and code and tokenizer.get_vocab().keys() >= set(FAIRSEQ_LANGUAGE_CODES):
        tokenizer = MBart50Tokenizer.from_pretrained(source, **options)
        set_language(tokenizer, "src_lang", code)
    return tokenizer
