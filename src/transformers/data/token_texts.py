"""The text that each of a tokenizer's ids stands for."""

import json
import re
from typing import Any

import numpy as np

from ..convert_slow_tokenizer import bytes_to_unicode
from ..tokenization_utils_base import PreTrainedTokenizerBase
from .corpus.tokenizing import is_byte_tokenizer, special_token_ids


BYTE_PIECE = re.compile(r"<0x[0-9A-F]{2}>")


def is_byte_level(spec: dict[str, Any]) -> bool:
    """Whether the tokenizer with this content of a `tokenizer.json` spells each byte as a character."""
    return '"ByteLevel"' in json.dumps([spec.get("decoder"), spec.get("pre_tokenizer")])


def spec_of(tokenizer: Any) -> dict[str, Any]:
    """The content of its `tokenizer.json`. One that is written in Python has none."""
    if hasattr(tokenizer, "backend_tokenizer"):
        return json.loads(tokenizer.backend_tokenizer.to_str())
    return {"model": {"type": "WordPiece"} if hasattr(tokenizer, "wordpiece_tokenizer") else {}}


def token_texts(tokenizer: PreTrainedTokenizerBase) -> dict[int, bytes]:
    """In UTF-8, with a space before a token that starts a word. Special tokens are left out."""
    spec, added, special = spec_of(tokenizer), tokenizer.added_tokens_decoder, special_token_ids(tokenizer)
    model, prefix = spec["model"], spec["model"].get("continuing_subword_prefix") or "##"
    letters = {byte: chr(byte) for byte in range(256)} if is_byte_tokenizer(tokenizer) else {}
    bytes_of = {letter: byte for byte, letter in (bytes_to_unicode() if is_byte_level(spec) else letters).items()}

    def text(piece: str, index: int) -> bytes:
        if bytes_of and index not in added and bytes_of.keys() >= set(piece):
            return bytes(bytes_of[letter] for letter in piece)
        if model.get("byte_fallback", True) and BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(piece[3:5])
        if model.get("type") == "WordPiece":
            return (piece.removeprefix(prefix) if piece.startswith(prefix) else f" {piece}").encode()
        return piece.replace("▁", " ").encode()

    return {index: text(piece, index) for piece, index in tokenizer.get_vocab().items() if index not in special}


def token_byte_lengths(tokenizer: PreTrainedTokenizerBase) -> np.ndarray:
    """
    The number of UTF-8 bytes of text that each id stands for, to turn a loss per token into bits per byte.

    The marker at the start of a word counts as one space. Special tokens and sentinels count as 0, and so does `<unk>`,
    whose text is lost. A tokenizer with many unknown tokens therefore has an easier task than its bits per byte
    suggest: compare tokenizers only where [`measure_tokenizer_fit`] finds few.

    Args:
        tokenizer ([`PreTrainedTokenizerBase`]):
            A SentencePiece-style, WordPiece or byte-level tokenizer.

    Returns:
        `np.ndarray`: The lengths, indexed by id.
    """
    texts, lengths = token_texts(tokenizer), np.zeros(max(tokenizer.get_vocab().values()) + 1, dtype=np.int64)
    lengths[list(texts)] = [len(text) for text in texts.values()]
    return lengths
