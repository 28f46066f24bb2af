"""Finds the sentences in a row of token ids, in any script."""

import re
from collections.abc import Sequence

import numpy as np
import regex

from ...tokenization_utils_base import PreTrainedTokenizerBase


CLOSERS = "\"')]”’»」』“‘«›‹）】》"
SPACED_STOPS = (".", "!", "?", "।", "؟")
UNSPACED_STOPS = ("。", "！", "？", "།")
# How SentencePiece and byte-level vocabularies spell a leading space, and the latter a line break or a tab.
SPACE_MARKS = ("▁", "Ġ", "Ċ", "č", "ĉ")

_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
# Greek asks with a semicolon, and French sets its closing guillemet apart.
_SPACED = rf"(?:[{''.join(SPACED_STOPS)}．]|(?<=\p{{Greek}})[;\u037e])+[{regex.escape(CLOSERS)}]*(?:\s»(?=\s))?"
# Unicode does not count Tibetan's shad among the stops. Without a space, German's closers open a Chinese quotation.
_UNSPACED = rf"(?![.!?．])[\p{{Sentence_Terminal}}{''.join(UNSPACED_STOPS)}]+[{regex.escape(CLOSERS[: CLOSERS.index('“')])}）】》]*"
# NFKC makes ASCII of the wide marks of Chinese and Japanese.
_NARROWED = r"(?<=[\p{Han}\p{Hiragana}\p{Katakana}])[!?]+[”’」』)]*"
# Thai and Lao have no stop. They put a space between sentences, and none between words.
_BARE_SPACE = r"[\p{Thai}\p{Lao}](?= [\p{Thai}\p{Lao}])"


def _spellings(tokenizer: PreTrainedTokenizerBase) -> dict[int, bytes]:
    """The text of each id, as bytes because one character can take several tokens."""
    from ...convert_slow_tokenizer import bytes_to_unicode
    from ...models.byt5.tokenization_byt5 import ByT5Tokenizer

    vocab, added = tokenizer.get_vocab(), tokenizer.added_tokens_decoder
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    if isinstance(tokenizer, ByT5Tokenizer):
        byte_of = {chr(byte): byte for byte in range(256)}
    is_byte_level = all(set(token) <= byte_of.keys() for token, index in vocab.items() if index not in added)
    spellings = {}
    for token, index in vocab.items():
        if is_byte_level and index not in added:
            spellings[index] = bytes(map(byte_of.__getitem__, token))
        elif byte := _BYTE_PIECE.fullmatch(token):
            spellings[index] = bytes.fromhex(byte[1])
        else:
            spellings[index] = token.replace("▁", " ").encode()
    return spellings


class SentenceSplitter:
    """
    Finds sentences in token ids. One ends at EOS, at any script's own stop, or at `.`, `!` or `?` if a space follows
    (where the vocabulary records spaces), so "3.14" stays whole. With `end_ids`, at exactly those ids.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, end_ids: Sequence[int] | None = None) -> None:
        eos = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self._end_ids = np.array(eos if end_ids is None else end_ids, dtype=np.int64)
        self._spellings = _spellings(tokenizer) if end_ids is None else {}
        space = r"(?=\s)" if any(token.startswith((" ", *SPACE_MARKS)) for token in tokenizer.get_vocab()) else ""
        self._stop = regex.compile(f"{_UNSPACED}|{_NARROWED}|{_SPACED}{space}|{_BARE_SPACE}")

    def _stops(self, tokens: np.ndarray) -> np.ndarray:
        """The places of the tokens in which a sentence's text ends."""
        pieces = [self._spellings.get(token, b"") for token in tokens.tolist()]
        # A row may start or end in the middle of a character.
        text = b"".join(pieces).decode(errors="surrogateescape")
        ends = [0, *(match.end() for match in self._stop.finditer(text))]
        sizes = [len(text[start:end].encode(errors="surrogateescape")) for start, end in zip(ends, ends[1:])]
        return np.searchsorted(np.cumsum([len(piece) for piece in pieces]), np.cumsum(sizes))

    def __call__(self, tokens: np.ndarray) -> list[np.ndarray]:
        """The sentences of `tokens`, of which the last may be unfinished."""
        ends = (tokens[:, None] == self._end_ids).any(1)
        is_marker = ends.copy()
        ends[self._stops(tokens)] = True
        if self._spellings:
            # EOS belongs to the sentence before it.
            ends[:-1] &= ~is_marker[1:]
        return np.split(tokens, np.flatnonzero(ends[:-1]) + 1)
