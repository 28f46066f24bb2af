"""Read the text in JSON Lines and JSON files, one record at a time."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NoReturn

from .documents import MAX_RECORD_CHARACTERS, choose_text_column, find_column
from .files import CorpusFile, TextReader, open_text


_SAMPLED_RECORDS = 100
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder()
_TOO_LONG = (
    f"a JSON record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters, or is never closed. Save the "
    "data as JSON Lines, with one shorter document on each line."
)


@dataclass(frozen=True)
class JsonLayout:
    """How a JSON file is laid out. `column` is `None` if its records are bare strings."""

    one_record_a_line: bool
    column: str | None
    known_columns: frozenset[str]

    @classmethod
    def detect(cls, file: CorpusFile, requested: str | None) -> "JsonLayout":
        # The suffix does not tell: C4, for one, keeps JSON Lines in `.json` files.
        with open_text(file) as reader:
            while (first := reader.readline(MAX_RECORD_CHARACTERS)).isspace():
                pass
        try:
            record = json.loads(first)
            by_line = not isinstance(record, list) and _unwrap(record, requested) is None
        except ValueError:
            by_line = False

        with open_text(file) as reader:
            records = _line_records(reader) if by_line else _document_records(reader, requested)
            types: dict[str, set[type]] = {}
            for _, record in islice(records, _SAMPLED_RECORDS):
                for name, value in record.items() if isinstance(record, dict) else ():
                    types.setdefault(name, set()).add(type(value))
        if not types:
            return cls(by_line, None, frozenset())
        named = find_column(types, requested or "text")
        textual = [name for name in types if str in types[name] or (name == named and types[name] == {type(None)})]
        return cls(by_line, choose_text_column(list(types), textual, requested, str(file)), frozenset(types))

    def read(self, reader: TextReader) -> Iterator[str]:
        for line, record in (
            _line_records(reader) if self.one_record_a_line else _document_records(reader, self.column)
        ):
            text = self._cell(record, reader, line) if isinstance(record, dict) else record
            if text is None or text != text:  # pandas can write a missing value as NaN
                continue
            if not isinstance(text, str):
                reader.fail(
                    line, f"expected a string but found {json.dumps(text)[:60]}. Quote it or remove the record."
                )
            if not text.isascii():
                try:
                    text.encode()
                except UnicodeEncodeError as error:
                    reader.fail(line, f"{text[error.start]!a} is half of a surrogate pair. Remove or complete it.")
            yield text

    def _cell(self, record: dict[str, Any], reader: TextReader, line: int) -> Any:
        if self.column in record:
            return record[self.column]
        if (column := find_column(record, self.column or "text")) is not None:
            return record[column]
        # Some writers leave null fields out. But text under a new name would be lost in silence.
        if any(isinstance(record[name], str) for name in record.keys() - self.known_columns):
            reader.fail(
                line,
                f"this record has no {self.column or 'text'!r}, only {list(record)}. Use the same field in every record.",
            )
        return None


def _line_records(reader: TextReader) -> Iterator[tuple[int, Any]]:
    line = 0
    while text := reader.readline(MAX_RECORD_CHARACTERS + 1):
        line += 1
        if len(text) > MAX_RECORD_CHARACTERS:
            reader.fail(line, _TOO_LONG)
        if text := text.lstrip("\ufeff").strip():
            try:
                yield line, _DECODER.decode(text)
            except json.JSONDecodeError as error:
                reader.fail(line, f"invalid JSON at column {error.colno} ({error.msg}). Repair or remove this line.")


def _unwrap(value: Any, requested: str | None) -> Iterable[Any] | None:
    """The records of a whole table held in one object: `{"text": [...]}`, `{"text": {"0": ...}}` or `{"data": [...]}`."""
    if not isinstance(value, dict):
        return None
    if (column := find_column(value, requested or "text")) is not None:
        cells = value[column]
        if isinstance(cells, dict) and all(key.isdigit() for key in cells):
            cells = list(cells.values())
        return ({column: cell} for cell in cells) if isinstance(cells, list) else None
    tables = [
        rows
        for rows in value.values()
        if isinstance(rows, list) and rows and isinstance(rows[0], dict) and find_column(rows[0], requested or "text")
    ]
    return tables[0] if len(tables) == 1 else None


def _document_records(reader: TextReader, requested: str | None) -> Iterator[tuple[int, Any]]:
    """The items of top-level arrays, and other top-level values, without holding a whole array in memory."""
    scanner = _Scanner(reader)
    while character := scanner.peek():
        if character != "[":
            line, value = scanner.value()
            records = _unwrap(value, requested)
            yield from ((line, record) for record in ([value] if records is None else records))
            continue
        scanner.skip()
        while scanner.peek() != "]":
            yield scanner.value()
            if scanner.peek() == ",":
                scanner.skip()
            elif scanner.peek() != "]":
                scanner.fail("Expecting ',' or ']'", scanner.position)
        scanner.skip()


class _Scanner:
    """A sliding window over a JSON document."""

    def __init__(self, reader: TextReader) -> None:
        self.reader = reader
        self.window = ""
        self.position = 0
        self.line = 1

    def peek(self) -> str:
        """The next character that is not a space, or `""` at the end of the file."""
        while True:
            self._advance(_SPACE.match(self.window, self.position).end())  # type: ignore[union-attr]
            if self.position < len(self.window) or not self._grow():
                return self.window[self.position : self.position + 1]

    def skip(self) -> None:
        self._advance(self.position + 1)

    def value(self) -> tuple[int, Any]:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self.window, self.position)
            except json.JSONDecodeError as error:
                # A value that the window cuts off fails in an open string, or within a few characters of the edge.
                cut_off = error.msg.startswith("Unterminated") or len(self.window) - error.pos < 16
                if not cut_off or not self._grow():
                    self.fail(error.msg, error.pos)
            else:
                line = self.line
                self._advance(end)
                return line, value

    def fail(self, problem: str, position: int) -> NoReturn:
        near = self.window[max(0, position - 20) : position + 20]
        self.reader.fail(
            self.line + self.window.count("\n", self.position, position),
            f"invalid JSON near {near!r} ({problem}). Repair or remove this record.",
        )

    def _advance(self, position: int) -> None:
        self.line += self.window.count("\n", self.position, position)
        self.position = position

    def _grow(self) -> bool:
        pending = len(self.window) - self.position
        if pending > MAX_RECORD_CHARACTERS:
            self.reader.fail(self.line, _TOO_LONG)
        more = self.reader.read(min(max(pending, 2**16), MAX_RECORD_CHARACTERS + 1 - pending))
        if more:
            self.window, self.position = self.window[self.position :] + more, 0
        return bool(more)
