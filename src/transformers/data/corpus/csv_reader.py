"""Read the text column of CSV and TSV files, as programs and spreadsheets write them."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from .documents import MAX_RECORD_CHARACTERS, choose_text_column, find_column
from .files import CorpusFile, TextReader, open_text


_SAMPLED_ROWS = 100
_MAX_TITLE_ROWS = 10
# With one column there is nothing to separate, and a comma in an unquoted cell is part of its text.
_NO_DELIMITER = "\x1f"
_NUMBER = re.compile(r"[-+\d\s.,:/eE%]*")
_COLUMN_NAME = re.compile(r"[^\W\d][\w-]{0,30}( [\w-]{1,30})?")


@dataclass(frozen=True)
class CsvLayout:
    """How a table is laid out: its header is on `header_line`, and the text is in the cell numbered `column`."""

    delimiter: str
    header_line: int
    header: tuple[str, ...]
    column: int

    @classmethod
    def detect(cls, file: CorpusFile, requested: str | None) -> "CsvLayout | None":
        """Find the delimiter and the header. A file without any row gives `None`."""
        samples = {}
        for delimiter in "\t,;|" if file.suffix == ".tsv" else ",;\t|":
            with open_text(file) as reader:
                # A wrong delimiter makes good quoting look broken, so nothing is reported until the real read.
                samples[delimiter] = list(islice(_rows(reader, delimiter, strict=False), _SAMPLED_ROWS))
        candidates = [
            (delimiter, rows[index:])
            for delimiter, rows in samples.items()
            if (index := _find_header([row for _, row in rows], requested or "text")) is not None
        ]
        named = bool(candidates)
        if named:
            delimiter, rows = min(candidates, key=lambda candidate: _rank_table(candidate[1]))
        elif any(samples.values()):
            delimiter, rows = _guess_table(samples)
        else:
            return None

        line, header = rows[0]
        body = [row for _, row in rows[1:] if len(row) == len(header)]
        textual = [
            name
            for index, name in enumerate(header)
            if len(header) == 1
            or find_column([name], requested or "text")
            or not all(_NUMBER.fullmatch(row[index]) for row in body)
        ]
        column = choose_text_column(header, textual, requested, str(file))
        if not named and not _are_names([column]):
            raise ValueError(
                f"{file}, line {line}: {column[:60]!r} does not look like the name of a column. Add a header row with "
                "`text` above the text, or confirm this name with --text_column_name."
            )
        if len(header) == 1:
            delimiter = _NO_DELIMITER
        return cls(delimiter, line, tuple(header), header.index(column))

    def read(self, reader: TextReader) -> Iterator[str]:
        while reader.lines_read < self.header_line - 1 and reader.readline(MAX_RECORD_CHARACTERS):
            pass
        header = list(self.header)
        for line, row in islice(_rows(reader, self.delimiter, strict=True), 1, None):
            if len(row) != len(header) and (len(row) < len(header) or any(row[len(header) :])):
                reader.fail(
                    line,
                    f"{len(row)} cell(s) where the header has {len(header)}. Put double quotes around text that holds "
                    f"{self.delimiter!r} or a line break, or remove this row.",
                )
            # Files that were joined end to end repeat their header.
            if row != header or len(header) == 1:
                yield row[self.column]


def _are_names(cells: list[str]) -> bool:
    return all(_COLUMN_NAME.fullmatch(cell.strip()) for cell in cells)


def _find_header(rows: list[list[str]], name: str) -> int | None:
    """The index of the row that names the column, if only titles and notes stand above it."""
    for index, row in enumerate(rows[:_MAX_TITLE_ROWS]):
        if any(find_column([cell], name) for cell in row):
            below = rows[index + 1] if index + 1 < len(rows) else []
            is_title = len(below) > len(row) and find_column(below, name) is not None
            # In `1,text,Hello` under `id,type,content`, the name is just a value.
            is_data = not _are_names(row) and any(len(up) == len(row) and _are_names(up) for up in rows[:index])
            if not is_title and not is_data:
                return index
    return None


def _rank_table(rows: list[tuple[int, list[str]]]) -> tuple[bool, int, int]:
    """Lowest for the best reading: a regular table of several columns, then the earliest header, then the widest."""
    line, header = rows[0]
    is_regular = len(header) > 1 and {len(row) for _, row in rows[1:]} == {len(header)}
    return not is_regular, line, -len(header)


def _guess_table(samples: dict[str, list[tuple[int, list[str]]]]) -> tuple[str, list[tuple[int, list[str]]]]:
    """Without a known column name, take the delimiter under which most rows are as wide as the header."""
    tables = []
    for delimiter, rows in samples.items():
        for index, (_, header) in enumerate(rows[:_MAX_TITLE_ROWS]):
            filled = [cell.strip() for cell in header if cell.strip()]
            # pandas leaves the name of its index empty.
            if len(filled) > 1 or (len(header) == 2 and not header[0]):
                regular = sum(len(row) == len(header) for _, row in rows[index:])
                if index == 0 or _are_names(filled):
                    tables.append((regular / len(rows), delimiter, rows[index:]))
                break
    share, delimiter, rows = max(tables, key=lambda table: table[0], default=(0, "", []))
    if share >= 0.5:
        return delimiter, rows
    delimiter, rows = next(item for item in samples.items() if item[1])
    return delimiter, rows


def _rows(reader: TextReader, delimiter: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with the number of its first line."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    line = reader.lines_read + 1
    row_lines: list[str] = []
    unread: deque[str] = deque()

    def next_line() -> str:
        text = unread.popleft() if unread else reader.readline(MAX_RECORD_CHARACTERS + 1)
        if len(text) > MAX_RECORD_CHARACTERS:
            reader.fail(
                line,
                f"this row is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters. Split it, or save the "
                "text as a .txt file, whose lines may have any length.",
            )
        if text:
            row_lines.append(text)
        return text if len(row_lines) > 1 else text.removeprefix("\ufeff")

    def parse() -> Iterator[list[str]]:
        return csv.reader(iter(next_line, ""), delimiter=delimiter, strict=True, skipinitialspace=True)

    parser = parse()
    while True:
        try:
            row = next(parser, None)
        except csv.Error as error:
            if strict and reader.file.suffix != ".tsv":
                reader.fail(
                    line,
                    f"the quotes in this row do not pair up ({error}). Put double quotes around the whole cell, and "
                    "double each quote inside it.",
                )
            # Many TSV files quote nothing, so a quote that does not pair up is part of the text.
            unread.extendleft(reversed(row_lines[1:]))
            del row_lines[1:]
            row, parser = row_lines[0].rstrip("\n").split(delimiter), parse()
        if row is None:
            return
        if any(map(str.strip, row)):
            yield line, row
        line += len(row_lines)
        row_lines.clear()
