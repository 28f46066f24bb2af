"""Measure how well a tokenizer suits a corpus and a model."""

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
from .corpus.tokenizing import DocumentEncoder, is_byte_tokenizer


logger = logging.get_logger(__name__)

MAX_LOST_SHARE = 0.005
# Bytes rather than words, which some languages do not set apart.
_MIN_BYTES_PER_TOKEN = 2.0
# Embeddings are often padded to a round size: t5-small has 28 rows to spare, and ByT5 has up to 125.
_MAX_SPARE_ROWS = 128
# Runs between spaces that are longer than this on average are not words.
_MAX_WORD_CHARACTERS = 16
_MAX_LOST_SPACING = 0.01
_LISTED_CHARACTERS = 8
_LAYOUT = re.compile(r"[\n\t]|(?<=[\n ]) ")
# Two letters or digits with a space between them. BERT puts one around each Chinese character, which costs nothing.
_SPACED_PAIR = re.compile(r"(?=([^\W_\u3400-\u9fff] [^\W_\u3400-\u9fff]))")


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
            The share of characters, other than whitespace, that decoding does not give back. Their case does not
            count, nor does a respelling under NFKC.
        lost_layout_share (`float`):
            The same for line breaks, tabs, indentation and runs of spaces.
        warnings (`list[str]`, *optional*, defaults to `<factory>`):
            What does not fit, and what to do about it.
        lost_characters (`dict[str, int]`, *optional*, defaults to `<factory>`):
            How often each character is lost, the commonest first.
        lost_space_share (`float`, *optional*, defaults to 0):
            The spaces between words that decoding drops or adds, as a share of all.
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
    lost_characters: dict[str, int] = field(default_factory=dict)
    lost_space_share: float = 0

    @property
    def loss(self) -> str:
        """In words, with the commonest lost characters."""
        listed = list(self.lost_characters.items())[:_LISTED_CHARACTERS]
        commonest = ", ".join(f"{character!r} ({count:,})" for character, count in listed)
        return f"loses {self.lost_share:.1%} of the characters, most often {commonest}"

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
        text += f", {self.lost_layout_share:.0%} of the layout" if self.lost_layout_share else ""
        return f"{text} and {self.lost_space_share:.2%} of the spaces"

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
    before, after = _round_trip(tokenizer, sample, ids)
    lost, layout, layout_back = _lost(before, after), *(Counter(_LAYOUT.findall(each)) for each in (before, after))
    shares = lost.total() / len("".join(before.split())), (layout - layout_back).total() / max(layout.total(), 1)
    fit = TokenizerFit(words, *rates, len(text), *shares, [], dict(lost.most_common()), _moved_spaces(before, after))

    if fit.lost_share > MAX_LOST_SHARE:
        fit.warnings.append(
            f"The tokenizer does not fit {name}: it {fit.loss}. The model will never see those. Extend the tokenizer, "
            "or train one on this corpus."
        )
    elif fit.lost_space_share > _MAX_LOST_SPACING:
        fit.warnings.append(
            f"The tokenizer does not fit {name}: it splits or joins words, at {fit.lost_space_share:.1%} of the "
            "spaces. That is what `add_tokens` does with letters. Extend the tokenizer's own vocabulary instead."
        )
    if fit.bytes_per_token < _MIN_BYTES_PER_TOKEN and not is_byte_tokenizer(tokenizer):
        fit.warnings.append(
            f"The tokenizer does not fit {name}: it spells the text out at {fit.bytes_per_token:.1f} bytes per "
            "token, where 3 to 5 are usual. Train a tokenizer on this corpus, or a larger one."
        )
    if fit.lost_layout_share > _MAX_LOST_SPACING and looks_like_code("\n".join(sample)):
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


def _round_trip(tokenizer: PreTrainedTokenizerBase, sample: list[str], ids: np.ndarray) -> tuple[str, str]:
    """The text before and after, under NFKC. An unknown token is one U+FFFD."""
    rows = np.split(ids, np.flatnonzero(ids == ids[-1]) + 1)
    decoded = [str(tokenizer.decode(row[:-1].tolist(), clean_up_tokenization_spaces=False)) for row in rows[:-1]]
    texts = (" ".join(each).replace(str(tokenizer.unk_token or "\ufffd"), "\ufffd") for each in (sample, decoded))
    before, after = (unicodedata.normalize("NFKC", text) for text in texts)
    return before, after


def _lost(before: str, after: str) -> Counter[str]:
    """Characters are counted and not aligned. One that comes back in lower case is not lost."""
    kept, back = Counter("".join(before.replace("\ufffd", "").split())), Counter(after)
    gained = back - kept
    return +Counter({each: count - gained[each.lower()[0]] for each, count in (kept - back).items()})


def _moved_spaces(before: str, after: str) -> float:
    """A space is known by the letters around it. Those beside a lost character are not counted."""
    letters = unicodedata.normalize("NFD", "".join({*before, *after}))
    marks = dict.fromkeys(map(ord, filter(unicodedata.combining, letters)))
    texts = [
        " ".join(unicodedata.normalize("NFD", text.casefold()).translate(marks).split()) for text in (before, after)
    ]
    lost = _lost(*texts).keys()
    kept, back = (Counter(filter(lost.isdisjoint, _SPACED_PAIR.findall(text))) for text in texts)
    return min(((kept - back) + (back - kept)).total() / max(texts[0].count(" "), 1), 1)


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
