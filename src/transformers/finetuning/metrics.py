"""The scores that `--metric` names, from 0 to 100."""

import math
import statistics
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from numbers import Real
from types import SimpleNamespace
from typing import Any

import regex

from ..pretraining.settings.user_code import import_named, name_of


# rouge-score's own words are made of a to z and digits alone, which scores most languages as 0.
_WORD = regex.compile(r"\p{Han}|(?:(?!\p{Han})[\p{L}\p{M}\p{N}])+")


def plain(text: str) -> str:
    """Without the differences in spacing and in Unicode's forms that most tokenizers remove."""
    return " ".join(unicodedata.normalize("NFKC", text).split())


def _letters(text: str) -> str:
    return plain(text).replace(" ", "")


def _words(text: str) -> str:
    return " ".join(_WORD.findall(plain(text).lower()))


def _exact_match(predictions: list[str], targets: list[str]) -> float:
    from sklearn.metrics import accuracy_score

    # As numbers, since an array of texts would pad each to the longest.
    numbers = {text: number for number, text in enumerate({*predictions, *targets})}
    return 100 * accuracy_score([numbers[each] for each in targets], [numbers[each] for each in predictions])


def _word_accuracy(predictions: list[str], targets: list[str]) -> float:
    """The share of the targets' words that the prediction has in the same place."""
    places = (zip_longest(one.split(), other.split(), fillvalue="") for one, other in zip(predictions, targets))
    guesses, words = zip(*(pair for row in places for pair in row if pair[1]))
    return _exact_match(list(guesses), list(words))


def _macro_f1(predictions: list[str], targets: list[str]) -> float:
    """Over the targets' classes. An answer that names none of them is wrong, and no class of its own."""
    from sklearn.metrics import f1_score

    return 100 * f1_score(targets, predictions, labels=sorted({*targets}), average="macro", zero_division=0)


def _chrf(predictions: list[str], targets: list[str]) -> float:
    from sacrebleu import corpus_chrf

    return corpus_chrf(predictions, [targets]).score


def _rouge(predictions: list[str], targets: list[str]) -> float:
    """ROUGE-L's F-measure, without stemming."""
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(["rougeL"], tokenizer=SimpleNamespace(tokenize=str.split))
    return 100 * statistics.fmean(scorer.score(*pair)["rougeL"].fmeasure for pair in zip(targets, predictions))


@dataclass(frozen=True)
class Metric:
    """
    Attributes:
        function (`Callable`): From the predictions and the targets to a score. Higher is better.
        seen (`Callable`): What it sees of a text. That is not known of the user's own, which `is_own`.
    """

    name: str
    function: Callable[[list[str], list[str]], float]
    seen: Callable[[str], str] = plain
    is_own: bool = False

    def __call__(self, predictions: Sequence[str], targets: Sequence[str]) -> float:
        score = self.function(
            *([str(t) if self.is_own else self.seen(t) for t in ts] for ts in (predictions, targets))
        )
        if not isinstance(score, Real) or not math.isfinite(score):
            raise ValueError(f"The metric {self.name} must return one finite number, not {score!r}.")
        return float(score)


METRICS = {
    each.name: each
    for each in (
        Metric("exact_match", _exact_match),
        Metric("word_accuracy", _word_accuracy),
        Metric("macro_f1", _macro_f1),
        Metric("chrf", _chrf, _letters),
        Metric("rouge", _rouge, _words),
    )
}


def metric_of(given: Any) -> Metric:
    """From a name, `module:function` or a function."""
    if not callable(given) and ":" not in given:
        if given.lower() not in METRICS:
            raise ValueError(f"--metric must be {', '.join(METRICS)}, or your own as module:function, not {given!r}.")
        return METRICS[given.lower()]
    function = given if callable(given) else import_named("metric", given)
    return Metric(name_of(function), function, lambda text: _letters(text).casefold(), is_own=True)
