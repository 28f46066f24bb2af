"""Divide corpus files into blocks that can be read independently, and read the documents in them."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import IO, Any

from .csv_reader import CsvLayout
from .documents import MAX_DOCUMENT_CHARACTERS, choose_text_column, cut_document, to_documents
from .files import FORMATS, CorpusFile, TextReader, open_text
from .json_reader import JsonLayout


# A block is one shard of a stream. Small corpora get small blocks, so that every worker and rank has some. Large ones
# get blocks that a resumed run can skip into at once.
_WANTED_BLOCKS = 256
_MIN_BLOCK_BYTES = 2**12
_MAX_BLOCK_BYTES = 2**23


@dataclass(frozen=True)
class Block:
    """A whole file, or its `span` of bytes (text, JSON Lines), row groups (Parquet) or rows (Arrow)."""

    file: CorpusFile
    span: tuple[int, int] | None = None
    layout: JsonLayout | CsvLayout | None = None
    column: str | None = None

    def documents(self) -> Iterator[str]:
        if self.column is not None:
            for cell in self._column_cells():
                yield from to_documents(cell)
            return
        with open_text(self.file, self.span) as reader:
            if self.layout is None:
                yield from _line_documents(reader)
            else:
                for cell in self.layout.read(reader):
                    yield from to_documents(cell)

    def _column_cells(self) -> Iterator[str | None]:
        import pyarrow.parquet as pq

        start, end = self.span or (0, 0)
        with self.file.open() as stream:
            if FORMATS[self.file.suffix] == "parquet":
                table = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
                batches = table.iter_batches(256, range(start, end), [self.column], use_threads=False)
            else:
                batches = (
                    _open_arrow(self.file, stream).select([self.column]).slice(start, end - start).to_batches(256)
                )
            for batch in batches:
                yield from batch.column(0).to_pylist()


def is_string_type(arrow_type: Any) -> bool:
    import pyarrow as pa

    if pa.types.is_dictionary(arrow_type):
        arrow_type = arrow_type.value_type
    return arrow_type in (pa.string(), pa.large_string(), pa.string_view())


def choose_schema_column(schema: Any, requested: str | None, source: str) -> str:
    textual = [field.name for field in schema if is_string_type(field.type)]
    return choose_text_column(schema.names, textual, requested, source)


def plan_blocks(files: list[CorpusFile], column: str | None, encoding: str | None) -> list[Block]:
    """Look at the start of each file, so that a wrong column or encoding is reported before any work is done."""
    total = sum(os.path.getsize(path) for path in {file.path for file in files})
    # A power of two, so that repairing a line does not move every block's boundary.
    block_bytes = min(max(2 ** (total // _WANTED_BLOCKS).bit_length(), _MIN_BLOCK_BYTES), _MAX_BLOCK_BYTES)
    blocks = []
    for file in files:
        if FORMATS.get(file.suffix) in ("parquet", "arrow"):
            blocks += _plan_columnar(file, column, block_bytes)
        else:
            blocks += _plan_textual(file.with_encoding(encoding), column, block_bytes)
    return blocks


def _plan_textual(file: CorpusFile, column: str | None, block_bytes: int) -> list[Block]:
    kind = FORMATS.get(file.suffix, "text")
    if kind in ("csv", "tsv"):
        # A quoted cell can hold line breaks, so there is no telling where a row starts without reading up to it.
        table = CsvLayout.detect(file, column)
        return [] if table is None else [Block(file, layout=table)]
    layout = JsonLayout.detect(file, column) if kind == "json" else None
    if file.is_compressed or file.encoding != "utf-8" or (layout is not None and not layout.one_record_a_line):
        return [Block(file, layout=layout)]
    return [Block(file, span, layout) for span in _spans(os.path.getsize(file.path), block_bytes)]


def _plan_columnar(file: CorpusFile, column: str | None, block_bytes: int) -> list[Block]:
    import pyarrow.parquet as pq

    if file.is_compressed:
        raise ValueError(f"Unpack {file} first: Parquet and Arrow files are not read from start to end.")
    with file.open() as stream:
        if FORMATS[file.suffix] == "parquet":
            table = pq.ParquetFile(stream)
            schema, spans = table.schema_arrow, _spans(table.num_row_groups, 1)
        else:
            table = _open_arrow(file, stream)
            rows = max(1, len(table) * block_bytes // os.path.getsize(file.path))
            schema, spans = table.schema, _spans(len(table), rows)
    column = choose_schema_column(schema, column, str(file))
    return [Block(file, span, column=column) for span in spans]


def _spans(size: int, step: int) -> list[tuple[int, int]]:
    return [(start, min(start + step, size)) for start in range(0, size, step)]


def _open_arrow(file: CorpusFile, stream: IO[bytes]) -> Any:
    import pyarrow as pa

    open_table = pa.ipc.open_file if stream.read(6) == b"ARROW1" else pa.ipc.open_stream
    return open_table(pa.memory_map(file.path)).read_all()


def _line_documents(reader: TextReader) -> Iterator[str]:
    def rest_of_line() -> Iterator[str]:
        while fragment := reader.readline(MAX_DOCUMENT_CHARACTERS):
            yield fragment
            if fragment.endswith("\n"):
                return

    while line := reader.readline(MAX_DOCUMENT_CHARACTERS):
        if line.endswith("\n"):
            yield from to_documents(line)
        else:
            yield from cut_document(chain([line.lstrip("\ufeff")], rest_of_line()))
