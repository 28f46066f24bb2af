"""BART's two kinds of noise, sentence shuffling and text infilling, on one row of token ids."""

import math

import numpy as np


def _share_of(count: int, ratio: float) -> int:
    # Rounded first, because 0.07 * 100 is a little over 7 in floating point.
    return math.ceil(round(ratio * count, 9))


def shuffle_sentences(sentences: list[np.ndarray], ratio: float, generator: np.random.Generator) -> np.ndarray:
    """Joins `sentences` after a random `ratio` of them, rounded up, have traded places uniformly at random."""
    order = np.arange(len(sentences))
    moved = generator.choice(order, _share_of(len(order), ratio), replace=False)
    order[np.sort(moved)] = moved
    return np.concatenate([sentences[index] for index in order])


def draw_span_lengths(budget: int, poisson_lambda: float, generator: np.random.Generator) -> np.ndarray:
    """Poisson lengths that add up to `budget`, for which the last is trimmed."""
    lengths = np.zeros(0, dtype=np.int64)
    while lengths.sum() < budget:
        lengths = np.append(lengths, generator.poisson(poisson_lambda, math.ceil(budget / poisson_lambda) + 8))
    lengths = lengths[: np.searchsorted(lengths.cumsum(), budget) + 1]
    lengths[-1:] -= lengths.sum() - budget
    return lengths


def infill(
    tokens: np.ndarray,
    mask_id: int,
    ratio: float,
    poisson_lambda: float,
    generator: np.random.Generator,
    max_length: int,
) -> np.ndarray:
    """
    Hides `ratio` of `tokens`, rounded up, in spans that each become one mask. A span of length 0 inserts a mask, unless
    the result would then be longer than `max_length`.
    """
    budget = _share_of(len(tokens), ratio)
    kept = len(tokens) - budget
    lengths = draw_span_lengths(budget, poisson_lambda, generator)
    excess = max(kept + len(lengths) - max_length, 0)
    lengths = generator.permutation(np.delete(lengths, np.flatnonzero(lengths == 0)[:excess]))

    # Spans go into the gaps between kept tokens, so they never overlap, and touch only when the gaps run out.
    gaps = np.sort(np.resize(generator.permutation(kept + 1), len(lengths)))
    ranks = np.arange(kept)
    hidden_before = np.append(0, lengths.cumsum())[np.searchsorted(gaps, ranks, side="right")]
    return np.insert(tokens[ranks + hidden_before], gaps, mask_id)
