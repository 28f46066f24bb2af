"""Takes the documents of one split out of another, so that no score is of text that was trained on."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...utils import is_datasets_available, logging
from .arguments import CorpusArguments
from .document_set import DocumentSet
from .hold_out import rows_in_a_batch
from .sources import Source, Split, is_stream, stream_of_blocks, text_features


if is_datasets_available():
    import pyarrow as pa

logger = logging.get_logger(__name__)

# A stream may have no end, so only this much of each streamed source is evaluated on. Other streams than those of
# local files may be slow to read.
_SCORED_FILE_CHARACTERS, SCORED_STREAM_CHARACTERS = 2**25, 2**23


def documents_of(texts: Split) -> Iterator[str]:
    # Iterating moves a stream's `state_dict()`, so go through a copy.
    for batch in texts.with_format(None).iter(1 if is_stream(texts) else rows_in_a_batch(texts)):
        yield from batch["text"]


def scored_part(source: Source) -> tuple[Source, DocumentSet]:
    """`source`, or the start of it if it is a long stream, with its documents."""
    if not is_stream(source.texts):
        return source, DocumentSet.of(documents_of(source.texts))
    documents: list[str] = []
    room = _SCORED_FILE_CHARACTERS if source.blocks else SCORED_STREAM_CHARACTERS
    for document in documents_of(source.texts):
        if room <= 0:
            logger.warning(f"Only the first {len(documents):,} documents of {source.name} can be evaluated on.")
            return replace(source, texts=source.texts.take(len(documents)), blocks=[]), DocumentSet.of(documents)
        documents.append(document)
        room -= len(document)
    return source, DocumentSet.of(documents)


def _matches(table: Any, unwanted: DocumentSet) -> Any:
    return pa.table({"count": [int(unwanted.holds(table["text"].to_pylist()).sum())]})


def _others(table: Any, unwanted: DocumentSet) -> Any:
    return table.filter(~unwanted.holds(table["text"].to_pylist()))


class _StreamFilter:
    """Says how many documents it has left out, each time that the number has doubled."""

    def __init__(self, unwanted: DocumentSet, what: str) -> None:
        self.unwanted, self.what, self.count = unwanted, what, 0

    def __call__(self, text: str) -> bool:
        if is_unwanted := text in self.unwanted:
            self.count += 1
            if self.count.bit_count() == 1:
                logger.warning(f"Left out so far: {self.count:,} {self.what}.")
        return not is_unwanted


def without_documents(source: Source, unwanted: DocumentSet, why: str, args: CorpusArguments) -> Source:
    """Says how many are left out, and `why`. A stream can only do so as it is read."""
    texts, what = source.texts, f"document(s) of {source.name} {why}"
    if is_stream(texts):
        blocks = [replace(block, unwanted=(*block.unwanted, (unwanted, why))) for block in source.blocks]
        # Without a step of its own, the stream's saved positions keep their form.
        if blocks and source.kept == 1:
            return replace(source, texts=stream_of_blocks(source.name, blocks), blocks=blocks)
        return replace(source, texts=texts.filter(_StreamFilter(unwanted, what), input_columns="text"), blocks=blocks)
    if not len(texts):
        return source
    options: dict[str, Any] = {
        "batched": True,
        "batch_size": rows_in_a_batch(texts),
        "load_from_cache_file": not args.overwrite_cache,
    }
    options |= {"fn_kwargs": {"unwanted": unwanted}, "desc": "Comparing the splits"}
    # Most often there is none, and then the text need not be written again.
    counts = texts.with_format("arrow").map(_matches, remove_columns=["text"], **options)
    if not (count := sum(counts.data.column("count").to_pylist())):
        return source
    logger.warning(f"Left out: {count:,} {what}.")
    rest = texts.with_format("arrow").map(_others, features=text_features(), **options)
    return replace(source, texts=rest.with_format(None))
