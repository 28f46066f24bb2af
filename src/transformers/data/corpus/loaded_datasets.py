"""Take the documents out of a table or a stream of `datasets`."""

from collections import Counter
from itertools import islice
from typing import Any

from .arguments import CorpusArguments
from .blocks import EMPTY_RECORDS, NOT_TEXT, choose_table_field, root_column
from .documents import to_documents
from .fields import SAMPLED_RECORDS, choose_field, field_values
from .sources import Source, Split, is_stream, report_skipped, text_features
from .text_check import check_documents


TABLE_SHARDS = 16


def dataset_source(dataset: Split, args: CorpusArguments, name: str) -> Source:
    if not is_stream(dataset):
        if dataset.format["type"] == "custom":
            raise ValueError(f"{name} has a `set_transform`, which would be lost. Use `map`, or pass a `transform`.")
        dataset = dataset.with_format(None)
    schema = dataset.features and dataset.features.arrow_schema
    if not is_stream(dataset):
        rows = dataset.with_format("arrow")[:SAMPLED_RECORDS].to_pylist()
    else:
        rows = list(islice(dataset.with_format(None), SAMPLED_RECORDS))
    if not schema and not rows:
        return Source(name, dataset)
    requested = args.text_column_name
    field = choose_table_field(schema, rows, requested, name) if schema else choose_field(rows, requested, name)
    root = root_column(schema.names if schema else list(rows[0]), field)
    if not args.text_as_is:
        cells = [row.get(root) for row in rows]
        if not is_stream(dataset):
            cells = dataset.select_columns([root])[:: len(dataset) // SAMPLED_RECORDS + 1][root] if rows else []
        check_documents(name, [text for text in _texts(cells, root, field) if text and isinstance(text, str)])

    options: dict[str, Any] = {"batched": True, "input_columns": root, "remove_columns": [root]}
    options["fn_kwargs"] = {"root": root, "field": field}
    if is_stream(dataset) or args.streaming:
        counts = _count_skipped([row.get(root) for row in rows], root, field)
        name_of_part = f"the first {len(rows)} rows of {name}"
    else:
        options |= {"num_proc": args.preprocessing_num_workers, "load_from_cache_file": not args.overwrite_cache}
        counts = dataset.select_columns([root]).map(_count_skipped, **options, desc="Checking text")[:] if rows else {}
        options |= {"features": text_features(), "desc": "Reading text"}
        name_of_part = name
    report_skipped(name_of_part, Counter({kind: sum(each) for kind, each in counts.items()}))
    if args.streaming and not is_stream(dataset) and rows:
        dataset = dataset.to_iterable_dataset(num_shards=min(len(dataset), TABLE_SHARDS))
    options["fn_kwargs"] = options["fn_kwargs"] | {"keep_indentation": args.keep_indentation}
    return Source(name, dataset.select_columns([root]).map(_cells_to_documents, **options), field=f"field {field!r}")


def _texts(cells: list[Any], root: str, field: str) -> list[str | None]:
    return [text for cell in cells for text in field_values({root: cell}, field)]


def _cells_to_documents(cells: list[Any], root: str, field: str, keep_indentation: bool) -> dict[str, list[str]]:
    return {"text": [each for text in _texts(cells, root, field) for each in to_documents(text, keep_indentation)]}


def _count_skipped(cells: list[Any], root: str, field: str) -> dict[str, list[int]]:
    texts = [text or "" for text in _texts(cells, root, field)]
    characters = sum(text.count("\0") + text.count("\ufffd") for text in texts)
    return {EMPTY_RECORDS: [sum(not text.strip() for text in texts)], NOT_TEXT: [characters]}
