"""
T5's span corruption, in NumPy.

A batch is one flat array in which each row is followed by a slot for its EOS token. That way rows of any lengths are
handled at once, and a span is a start and a stop in that array.
"""

from bisect import bisect_right

import numpy as np
from numpy.typing import ArrayLike


def check_noise(noise_density: float, mean_noise_span_length: float) -> None:
    if not 0 < noise_density < 1:
        raise ValueError(f"`noise_density` is the share of tokens to mask, between 0 and 1, not {noise_density}.")
    if not mean_noise_span_length >= 1:
        raise ValueError(f"`mean_noise_span_length` must be at least 1 token, not {mean_noise_span_length}.")


def count_noise(
    lengths: ArrayLike, noise_density: float, mean_noise_span_length: float
) -> tuple[np.ndarray, np.ndarray]:
    """How many tokens, and how many spans, are masked in rows of these lengths. A row of under two tokens has none."""
    lengths = np.asarray(lengths)
    masked = np.minimum(np.maximum(np.rint(lengths * noise_density), 1), np.maximum(lengths - 1, 0)).astype(np.int64)
    spans = np.maximum(np.rint(masked / mean_noise_span_length), 1).astype(np.int64)
    # Each span needs a token of its own, and a kept token before it.
    return masked, np.minimum(spans, np.minimum(masked, lengths - masked))


def compute_input_and_target_lengths(
    inputs_length: int, noise_density: float, mean_noise_span_length: float
) -> tuple[int, int]:
    """
    Finds how many raw tokens [`DataCollatorForT5MLM`] turns into inputs of a wanted length.

    Args:
        inputs_length (`int`):
            The wanted length of the encoder's input, with its sentinels and EOS.
        noise_density (`float`):
            The share of tokens to mask.
        mean_noise_span_length (`float`):
            The mean length of a masked span.

    Returns:
        `tuple[int, int]`: The longest raw length that fits, and the length of its labels. At a density of 0.5, as in
        T5, both are one less if the labels would outgrow the inputs; the labels may then be a further token shorter.
    """
    check_noise(noise_density, mean_noise_span_length)
    if inputs_length < 3:
        raise ValueError(f"An input needs at least 3 tokens (text, a sentinel and EOS), not {inputs_length}.")

    def lengths(raw: int) -> tuple[int, int]:
        masked, spans = count_noise(raw, noise_density, mean_noise_span_length)
        return int(raw - masked + spans + 1), int(masked + spans + 1)

    # A longer row never gives a shorter input, and its kept tokens alone are too many at the upper end.
    candidates = range(inputs_length - 1, int((inputs_length + 1) / (1 - noise_density)) + 1)
    raw = candidates[bisect_right(candidates, inputs_length, lo=1, key=lambda raw: lengths(raw)[0]) - 1]
    inputs, labels = lengths(raw)
    return (raw - 1, labels - 1) if noise_density == 0.5 and labels > inputs else (raw, labels)


def random_runs(totals: np.ndarray, counts: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Splits each of `totals` uniformly into its count of non-empty runs. Returns all their lengths, in order."""
    starts = np.cumsum(totals) - totals
    begins_run = np.zeros(totals.sum() + 1, dtype=bool)
    begins_run[starts] = begins_run[-1] = True
    # Floyd's sampling without replacement, one cut of every row at a time: draw from a range that grows by one, and
    # take the range's new last place if the draw is taken already. Rows that are done hit their start again.
    step = np.arange(1, max(counts.max(), 1))[:, None]
    last = np.where(step < counts, totals - counts + step, 0)
    draws = starts + last - (generator.random(last.shape) * last).astype(np.int64)
    for draw, fallback in zip(draws, starts + last):
        begins_run[np.where(begins_run[draw], fallback, draw)] = True
    return np.diff(np.flatnonzero(begins_run))


def draw_spans(
    lengths: np.ndarray, masked: np.ndarray, spans: np.ndarray, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The starts and stops of the masked spans. Kept and masked runs alternate in each row, kept first."""
    noisy = spans > 0
    totals = np.concatenate([(lengths - masked) * noisy, masked])
    kept, hidden = random_runs(totals, np.concatenate([spans, spans]), generator).reshape(2, -1)
    # EOS slots, and rows too short to mask, are in no run.
    outside = np.where(noisy, 1, lengths + 1)
    stops = np.cumsum(kept + hidden) + np.repeat(np.cumsum(outside) - outside, spans)
    return stops - hidden, stops


def roll_spans(
    starts: np.ndarray, stops: np.ndarray, lengths: np.ndarray, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Rotates the spans of each row by a random offset. One that passes the row's end goes on at its start."""
    eos = np.cumsum(lengths + 1) - 1
    row = np.searchsorted(eos, starts)
    origin, offset = (eos - lengths)[row], generator.integers(np.maximum(lengths, 1))[row]
    moved = origin + (starts - origin + offset) % lengths[row]
    excess = np.maximum(moved + stops - starts - eos[row], 0)
    return (
        np.sort(np.concatenate([moved, origin[excess > 0]])),
        np.sort(np.concatenate([moved + stops - starts - excess, (origin + excess)[excess > 0]])),
    )


def hide_spans(
    tokens: np.ndarray, starts: np.ndarray, stops: np.ndarray, lengths: np.ndarray, sentinel_ids: np.ndarray
) -> tuple[tuple[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """The flat inputs with their row lengths, and the flat labels with theirs."""
    eos, sizes, number = np.cumsum(lengths + 1) - 1, stops - starts, np.arange(len(starts))
    hidden_before = np.concatenate([[0], np.cumsum(sizes)])
    first_span = np.concatenate([[0], np.searchsorted(starts, eos)])
    spans, masked = np.diff(first_span), np.diff(hidden_before[first_span])
    row = np.repeat(np.arange(len(lengths)), spans)
    sentinels = sentinel_ids[number - first_span[row]]
    shift = starts - hidden_before[:-1]
    counter, span = np.arange(hidden_before[-1]), np.repeat(number, sizes)
    hidden = counter + shift[span]

    keep = np.ones(len(tokens), dtype=bool)
    keep[hidden], keep[starts] = False, True
    inputs = tokens[keep]
    inputs[shift + number] = sentinels

    # Before a span's text in the labels come the earlier spans, a sentinel for each, and each earlier row's EOS.
    labels = np.full(len(hidden) + len(starts) + len(lengths), tokens[-1])
    labels[hidden_before[:-1] + number + row] = sentinels
    labels[counter + (number + row + 1)[span]] = tokens[hidden]
    return (inputs, lengths - masked + spans + 1), (labels, masked + spans + 1)
