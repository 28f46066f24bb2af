"""
Adds pieces to a tokenizer's own model: first the characters that it lacks, and then the commonest pairs of pieces.

A new piece only joins pieces that a word was split into before. So text in the old language is split almost as it was,
and the same method serves Unigram, BPE and WordPiece.
"""

import json
import unicodedata
from collections import Counter
from collections.abc import Iterator
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from ...data.token_texts import is_byte_level


ALGORITHMS = ("Unigram", "BPE", "WordPiece")
# A joined Unigram piece scores this much more than its parts, so it wins only where they would have been chosen.
_JOINING_BONUS = 1e-4
# While pairs are counted, each piece is written as one character from here on.
_FIRST_SYMBOL = 0x10000


class _Vocabulary:
    """The model of a `tokenizer.json`, as it grows. Its added tokens move into it, or their ids would shift."""

    def __init__(self, spec: dict[str, Any]) -> None:
        self.spec, self.model = spec, spec["model"]
        self.prefix, self.suffix = (
            self.model.get(name) or "" for name in ("continuing_subword_prefix", "end_of_word_suffix")
        )
        self.is_scored = self.model["type"] == "Unigram"
        own = self.model["vocab"]
        self.ids = {entry[0]: index for index, entry in enumerate(own)} if self.is_scored else own
        self.scores = dict(own) if self.is_scored else {}
        self.least_score = min([-10.0, *self.scores.values()])
        self.size = len(own) if self.is_scored else max(own.values()) + 1
        for token in sorted(spec["added_tokens"], key=lambda each: each["id"]):
            self.add(token["content"], self.least_score)

    def add(self, piece: str, score: float) -> None:
        if piece not in self.ids:
            self.ids[piece], self.scores[piece], self.size = self.size, score, self.size + 1
            if self.is_scored:
                self.model["vocab"].append([piece, score])

    def backend(self) -> Tokenizer:
        return Tokenizer.from_str(json.dumps(self.spec))


def _count_words(backend: Tokenizer, documents: list[str]) -> Counter[str]:
    """As the model gets them: normalized, and with the mark of a word's start."""
    words: Counter[str] = Counter()
    for word, count in Counter(word for document in documents for word in document.split()).items():
        text = backend.normalizer.normalize_str(f" {word}") if backend.normalizer else f" {word}"
        for part, _ in backend.pre_tokenizer.pre_tokenize_str(text) if backend.pre_tokenizer else [(text, None)]:
            words[part] += count
    return words


def _missing_characters(vocabulary: _Vocabulary, words: Counter[str]) -> list[str]:
    """The commonest first, in the forms that their places in a word ask for."""
    forms: Counter[str] = Counter()
    for word, count in words.items():
        for place, letter in enumerate(word, 1):
            form = f"{vocabulary.prefix * (place > 1)}{letter}{vocabulary.suffix * (place == len(word))}"
            if form not in vocabulary.ids:
                forms[form] += count
                # Other text may start a word with it.
                forms[letter] += 0
    return [form for form, _ in forms.most_common() if form not in vocabulary.ids]


def _is_of_a_word(character: str) -> bool:
    return unicodedata.category(character)[0] in "LM"


def _commonest_pairs(vocabulary: _Vocabulary, words: Counter[str], count: int) -> Iterator[tuple[str, str]]:
    """BPE, with today's pieces as its alphabet. Only letters are joined, unless the pieces are bytes."""
    model, joins_all = vocabulary.backend().model, is_byte_level(vocabulary.spec)
    symbols: dict[str, str] = {}

    def spelled(word: str) -> str:
        text, last = "", "."
        for token in model.tokenize(word):
            piece = model.id_to_token(token.id)
            first = piece.removeprefix(vocabulary.prefix)[:1] or "."
            joins = joins_all or ((last == "▁" or _is_of_a_word(last[-1])) and _is_of_a_word(first))
            text += ("" if joins else " ") + symbols.setdefault(piece, chr(_FIRST_SYMBOL + len(symbols)))
            last = piece
        return f" {text}"

    texts = [(spelled(word), times) for word, times in words.items()]
    pairs = Tokenizer(models.BPE())
    pairs.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    # Some pairs spell a piece that there is already.
    trainer = trainers.BpeTrainer(vocab_size=len(symbols) + 2 * count, min_frequency=2, show_progress=False)
    pairs.train_from_iterator((text * times for text, times in texts), trainer)
    pieces = {symbol: piece for piece, symbol in symbols.items()}
    for left, right in json.loads(pairs.to_str())["model"]["merges"]:
        pieces[left + right] = pieces[left] + pieces[right].removeprefix(vocabulary.prefix)
        yield pieces[left], pieces[right]


def extended(spec: dict[str, Any], documents: list[str], count: int) -> Tokenizer:
    """The tokenizer whose file holds `spec`, with up to `count` pieces for `documents` after its last id."""
    vocabulary = _Vocabulary(spec)
    size, words = vocabulary.size + count, _count_words(vocabulary.backend(), documents)
    for piece in _missing_characters(vocabulary, words)[:count]:
        vocabulary.add(piece, vocabulary.least_score)
    scores = vocabulary.scores
    for left, right in _commonest_pairs(vocabulary, words, size - vocabulary.size):
        if vocabulary.size == size:
            break
        piece = left + right.removeprefix(vocabulary.prefix)
        score = scores.get(left, 0) + scores.get(right, 0) + _JOINING_BONUS
        vocabulary.add(piece, score)
        # What is built on an old piece that its parts beat has to beat those.
        scores[piece] = max(score, scores.get(piece, score))
        if "merges" in vocabulary.model:
            vocabulary.model["merges"].append([left, right])
    return vocabulary.backend()


def without_pieces(spec: dict[str, Any]) -> dict[str, Any]:
    """`spec` with only its added tokens, in their order. The class has to put them around a text again."""
    tokens = [token | {"id": index} for index, token in enumerate(spec["added_tokens"])]
    names, model = [token["content"] for token in tokens], spec["model"]
    if model["type"] == "Unigram":
        own = {"vocab": [[name, 0.0] for name in names], "unk_id": names.index(model["vocab"][model["unk_id"]][0])}
    else:
        own = {"vocab": {name: index for index, name in enumerate(names)}, "merges": []}
    return spec | {"added_tokens": tokens, "model": model | own, "post_processor": None}
