"""Read the text column of CSV and TSV files, as programs and spreadsheets write them."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice

from .documents import MAX_RECORD_CHARACTERS
from .fields import SEARCHED_RECORDS, TEXT_FLAG, choose_text_column, find_column
from .reading import CorpusFile, TextReader, open_text


_MAX_HEADER_LINE = 20
# With one column there is nothing to separate, and a comma in an unquoted cell is part of its text.
_NO_DELIMITER = "\x1f"
_PLAIN = "--quoted_cells false if quotes are part of the text"
_NUMBER = re.compile(r"[-+\d\s.,:/eE%]*")
_NAME = re.compile(r"[^\W\d][\w-]{0,30}( [\w-]{1,30})?")
_NAME_OF_TEXT = re.compile(r"(?i:content|body|sentence|document|review|comment|message|tweet)s?|[a-z]+_[a-z_]+")


@dataclass(frozen=True)
class CsvLayout:
    """How a table is laid out: its header is on `header_line`, or 0, and the text is in the cell numbered `column`."""

    delimiter: str
    header_line: int
    header: tuple[str, ...]
    column: int

    @classmethod
    def detect(cls, file: CorpusFile, requested: str | None, flag: str = TEXT_FLAG) -> "CsvLayout | None":
        """Find the delimiter and the header. A file without any row gives `None`."""
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
        with open_text(file) as reader:
            lines = list(islice(reader.records(), (file.header_row or 0) + 100))
        if not "".join(lines).strip():
            return None
        if file.header_row and not "".join(lines[file.header_row - 1 : file.header_row]).strip(",;|\t \n"):
            raise ValueError(f"{file} has nothing on line {file.header_row}. Correct --header_row.")
        line, delimiter, header, is_sure = _find_header(lines, file.header_row, requested)
        header = next(csv.reader(lines[line - 1 :], delimiter=delimiter, skipinitialspace=True), header)
        delimiter = delimiter if len(header) > 1 else _NO_DELIMITER
        if file.header_row == 0:
            line, header = 0, [str(index + 1) for index in range(len(header))]
        elif not (is_sure or file.header_row or requested):
            raise ValueError(
                f"{file}, line {line}: cannot tell whether {[cell[:60] for cell in header[:50]]} is the header. Pass "
                "--header_row with the header's line, or with 0 if there is none, or else --text_column_name."
            )
        body = [row for row in csv.reader(lines[line:], delimiter=delimiter) if len(row) == len(header)]
        if not (requested or find_column(header, "text")) and not all(map(any, zip(*body))):
            # In a sorted export, the text may be missing from the first rows.
            with open_text(file) as reader:
                rows = csv.reader(islice(reader.records(), line, SEARCHED_RECORDS), delimiter=delimiter)
                body = [row for row in rows if len(row) == len(header)]
        textual = [name for name, *cells in zip(header, *body) if not all(map(_NUMBER.fullmatch, cells))]
        textual += [name for name in header if len(header) == 1 or find_column([name], requested or "text")]
        column = choose_text_column(header, list(dict.fromkeys(textual)), requested, str(file), flag)
        return cls(delimiter, line, tuple(header), header.index(column))

    def read(self, reader: TextReader) -> Iterator[str]:
        lines, header = reader.records(), list(self.header)
        above = list(islice(lines, self.header_line))[:-1]
        reader.skipped["line(s) above the header"] += sum(bool(line.strip(f" \n{self.delimiter}")) for line in above)
        for line, row in self._rows(lines, reader):
            if row == header and len(header) > 1 and self.header_line:
                reader.skipped["repeated header(s)"] += 1
            elif len(row) >= len(header) and not any(row[len(header) :]):
                yield row[self.column]
            elif any(map(str.strip, row)):
                fix = f"Put double quotes around text that holds {self.delimiter!r} or a line break"
                reader.fail(line, f"{len(row)} cell(s) where the header has {len(header)}. {fix}, or pass {_PLAIN}.")

    def _rows(self, lines: Iterator[str], reader: TextReader) -> Iterator[tuple[int, list[str]]]:
        """Each row, with the number of its first line."""
        line, quoted, held = self.header_line + 1, reader.file.quoted_cells, list[str]()
        # Many TSV files quote nothing, which shows at the first quote that does not pair up.
        may_be_plain = quoted is None and reader.file.kind == "tsv"
        noted = (held.append(text) or text for text in lines)  # type: ignore[func-returns-value]
        try:
            options = {"delimiter": self.delimiter, "strict": True, "skipinitialspace": True}
            for row in csv.reader(noted, **options) if quoted is not False else ():  # type: ignore[arg-type]
                if may_be_plain and held[1:] and {text.count(self.delimiter) or -1 for text in held} == {len(row) - 1}:
                    reader.fail(
                        line, f"these {len(held)} lines may be one row. Pass --quoted_cells true, or {_PLAIN}."
                    )
                yield line, row
                line += len(held)
                held.clear()
        except csv.Error as error:
            if not may_be_plain:
                fix = "Put double quotes around the whole cell and double each quote inside it"
                reader.fail(line, f"the quotes in this row do not pair up ({error}). {fix}, or pass {_PLAIN}.")
        plain = csv.reader(chain(held, lines), delimiter=self.delimiter, quoting=csv.QUOTE_NONE)
        yield from enumerate(plain, line)


def _are_names(cells: list[str]) -> bool:
    """Only the first may be empty, as pandas leaves that of its index."""
    return len(cells) > 1 and all(map(_NAME.fullmatch, cells if cells[0] else cells[1:]))


def _find_header(lines: list[str], given: int | None, requested: str | None) -> tuple[int, str, list[str], bool]:
    """The line of the header, its delimiter and its cells, and whether it cannot be a row of data."""
    numbers = [given] if given else range(1, _MAX_HEADER_LINE + 1)
    filled = [number for number in numbers if "".join(lines[number - 1 : number]).strip(",;|\t \n")] or [1]
    # Line by line, and the reading with the most cells first.
    readings = [(n, each, next(csv.reader(lines[n - 1 : n], delimiter=each))) for n in filled for each in "\t,;|"]
    readings.sort(key=lambda reading: (reading[0], -len(reading[2])))
    for line, delimiter, cells in readings if given != 0 else ():
        # A title may be the column's name too, and so may a value under the real header.
        is_title = any(n == line + 1 and len(row) > len(cells) and _has(row, requested) for n, _, row in readings)
        is_value = any(n < line and len(row) == len(cells) and _are_names(row) for n, _, row in readings)
        if _has(cells, requested) and not is_title and (requested or not is_value):
            return line, delimiter, cells, not cells[0].isdigit()
    for line, delimiter, cells in readings:
        is_title = any(n == line + 1 and _are_names(row) for n, _, row in readings)
        if _NAME_OF_TEXT.fullmatch("".join(cells[:1]).strip()) and not any(cells[1:]) and not is_title:
            return line, delimiter, cells, True
        below = next(filter(None, csv.reader(lines[line:], delimiter=delimiter)), [])
        if len(below) == len(cells) and any(cells[1:]):
            # Only a header has a name, or nothing, above a number.
            names = [cell for cell, value in zip(cells, below) if value and _NUMBER.fullmatch(value)]
            return line, delimiter, cells, bool(names) and not any(map(_NUMBER.fullmatch, filter(None, names)))
    return filled[0], _NO_DELIMITER, next(csv.reader(lines[filled[0] - 1 :], delimiter=_NO_DELIMITER)), False


def _has(cells: list[str], requested: str | None) -> bool:
    return any(find_column([cell.strip(' "')], requested or "text") for cell in cells)
