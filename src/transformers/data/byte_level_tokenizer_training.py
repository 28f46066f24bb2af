"""Trains a byte-level BPE tokenizer with the special tokens that a family of models expects."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tokenizers import AddedToken, Regex, decoders, normalizers, processors

from ..tokenization_utils_tokenizers import TokenizersBackend
from .t5_tokenizer_training import (
    MAX_CHARACTERS,
    check_vocabulary,
    train_byte_level,
    training_documents,
    warn_if_short,
)


@dataclass(frozen=True)
class TokenLayout:
    """
    Attributes:
        roles (`dict`): Each special token by its role, such as `"pad"`. They get the first ids, but the mask the last.
        single, pair (`str`): What stands around one text and around two, with the roles in braces.
        spaces_first_word (`bool`): Whether a text's first word gets the tokens that it has after a space. Text that is
            split into words beforehand, as for tagging, then looks as it did in pretraining.
    """

    roles: dict[str, str]
    single: str = "$A"
    pair: str = "$A $B"
    spaces_first_word: bool = False

    @property
    def input_names(self) -> list[str]:
        return ["input_ids", *(["token_type_ids"] if ":1" in self.pair else []), "attention_mask"]

    def apply(self, tokenizer: TokenizersBackend) -> None:
        """Makes `tokenizer`, which has a token for each role, put them around a text."""
        tokens = {role: getattr(tokenizer, f"{role}_token") for role in self.roles}
        ids = [(each, tokenizer.convert_tokens_to_ids(each)) for each in dict.fromkeys(tokens.values())]
        single, pair = (each.format(**tokens) for each in (self.single, self.pair))
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(single, pair, ids)
        tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = self.input_names


BART_TOKENS = TokenLayout(
    {"bos": "<s>", "pad": "<pad>", "eos": "</s>", "unk": "<unk>", "mask": "<mask>"},
    "{bos} $A {eos}",
    "{bos} $A {eos} {eos} $B {eos}",
)


def train_byte_level_tokenizer(
    texts: Iterable[Any],
    vocab_size: int,
    layout: TokenLayout = BART_TOKENS,
    lossless: bool = False,
    special_tokens: Sequence[str] = (),
) -> TokenizersBackend:
    """
    It has a token for every byte, so it keeps case, accents, layout and characters that it has never seen.

    Args:
        texts (`Dataset`, `IterableDataset` or `Iterable[str]`):
            The documents, of which a large corpus is sampled. Datasets need a `text` column.
        vocab_size (`int`):
            The number of ids, including special tokens. A small corpus may yield fewer.
        layout (`TokenLayout`, *optional*):
            The model's special tokens. By default BART's.
        lossless (`bool`, *optional*, defaults to `False`):
            Whether to keep a space at the start of a text, even under a layout that `spaces_first_word`.
        special_tokens (`Sequence[str]`, *optional*, defaults to `()`):
            Tokens of your own, such as language tags, that are never split.
    """
    tokens: dict[str, Any] = dict(layout.roles)
    own = list(dict.fromkeys(tokens.values()))
    spelled_out = "|".join(map(re.escape, own))
    check_vocabulary(vocab_size, len(own), special_tokens, spelled_out, lossless=True)
    documents = training_documents(texts, MAX_CHARACTERS, spelled_out, special_tokens)
    last: list[Any] = list(special_tokens)
    if mask := tokens.get("mask"):
        own.remove(mask)
        # A mask hides the space before a word along with the word.
        tokens["mask"] = AddedToken(mask, lstrip=True, special=True)
        last.append(tokens["mask"])
    backend = train_byte_level(documents, vocab_size - len(last), own)
    backend.add_special_tokens(last)
    if layout.spaces_first_word and not lossless:
        not_before_a_word = normalizers.Replace(Regex(r"\A (?![\p{L}\p{N}])"), "")
        backend.normalizer = normalizers.Sequence([normalizers.Prepend(" "), not_before_a_word])
        backend.decoder = decoders.Sequence([backend.decoder, decoders.Strip(" ", 1, 0)])
    tokenizer = TokenizersBackend(
        tokenizer_object=backend,
        extra_special_tokens=list(special_tokens),
        clean_up_tokenization_spaces=False,
        lossless=lossless,
        **{f"{role}_token": each for role, each in tokens.items()},
    )
    layout.apply(tokenizer)
    warn_if_short(tokenizer, vocab_size)
    return tokenizer
