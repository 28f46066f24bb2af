"""Trains a tokenizer for BART's denoising."""

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from ..utils import requires_backends
from .t5_tokenizer_training import (
    MAX_CHARACTERS,
    check_vocabulary,
    train_byte_level,
    training_documents,
    warn_if_short,
)


if TYPE_CHECKING:
    from ..tokenization_utils_tokenizers import TokenizersBackend

_CONTROL_TOKENS = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
_MASK = "<mask>"


def train_bart_tokenizer(
    texts: Iterable[Any], vocab_size: int, max_characters: int = MAX_CHARACTERS, special_tokens: Sequence[str] = ()
) -> "TokenizersBackend":
    """
    Train a byte-level BPE tokenizer that is laid out like BART's own: `<s>`, `<pad>`, `</s>` and `<unk>` first, and
    `<mask>` last. It puts BOS and EOS around a text, and decoding gives back any text exactly.

    Args:
        texts (`Dataset`, `IterableDataset` or `Iterable[str]`):
            The documents. Datasets need a `text` column.
        vocab_size (`int`):
            The number of ids, including special tokens. A small corpus may yield fewer.
        max_characters (`int`, *optional*, defaults to 30000000):
            A larger corpus is sampled down to this size, which bounds time and memory.
        special_tokens (`Sequence[str]`, *optional*, defaults to `()`):
            Tokens of your own, such as language tags, that are never split.

    Returns:
        [`TokenizersBackend`]: Once it is saved, load it with [`AutoTokenizer`].
    """
    requires_backends(train_bart_tokenizer, ["tokenizers"])
    from tokenizers import AddedToken, processors

    from ..tokenization_utils_tokenizers import TokenizersBackend

    own = [*_CONTROL_TOKENS.values(), _MASK]
    spelled_out = "|".join(map(re.escape, own))
    check_vocabulary(vocab_size, len(own), special_tokens, spelled_out, lossless=True)
    documents = training_documents(texts, max_characters, spelled_out, special_tokens)
    backend = train_byte_level(documents, vocab_size - len(special_tokens) - 1, list(_CONTROL_TOKENS.values()))
    # A mask hides the space before a word along with the word.
    mask = AddedToken(_MASK, lstrip=True, special=True)
    backend.add_special_tokens([*special_tokens, mask])
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> </s> $B </s>", [("<s>", 0), ("</s>", 2)]
    )
    tokenizer = TokenizersBackend(
        tokenizer_object=backend,
        mask_token=mask,
        extra_special_tokens=list(special_tokens),
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
        **_CONTROL_TOKENS,
    )
    warn_if_short(tokenizer, vocab_size)
    return tokenizer
