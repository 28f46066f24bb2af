"""Divide corpus files into blocks that can be read independently, and read the documents in them."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import IO, Any

from .csv_reader import CsvLayout
from .document_set import DocumentSet
from .documents import MAX_DOCUMENT_CHARACTERS, MAX_FILE_DOCUMENT_CHARACTERS, cut_document, to_documents
from .downloads import DOWNLOADS
from .fields import SAMPLED_RECORDS, choose_field, choose_text_column, field_values
from .json_reader import JsonLayout
from .reading import CorpusFile, ReadState, TextReader, open_text


EMPTY_RECORDS = "empty record(s)"
NOT_TEXT = "NUL or U+FFFD character(s), which stand for no text and are kept"
# A block is one shard of a stream. Small corpora get small blocks, so that every worker and rank has some. Large ones
# get blocks that a resumed run can skip into at once.
_WANTED_BLOCKS = 256
_MIN_BLOCK_BYTES = 2**12
_MAX_BLOCK_BYTES = 2**23
_JSON_RECORD = re.compile(r'\s*\[?\s*\{\s*"[^"]+"\s*:')
_UNSPACED = re.compile("[\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]")


@dataclass(frozen=True)
class Block:
    """
    A whole file, or its `span` of bytes (text, JSON Lines), row groups (Parquet) or rows (Arrow). It takes about `size`
    bytes on disk. Each set of `unwanted` documents comes with the reason for leaving them out.
    """

    file: CorpusFile
    span: tuple[int, int] | None = None
    layout: JsonLayout | CsvLayout | None = None
    column: str | None = None
    size: float = 0
    unwanted: tuple[tuple[DocumentSet, str], ...] = ()

    @property
    def field(self) -> str:
        """Where the documents are, for a person to read."""
        if isinstance(self.layout, CsvLayout):
            return f"column {self.layout.header[self.layout.column]!r}"
        if column := self.layout.column if self.layout else self.column:
            return f"field {column!r}"
        if download := DOWNLOADS.get(self.file.kind):
            return download.field
        return (
            "strings" if self.layout else {"whole": "whole files", "text": "lines"}.get(self.file.kind, "paragraphs")
        )

    def documents(self, reading: ReadState | None = None) -> Iterator[str]:
        reading = reading or ReadState()
        for document in self._documents(reading):
            if why := next((why for documents, why in self.unwanted if document in documents), None):
                reading.skipped[f"document(s) {why}"] += 1
                continue
            if "\0" in document or "\ufffd" in document:
                reading.skipped[NOT_TEXT] += document.count("\0") + document.count("\ufffd")
            yield document

    def _documents(self, reading: ReadState) -> Iterator[str]:
        if self.file.kind == "whole":
            yield from _whole_file(self.file, reading)
        elif self.layout is None and self.column is None:
            with open_text(self.file, self.span, reading) as reader:
                if download := DOWNLOADS.get(self.file.kind):
                    yield from download.read(reader)
                else:
                    yield from reader.lines() if self.file.kind == "text" else _paragraphs(reader)
        else:
            for cell in self._cells(reading):
                if not (documents := to_documents(cell, self.file.keep_indentation)):
                    reading.skipped[EMPTY_RECORDS] += 1
                yield from documents

    def _cells(self, reading: ReadState) -> Iterator[str | None]:
        import pyarrow.parquet as pq

        if self.layout is not None:
            with open_text(self.file, self.span, reading) as reader:
                yield from self.layout.read(reader)
            return
        (start, end), field, rows_read = self.span or (0, 0), str(self.column), 0
        with self.file.open() as stream:
            if self.file.kind == "parquet":
                table = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
                root = root_column(table.schema_arrow.names, field)
                batches = table.iter_batches(256, range(start, end), [root], use_threads=False)
                reading.progress = lambda: rows_read / table.metadata.row_group(start).num_rows
            else:
                table = open_arrow(self.file, stream)
                root = root_column(table.column_names, field)
                batches = table.select([root]).slice(start, end - start).to_batches(256)
            for batch in batches:
                for cell in batch.column(0).to_pylist():
                    rows_read += 1
                    yield from field_values({root: cell}, field)


def root_column(columns: list[str], field: str) -> str:
    return field if field in columns else field.partition(".")[0]


def _is_string_type(arrow_type: Any) -> bool:
    import pyarrow as pa

    if pa.types.is_dictionary(arrow_type):
        arrow_type = arrow_type.value_type
    return arrow_type in (pa.string(), pa.large_string(), pa.string_view())


def choose_table_field(schema: Any, rows: list[dict[str, Any]], requested: str | None, where: str) -> str:
    """The schema decides, unless there may be text inside a column. Then the first `rows` do."""
    if rows and any(field.type.num_fields for field in schema):
        return choose_field(rows, requested, where)
    textual = [field.name for field in schema if _is_string_type(field.type)]
    return choose_text_column(schema.names, textual, requested, where)


def choose_block_bytes(files: list[CorpusFile]) -> int:
    total = sum(os.path.getsize(path) for path in {file.path for file in files})
    # A power of two, so that repairing a line does not move every block's boundary.
    return min(max(2 ** (total // _WANTED_BLOCKS).bit_length(), _MIN_BLOCK_BYTES), _MAX_BLOCK_BYTES)


def plan_blocks(
    files: list[CorpusFile], column: str | None, encoding: str | None, block_bytes: int | None = None
) -> list[Block]:
    """Look at the start of each file, so that a wrong column or encoding is reported before any work is done."""
    block_bytes = block_bytes or choose_block_bytes(files)
    blocks = []
    for file in files:
        if file.kind == "whole":
            blocks.append(Block(replace(file, encoding=encoding or "utf-8"), size=file.size))
        elif file.kind in ("parquet", "arrow"):
            blocks += _plan_columnar(file, column, block_bytes)
        else:
            blocks += _plan_textual(file.with_encoding(encoding), column, block_bytes)
    return blocks


def _plan_textual(file: CorpusFile, column: str | None, block_bytes: int) -> list[Block]:
    if file.kind in ("csv", "tsv"):
        # A quoted cell can hold line breaks, so there is no telling where a row starts without reading up to it.
        table = CsvLayout.detect(file, column)
        return [] if table is None else [Block(file, layout=table, size=file.size)]
    layout = JsonLayout.detect(file, column) if file.kind == "json" else None
    if layout is None and file.file_format is None:
        with open_text(file) as reader:
            if _JSON_RECORD.match(head := reader.read(80)):
                reader.fail(1, f"{head!r} may be JSON or text. Pass --file_format json or --file_format text.")
    is_by_line = DOWNLOADS[file.kind].is_by_line if file.kind in DOWNLOADS else file.kind != "paragraphs"
    if file.is_compressed or file.encoding != "utf-8" or not (layout.one_record_a_line if layout else is_by_line):
        return [Block(file, layout=layout, size=file.size)]
    return [Block(file, span, layout, size=span[1] - span[0]) for span in _spans(file.size, block_bytes)]


def _plan_columnar(file: CorpusFile, column: str | None, block_bytes: int) -> list[Block]:
    import pyarrow.parquet as pq

    if file.is_compressed:
        raise ValueError(f"Unpack {file} first: Parquet and Arrow files are not read from start to end.")
    with file.open() as stream:
        if file.kind == "parquet":
            table = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            schema, spans = table.schema_arrow, _spans(table.num_row_groups, 1)
            rows = [table.metadata.row_group(start).num_rows for start, _ in spans]
            head = next(table.iter_batches(SAMPLED_RECORDS), None)
        else:
            head = table = open_arrow(file, stream)
            schema, spans = table.schema, _spans(len(table), max(1, len(table) * block_bytes // file.size))
            rows = [end - start for start, end in spans]
        column = choose_table_field(schema, head[:SAMPLED_RECORDS].to_pylist() if head else [], column, str(file))
    row_bytes = file.size / max(sum(rows), 1)
    return [Block(file, span, column=column, size=count * row_bytes) for span, count in zip(spans, rows)]


def _spans(size: int, step: int) -> list[tuple[int, int]]:
    return [(start, min(start + step, size)) for start in range(0, size, step)]


def open_arrow(file: CorpusFile, stream: IO[bytes]) -> Any:
    import pyarrow as pa

    open_table = pa.ipc.open_file if stream.read(6) == b"ARROW1" else pa.ipc.open_stream
    return open_table(pa.memory_map(file.path)).read_all()


def _paragraphs(reader: TextReader) -> Iterator[str]:
    """Blank lines set them apart. Their own lines are joined by a space, except in scripts that have none."""

    def joined(lines: Iterator[str]) -> Iterator[str]:
        before = " "
        for line in lines:
            text = line.lstrip() if before.endswith("\n") else line
            is_unspaced = all(map(_UNSPACED.match, (before.rstrip()[-1:], text[:1])))
            yield " " if before.endswith("\n") and not is_unspaced else ""
            yield text.rstrip() if text.endswith("\n") else text
            before = line

    lines = (line.lstrip("\ufeff") for line in iter(lambda: reader.readline(MAX_DOCUMENT_CHARACTERS), ""))
    for _, paragraph in groupby(lines, lambda line: not line.strip()):
        yield from cut_document(joined(paragraph))


def _whole_file(file: CorpusFile, reading: ReadState) -> Iterator[str]:
    """The text with all its layout. A folder of code also holds files that are no text, and these are counted."""
    try:
        with open_text(file.with_encoding(file.encoding), reading=reading) as reader:
            is_empty = True
            while text := reader.read(MAX_FILE_DOCUMENT_CHARACTERS):
                text += "" if text.endswith("\n") else reader.readline(MAX_DOCUMENT_CHARACTERS)
                if text.strip():
                    is_empty = False
                    yield text
            reading.skipped["empty file(s)"] += is_empty
    except ValueError:
        reading.skipped[f"file(s) that are damaged or not {file.encoding} text (see --encoding)"] += 1
