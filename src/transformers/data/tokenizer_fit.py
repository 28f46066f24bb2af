"""Measure how well a tokenizer suits a corpus and a model, and how much text its tokens stand for."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..tokenization_utils_base import PreTrainedTokenizerBase
from ..utils import logging
from .corpus.documents import looks_like_code
from .corpus.sampling import sample_documents
from .corpus.tokenizing import DocumentEncoder, is_byte_tokenizer, special_token_ids


logger = logging.get_logger(__name__)

_MAX_UNKNOWN_SHARE = 0.01
# Bytes rather than words, which some languages do not set apart.
_MIN_BYTES_PER_TOKEN = 2.0
# Embeddings are often padded to a round size: t5-small has 28 rows to spare, and ByT5 has up to 125.
_MAX_SPARE_ROWS = 128
# Runs between spaces that are longer than this on average are not words.
_MAX_WORD_CHARACTERS = 16
_MAX_LOST_SHARE = 0.01
_LAYOUT = re.compile(r"[\n\t]|(?<=[\n ]) ")
_BYTE_PIECE = re.compile(r"<0x[0-9A-F]{2}>")


@dataclass
class TokenizerFit:
    """
    How a tokenizer fares on a sample of a corpus.

    Args:
        words (`int`):
            Words in the sample, as whitespace separates them.
        tokens_per_word (`float`):
            Tokens for each word, without EOS.
        bytes_per_token (`float`):
            UTF-8 bytes for each token.
        unknown_share (`float`):
            The share of tokens that are unknown because the tokenizer lacks their characters.
        literal_unknown_share (`float`):
            The share of tokens that are unknown because the text itself says `<unk>`.
        characters (`int`):
            Characters in the sample.
        lost_share (`float`):
            The share of characters, other than whitespace, that decoding does not give back.
        lost_layout_share (`float`):
            The same for line breaks, tabs, indentation and runs of spaces.
        warnings (`list[str]`, *optional*, defaults to `<factory>`):
            What does not fit, and what to do about it.
    """

    words: int
    tokens_per_word: float
    bytes_per_token: float
    unknown_share: float
    literal_unknown_share: float
    characters: int
    lost_share: float
    lost_layout_share: float
    warnings: list[str] = field(default_factory=list)

    def summary(self, name: str = "") -> str:
        """One line, which counts words only if spaces set them apart. `name` says whose text it is."""
        if self.characters > _MAX_WORD_CHARACTERS * self.words:
            size, rate = f"{self.characters:,} characters", self.tokens_per_word * self.words / self.characters
            size += f"{name and ' of '}{name}: {rate:.2f} tokens per character"
        else:
            size = f"{self.words:,} words{name and ' of '}{name}: {self.tokens_per_word:.2f} tokens per word"
        text = (
            f"Tokenizer on a sample of {size}, {self.bytes_per_token:.2f} bytes per token, "
            f"{self.unknown_share:.2%} unknown tokens"
        )
        if self.literal_unknown_share:
            text += f" (and {self.literal_unknown_share:.2%} that the text itself marks as unknown)"
        text += f"; a round trip loses {self.lost_share:.2%} of the characters"
        return text + (f" and {self.lost_layout_share:.0%} of the layout" if self.lost_layout_share else "")

    def __str__(self) -> str:
        return self.summary()


def measure_tokenizer_fit(
    tokenizer: PreTrainedTokenizerBase,
    texts: Iterable[Any],
    model_vocab_size: int | None = None,
    max_characters: int = 500_000,
    name: str = "the corpus",
) -> TokenizerFit:
    """
    Tokenize a sample of `texts` as [`pack_corpus`] would, and log a warning for whatever does not fit.

    Args:
        tokenizer ([`PreTrainedTokenizerBase`]):
            The tokenizer to measure.
        texts (`Dataset`, `IterableDataset` or `Iterable[str]`):
            The documents. Datasets need a `text` column.
        model_vocab_size (`int`, *optional*):
            The number of rows in the model's embedding.
        max_characters (`int`, *optional*, defaults to 500000):
            The size of the sample.
        name (`str`, *optional*, defaults to `"the corpus"`):
            What to call the text in warnings.

    Returns:
        [`TokenizerFit`]: The figures and the warnings.
    """
    sample = sample_documents(texts, max_characters)
    if not sample:
        raise ValueError("There is no text to measure the tokenizer on. At least one word is needed.")
    ids = DocumentEncoder(tokenizer)(sample)
    tokens = max(len(ids) - len(sample), 1)
    text = " ".join(sample)
    words = len(text.split())
    unknown = literal = 0
    if tokenizer.unk_token_id not in (None, tokenizer.eos_token_id):
        unknown = int((ids == tokenizer.unk_token_id).sum())
        literal = min(text.count(str(tokenizer.unk_token)), unknown)
    rates = (tokens / words, len(text.encode()) / tokens, (unknown - literal) / tokens, literal / tokens)
    fit = TokenizerFit(words, *rates, len(text), *_round_trip_losses(tokenizer, sample, ids))

    if fit.unknown_share > _MAX_UNKNOWN_SHARE:
        fit.warnings.append(
            f"The tokenizer does not fit {name}: {fit.unknown_share:.1%} of the tokens are unknown, and the model "
            "will never see the text behind them. Train a tokenizer on this corpus, or use a multilingual one."
        )
    if fit.bytes_per_token < _MIN_BYTES_PER_TOKEN and not is_byte_tokenizer(tokenizer):
        fit.warnings.append(
            f"The tokenizer does not fit {name}: it spells the text out at {fit.bytes_per_token:.1f} bytes per "
            "token, where 3 to 5 are usual. Train a tokenizer on this corpus, or a larger one."
        )
    if fit.lost_layout_share > _MAX_LOST_SHARE and looks_like_code("\n".join(sample)):
        fit.warnings.append(
            f"The tokenizer does not fit {name}, which looks like code: it drops {fit.lost_layout_share:.0%} of the "
            "line breaks and indentation, so the model can neither read nor write them. Train one with "
            "--lossless_tokenizer, or use ByT5's."
        )
    if model_vocab_size is not None:
        fit.warnings += _vocabulary_warnings(max(tokenizer.get_vocab().values()) + 1, model_vocab_size)
    for warning in fit.warnings:
        logger.warning(warning)
    return fit


def _round_trip_losses(tokenizer: PreTrainedTokenizerBase, sample: list[str], ids: np.ndarray) -> tuple[float, float]:
    """Characters are counted and not aligned. Composed and decomposed ones count as the same."""
    rows = np.split(ids, np.flatnonzero(ids == ids[-1]) + 1)
    decoded = [str(tokenizer.decode(row[:-1].tolist(), clean_up_tokenization_spaces=False)) for row in rows[:-1]]
    before, after = (unicodedata.normalize("NFC", " ".join(texts)) for texts in (sample, decoded))
    kept, back = (Counter("".join(text.split())) for text in (before, after))
    layout, layout_back = (Counter(_LAYOUT.findall(text)) for text in (before, after))
    return (kept - back).total() / kept.total(), (layout - layout_back).total() / max(layout.total(), 1)


def _vocabulary_warnings(ids: int, rows: int) -> list[str]:
    if ids > rows:
        return [
            f"The tokenizer does not fit the model: it has {ids:,} ids but the model's vocabulary has {rows:,}, so the "
            f"highest would be out of range. Use the model's own tokenizer, or resize the embeddings to {ids:,}."
        ]
    if rows - ids > max(_MAX_SPARE_ROWS, rows // 100):
        return [
            f"The tokenizer does not fit the model: it has {ids:,} ids, so {rows - ids:,} of the {rows:,} in the "
            "model's vocabulary are never used. A pretrained model needs its own tokenizer. For a new model, lower "
            "`vocab_size` in its config."
        ]
    return []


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
    vocab = tokenizer.get_vocab()
    spec = json.loads(tokenizer.backend_tokenizer.to_str()) if hasattr(tokenizer, "backend_tokenizer") else {}
    model = spec.get("model", {})
    one_character_a_byte = is_byte_tokenizer(tokenizer) or '"ByteLevel"' in json.dumps(spec.get("decoder"))
    added = tokenizer.added_tokens_decoder

    lengths = np.zeros(max(vocab.values()) + 1, dtype=np.int64)
    for piece, index in vocab.items():
        if one_character_a_byte and index not in added:
            lengths[index] = len(piece)
        elif model.get("byte_fallback", True) and _BYTE_PIECE.fullmatch(piece):
            lengths[index] = 1
        elif model.get("type") == "WordPiece":
            prefix = model["continuing_subword_prefix"]
            lengths[index] = len((piece.removeprefix(prefix) if piece.startswith(prefix) else f" {piece}").encode())
        else:
            lengths[index] = len(piece.replace("▁", " ").encode())
    lengths[sorted(special_token_ids(tokenizer))] = 0
    return lengths
