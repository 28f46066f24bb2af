"""Draw a bounded, repeatable sample from a corpus of any size."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ...utils import is_datasets_available
from .documents import to_documents


if is_datasets_available():
    import datasets

_RUN = 16
_MAX_RUNS = 2**20


def sample_documents(texts: Iterable[Any], max_characters: float, in_bytes: bool = False) -> list[str]:
    """
    Documents from `texts` (strings, or rows with a `text` column) until they reach `max_characters`, or as many bytes.

    They come from all over a dataset or a list, from randomly ordered shards of a stream, and from the start of any
    other iterable.
    """
    if isinstance(texts, (str, bytes)):
        raise TypeError(
            "`texts` must be an iterable of documents, not one string. To read files, use load_text_corpus."
        )
    sample = []
    for item in _in_sampling_order(texts):
        for document in to_documents(item["text"] if isinstance(item, dict) else item, keep_indentation=True):
            sample.append(document)
            max_characters -= len(document.encode() if in_bytes else document)
            if max_characters <= 0:
                return sample
    return sample


def _in_sampling_order(texts: Any) -> Iterator[Any]:
    is_dataset = is_datasets_available() and isinstance(texts, datasets.Dataset)
    if is_dataset or isinstance(texts, Sequence):
        rows = texts.select_columns("text").with_format(None) if is_dataset else texts
        runs = -(-len(rows) // _RUN)
        for run in np.random.default_rng(0).choice(runs, min(runs, _MAX_RUNS), replace=False):
            items = rows[int(run) * _RUN : (int(run) + 1) * _RUN]
            yield from items["text"] if is_dataset else items
    elif is_datasets_available() and isinstance(texts, datasets.IterableDataset):
        yield from texts.shuffle(seed=0, buffer_size=_RUN)
    else:
        yield from texts
