"""Reads a task's inputs and targets, with the readers of a corpus."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import datasets
import pyarrow.parquet as pq

from ..data.corpus.blocks import open_arrow
from ..data.corpus.csv_reader import CsvLayout
from ..data.corpus.downloads import DOWNLOADS
from ..data.corpus.fields import field_values, find_column
from ..data.corpus.files import find_files
from ..data.corpus.json_reader import has_a_record_a_line, json_records
from ..data.corpus.reading import CorpusFile, open_text
from ..pretraining.folder.names import corpus_filter
from ..pretraining.settings.flags import Flags, part_of
from .arguments import TaskArguments


class Row(NamedTuple):
    input: str
    target: str


def read_rows(split: str, flags: Flags, table: Any = None) -> list[Row]:
    """The rows of `table`, or else of the split's files. A missing value is empty."""
    args = part_of(flags, TaskArguments)
    columns = {"--input_column": args.input_column, "--target_column": args.target_column}
    if table is not None:
        if f"{split}_file" in flags:
            raise ValueError(f"The {split} rows are given as an object, so `{split}_file` would not be used. Drop it.")
        if not isinstance(table, datasets.Dataset | list | tuple):
            raise TypeError(f"The {split} rows must be a `Dataset` or a list of dicts, not a {type(table).__name__}.")
        records = table.with_format(None) if isinstance(table, datasets.Dataset) else table
        return list(_of_records(list(records), columns, f"The {split} dataset"))
    rows: list[Row] = []
    layout = {name: flags.get(name) for name in ("file_format", "header_row", "quoted_cells")}
    for file in find_files(flags.get(f"{split}_file", []), split, corpus_filter(flags.get("cache_dir"))):
        rows += _of_file(replace(file, **layout), columns, flags.get("encoding"))  # type: ignore[arg-type]
    return rows


def _of_file(file: CorpusFile, columns: dict[str, str], encoding: str | None) -> Iterable[Row]:
    if file.kind in ("text", *DOWNLOADS):
        raise ValueError(
            f"{file} is read as plain text, which has no columns. Give it the suffix .jsonl, .csv, .tsv or .parquet, "
            "or name its format in --file_format."
        )
    if file.kind in ("parquet", "arrow"):
        with file.open() as stream:
            table = pq.read_table(stream) if file.kind == "parquet" else open_arrow(file, stream)
        return _of_records(table.to_pylist(), columns, str(file))
    file = file.with_encoding(encoding)
    if file.kind == "json":
        with open_text(file) as reader:
            records = [record for _, record in json_records(reader, has_a_record_a_line(file))]
        return _of_records(records, columns, str(file))
    layouts = [CsvLayout.detect(file, column, flag) for flag, column in columns.items()]
    if len({layout and (layout.header_line, layout.header) for layout in layouts}) > 1:
        raise ValueError(f"No line of {file} names both of {list(columns.values())}. Name its header in --header_row.")
    cells = []
    for layout in filter(None, layouts):
        with open_text(file) as reader:
            cells.append([_text(cell) for cell in layout.read(reader)])
    return [Row(*pair) for pair in zip(*cells)]


def _of_records(records: list[Any], columns: dict[str, str], where: str) -> Iterator[Row]:
    names = list(dict.fromkeys(name for record in records if isinstance(record, dict) for name in record))
    for flag, column in columns.items():
        is_inner = "." in column and any(each is not None for row in records for each in field_values(row, column))
        if records and not find_column(names, column) and not is_inner:
            raise ValueError(f"{where} has no column {column!r}, only {names[:50]}. Name the right one with {flag}.")
    for number, record in enumerate(records, 1):
        inputs, targets = (list(field_values(record, column)) for column in columns.values())
        if len(inputs) != len(targets) or any(isinstance(each, dict | list | bytes) for each in inputs + targets):
            raise ValueError(
                f"{where}, row {number:,}: the input and the target must each be one text. Join their parts."
            )
        pairs = [Row(_text(one), _text(other)) for one, other in zip(inputs, targets)]
        # The only record is a whole table. In one of many, lists are words and their tags.
        yield from pairs if len(records) == 1 else [Row(*(" ".join(row[side] for row in pairs) for side in (0, 1)))]


def _text(value: Any) -> str:
    """pandas writes a missing value as NaN, and the whole numbers of a column that has one as 1.0."""
    if value is None or value != value:
        return ""
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    # A lone surrogate, which JSON allows, would crash the tokenizer.
    return text.encode(errors="replace").decode().replace("\r\n", "\n").lstrip("\ufeff").strip()
