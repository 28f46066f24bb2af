"""Tokenize documents and cut them into rows of one length, on disk or as a stream."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...utils import is_datasets_available
from .arguments import DEFAULT_SHUFFLE_BUFFER_SIZE, DEFAULT_STREAMED_EVAL_SAMPLES, CorpusArguments
from .documents import batch_documents
from .sources import Split
from .tokenizing import DocumentEncoder


if is_datasets_available():
    import datasets
    import pyarrow as pa

# The tokenizer needs far more memory than the text it is given, so it gets this much at a time.
_BATCH_CHARACTERS = 2**20
_PROBE_CHARACTERS = 2**15
_MAX_BATCH_DOCUMENTS = 20_000
# A stream carries nothing from one batch to the next, so that its position is all there is to save. It loses half a
# sequence a batch on average, which this many sequences a batch keep near 0.2%.
SEQUENCES_PER_STREAMED_BATCH = 256
_INTERLEAVED_SHARDS = 4


@dataclass
class PackingCounts:
    """
    What became of the tokens of one split.

    Args:
        sequences (`int`):
            Full sequences kept.
        kept_tokens (`int`):
            Tokens in those sequences.
        dropped_tokens (`int`):
            Tokens at the end that were too few to fill another sequence.
        is_capped (`bool`):
            Whether `max_train_samples` or `max_eval_samples` left further text unused.
    """

    sequences: int
    kept_tokens: int
    dropped_tokens: int
    is_capped: bool

    def __add__(self, other: "PackingCounts") -> "PackingCounts":
        return PackingCounts(
            self.sequences + other.sequences,
            self.kept_tokens + other.kept_tokens,
            self.dropped_tokens + other.dropped_tokens,
            self.is_capped or other.is_capped,
        )

    def __str__(self) -> str:
        rest = "the rest is over the limit on samples" if self.is_capped else f"{self.dropped_tokens:,} dropped"
        return f"{self.sequences:,} sequences, {self.kept_tokens:,} tokens kept, {rest}"


def pack_split(
    texts: Split, split: str, encoder: DocumentEncoder, length: int, limit: int | None, args: CorpusArguments
) -> tuple[Any, PackingCounts]:
    """A table of up to `limit` rows, or `None` if not one is filled. Of a stream, they are the first."""
    if isinstance(texts, datasets.Dataset):
        rows, counts = _pack_dataset(texts, encoder, length, limit, args, split)
    else:
        rows, counts = _pack_head(texts, encoder, length, limit or DEFAULT_STREAMED_EVAL_SAMPLES)
    return rows if counts.sequences else None, counts


def require_a_sequence(tokens: int, length: int, split: str, name: str) -> None:
    if tokens < length:
        fixes = (
            "Add text" if split == "train" else "Raise --validation_split_percentage, pass a longer --validation_file"
        )
        raise ValueError(
            f"The {split} split of {name} is too small: it has {tokens:,} tokens, and one sequence needs {length:,}, "
            f"so at least {length - tokens:,} more are needed. {fixes}, or use shorter sequences (--max_seq_length)."
        )


def _encode(documents: list[str], encoder: DocumentEncoder) -> np.ndarray:
    return np.concatenate([encoder(batch) for batch in batch_documents(documents, _BATCH_CHARACTERS)])


def _as_lists(ids: np.ndarray, length: int) -> "pa.ListArray":
    """Rows of `length` ids. What is left over is ignored."""
    return pa.ListArray.from_arrays(np.arange(0, len(ids) + 1, length, dtype=np.int32), ids)


def _count(tokens: int, length: int, limit: int | None) -> PackingCounts:
    if limit is not None and tokens // length > limit:
        return PackingCounts(limit, limit * length, 0, is_capped=True)
    return PackingCounts(tokens // length, tokens - tokens % length, tokens % length, is_capped=False)


def _pack_dataset(
    texts: "datasets.Dataset",
    encoder: DocumentEncoder,
    length: int,
    limit: int | None,
    args: CorpusArguments,
    split: str,
) -> tuple["datasets.Dataset", PackingCounts]:
    """Tokenize in parallel, then cut in order, so that the result does not depend on batches or workers."""
    if len(texts) == 0:
        return texts, _count(0, length, limit)
    used = len(texts)
    if limit is not None:
        # A trial run should not tokenize a whole corpus. Guess how much of it is needed, and take more if it was not.
        documents, tokens = _probe(texts, encoder, length)
        used = 2 * (limit + 1) * length * documents // tokens + 1
    while True:
        runs = _tokenize_dataset(texts.select(range(used)) if used < len(texts) else texts, encoder, args, split)
        counts = _count(sum(runs.data.column("tokens").to_pylist()), length, limit)
        if counts.is_capped or used >= len(texts):
            break
        used *= 4
    if counts.sequences == 0:
        return texts.select([]), counts
    sequences = runs.map(
        _Cutter(length),
        batched=True,
        batch_size=1,
        remove_columns=runs.column_names,
        load_from_cache_file=not args.overwrite_cache,
        desc=f"Packing the {split} split",
    )
    return sequences.select(range(counts.sequences)).with_format("numpy"), counts


def _tokenize_dataset(
    texts: "datasets.Dataset", encoder: DocumentEncoder, args: CorpusArguments, split: str
) -> "datasets.Dataset":
    """One row for each batch of documents, with its run of `ids` and their number, `tokens`."""
    mean_bytes = max(texts.data.nbytes / len(texts.data), 1)
    return texts.with_format("arrow").map(
        _tokenize_table,
        fn_kwargs={"encoder": encoder},
        batched=True,
        batch_size=min(max(int(_BATCH_CHARACTERS / mean_bytes), 1), _MAX_BATCH_DOCUMENTS),
        remove_columns=texts.column_names,
        num_proc=args.preprocessing_num_workers if (args.preprocessing_num_workers or 1) > 1 else None,
        load_from_cache_file=not args.overwrite_cache,
        desc=f"Tokenizing the {split} split",
    )


def _tokenize_table(table: "pa.Table", encoder: DocumentEncoder) -> "pa.Table":
    ids = _encode(table["text"].to_pylist(), encoder)
    return pa.table({"ids": _as_lists(ids, len(ids)), "tokens": [len(ids)]})


class _Cutter:
    """Cuts consecutive runs of ids into sequences, and carries what is left of each run into the next."""

    def __init__(self, length: int) -> None:
        self.length = length
        self.rest = np.empty(0, dtype=np.int32)

    def __call__(self, table: "pa.Table") -> "pa.Table":
        ids = np.concatenate([self.rest, table["ids"].combine_chunks().flatten().to_numpy()])
        self.rest = ids[len(ids) - len(ids) % self.length :]
        return pa.table({"input_ids": _as_lists(ids, self.length)})


def _text_batches(texts: Split, characters: int) -> Iterator[list[str]]:
    # Iterating moves a stream's `state_dict()`, so go through a copy.
    return batch_documents((row["text"] for row in texts.with_format(None)), characters)


def _probe(texts: Split, encoder: DocumentEncoder, length: int) -> tuple[int, int]:
    """Documents and tokens at the start of a split, read until they fill a sequence."""
    documents = tokens = 0
    for batch in _text_batches(texts, _PROBE_CHARACTERS):
        documents += len(batch)
        tokens += len(encoder(batch))
        if tokens >= length:
            break
    return documents, tokens


def probe_stream(texts: Split, encoder: DocumentEncoder, length: int, name: str) -> tuple[int, int]:
    """Like `_probe`, for training text, which has to fill a sequence."""
    documents, tokens = _probe(texts, encoder, length)
    require_a_sequence(tokens, length, "train", name)
    return documents, tokens


def pack_stream(
    texts: "datasets.IterableDataset", encoder: DocumentEncoder, length: int, limit: int | None, name: str
) -> "datasets.IterableDataset":
    """
    Rows in the order of the text. It is they that should be shuffled, and not the documents, so that neighbouring lines
    stay together as they do on disk.
    """
    documents, tokens = probe_stream(texts, encoder, length, name)
    batch_size = int(SEQUENCES_PER_STREAMED_BATCH * length / (tokens / documents))
    sequences = texts.map(
        _pack_batch,
        fn_kwargs={"encoder": encoder, "length": length},
        input_columns="text",
        batched=True,
        batch_size=min(max(batch_size, 8), _MAX_BATCH_DOCUMENTS),
        remove_columns=["text"],
    )
    return sequences if limit is None else sequences.take(limit)


def shuffle_stream(
    rows: "datasets.IterableDataset", args: CorpusArguments, seed: int, share: float = 1, count: float = math.inf
) -> "datasets.IterableDataset":
    """A source gets its `share` of the buffer. If it has a small `count` of rows, a shard alone might not fill one."""
    return rows.shuffle(
        seed=seed,
        buffer_size=math.ceil(share * (args.shuffle_buffer_size or DEFAULT_SHUFFLE_BUFFER_SIZE)),
        max_buffer_input_shards=_INTERLEAVED_SHARDS
        if count > _INTERLEAVED_SHARDS * SEQUENCES_PER_STREAMED_BATCH
        else 1,
    )


def _pack_batch(documents: list[str], encoder: DocumentEncoder, length: int) -> dict[str, list[np.ndarray]]:
    ids = _encode(documents, encoder)
    # Copies, since a view would keep its whole batch alive in the shuffle buffer.
    return {"input_ids": [ids[end - length : end].copy() for end in range(length, len(ids) + 1, length)]}


def _pack_head(
    texts: "datasets.IterableDataset", encoder: DocumentEncoder, length: int, limit: int
) -> tuple["datasets.Dataset", PackingCounts]:
    """The first `limit` sequences of a stream, in memory."""
    runs = [np.empty(0, dtype=np.int32)]
    tokens = 0
    for batch in _text_batches(texts, _PROBE_CHARACTERS):
        runs.append(encoder(batch))
        tokens += len(runs[-1])
        if tokens >= (limit + 1) * length:
            break
    counts = _count(tokens, length, limit)
    table = pa.table({"input_ids": _as_lists(np.concatenate(runs)[: counts.kept_tokens], length)})
    return datasets.Dataset(table).with_format("numpy"), counts
