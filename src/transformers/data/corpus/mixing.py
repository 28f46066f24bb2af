"""Give each source of a corpus its share of the tokens."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ...utils import is_datasets_available
from .arguments import CorpusArguments
from .sampling import sample_documents
from .sources import Source
from .text_corpus import TextCorpus


if is_datasets_available():
    import datasets

# Up to about this many passes, repeated text is nearly as good as new text (Muennighoff et al., 2023).
MANY_REPEATS = 4
# An epoch lasts until every source has been seen, unless a large one has so small a share that this is too long.
_MAX_EPOCH_GROWTH = 16
_MEASURED_CHARACTERS = 50_000


@dataclass
class SourceShare:
    """
    Args:
        name (`str`):
            The source's name.
        tokens (`float`):
            How many tokens it has to train on. It is counted for a mixture on disk, and otherwise estimated.
        share (`float`):
            Its share of the tokens that are trained on.
    """

    name: str
    tokens: float
    share: float

    def repeats(self, trained_tokens: float) -> float:
        return self.share * trained_tokens / max(self.tokens, 1)


def shares_of(sizes: Sequence[float], args: CorpusArguments) -> list[float]:
    """By `source_weights`, or else in proportion to `sizes` to the power of `sampling_alpha`, which is 1 if unset."""
    alpha = 1 if args.sampling_alpha is None else args.sampling_alpha
    weights = args.source_weights or [(size / max(sizes)) ** alpha if size else 0 for size in sizes]
    return [weight / sum(weights) for weight in weights]


def estimate_tokens(source: Source, count_tokens: Callable[[list[str]], int]) -> float:
    """From a sample, which is the same on every start and every rank."""
    sample = sample_documents(source.texts, _MEASURED_CHARACTERS)
    return source.text_bytes * count_tokens(sample) / sum(len(text.encode()) for text in sample) if sample else 0


def apportion(shares: Sequence[float], total: int) -> list[int]:
    """Whole numbers that add up to `total`."""
    return np.diff(np.round(np.cumsum([0, *shares]) * total)).astype(int).tolist()


def mix_tables(tables: list["datasets.Dataset"], shares: list[float], limit: int | None) -> "datasets.Dataset":
    """One epoch, in which the rows of a source come equally often, give or take one."""
    sizes = [len(table) for table in tables]
    total = min(max(size / share for size, share in zip(sizes, shares)), _MAX_EPOCH_GROWTH * sum(sizes))
    counts = apportion(shares, min(math.ceil(total), limit or math.ceil(total)))
    starts = np.cumsum([0, *sizes])
    rows = [start + np.arange(count) * size // max(count, 1) for start, size, count in zip(starts, sizes, counts)]
    return datasets.concatenate_datasets(tables).select(np.concatenate(rows))


def mix_streams(
    streams: list["datasets.IterableDataset"], weights: list[float], seed: int
) -> "datasets.IterableDataset":
    """Draws each row's source at random. A source that runs out starts again, until all have run out."""
    # Without features, `datasets` would fill each shuffle buffer once more to infer them. With them, it would convert
    # each id of each row, which takes four times as long as tokenizing.
    for stream in streams:
        stream.info.features = datasets.Features()
    probabilities = [weight / sum(weights) for weight in weights]
    mixed = datasets.interleave_datasets(streams, probabilities, seed, stopping_strategy="all_exhausted")
    mixed.info.features = None
    return mixed


def sample_corpus(corpus: TextCorpus, max_characters: int, min_characters: int = 0) -> list[str]:
    """
    Training documents, with each source at its share of the bytes, as [`train_t5_tokenizer`] should get them.

    Nothing is repeated, so the sample of a mixture ends where its scarcest source does. If that is short of
    `min_characters`, the other sources go on up to their shares of it.
    """
    if not corpus.args.is_mixture:
        return sample_documents(corpus.train, max_characters)
    sources = corpus.sources("train")
    sizes = [source.text_bytes for source in sources]
    shares = shares_of(sizes, corpus.args)
    enough = min(size / share for size, share in zip(sizes, shares) if share)
    total = min(max(enough, min_characters), max_characters)
    return [
        document
        for source, share in zip(sources, shares)
        for document in (sample_documents(source.texts, share * total, in_bytes=True) if share else ())
    ]


def describe_shares(shares: list[SourceShare], trained_tokens: float) -> tuple[str, list[str]]:
    """A line for each source in a run of `trained_tokens`, and warnings of those that are repeated many times."""
    lines = [
        f"  {each.name}: {each.share:.2%} of the tokens; its {each.tokens:,.0f} are seen "
        f"{each.repeats(trained_tokens):,.2f} times"
        for each in shares
    ]
    warnings = [
        f"{each.name} will be repeated {each.repeats(trained_tokens):,.1f} times, and beyond {MANY_REPEATS} a model "
        "starts to learn text by heart. Watch its validation loss. Give it a smaller share or more text, or train less."
        for each in shares
        if each.repeats(trained_tokens) > MANY_REPEATS
    ]
    return "\n".join(["The sources' shares:", *lines]), warnings
