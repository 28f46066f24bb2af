"""Pass a corpus through a function from text to text, such as a phonemizer."""

from collections.abc import Callable, Iterable
from typing import Any

from .arguments import CorpusArguments
from .documents import to_documents
from .sources import Split, is_stream


Transform = Callable[[str], str]


def transform_documents(documents: Iterable[str], transform: Transform) -> list[str]:
    """What `transform` makes of each document. Those that it leaves blank are dropped."""
    results: list[str] = []
    for document in documents:
        result = transform(document)
        if not isinstance(result, str):
            raise ValueError(
                f"The transform must return text, but gave a {type(result).__name__} for {document[:40]!r}. To drop a "
                'document, return "".'
            )
        results += to_documents(result, keep_indentation=document[:1] in " \t")
    return results


def _transform_batch(documents: list[str], transform: Transform, version: str) -> dict[str, list[str]]:
    return {"text": transform_documents(documents, transform)}


def transform_split(texts: Split, transform: Transform, args: CorpusArguments, version: str = "") -> Split:
    """
    A table is transformed now and cached, and a stream as it is read.

    `version` is part of the cache's key. It has to change with the code of `transform`, since `datasets` knows an
    imported function only by its name.
    """
    options: dict[str, Any] = {"batch_size": 1}
    if not is_stream(texts):
        options = {
            "features": texts.features,
            "num_proc": args.preprocessing_num_workers if (args.preprocessing_num_workers or 1) > 1 else None,
            "load_from_cache_file": not args.overwrite_cache,
            "desc": "Transforming text",
        }
    arguments = {"transform": transform, "version": version}
    return texts.map(
        _transform_batch, fn_kwargs=arguments, input_columns="text", batched=True, remove_columns=["text"], **options
    )
