"""Read the text in JSON Lines and JSON files."""

import json
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from .documents import MAX_JSON_CHARACTERS, MAX_RECORD_CHARACTERS
from .fields import choose_field, field_values, find_column, sample_records
from .reading import CorpusFile, TextReader, open_text


_SPACE = re.compile(r"\s*")
_SURROGATE = re.compile("[\ud800-\udfff]")
_RECORD = re.compile(r'\s*(\{.*\}|".*"|null)\s*')
_DECODER = json.JSONDecoder()


@dataclass(frozen=True)
class JsonLayout:
    """How a JSON file is laid out. `column` is `None` for bare strings, and `known_columns` were seen beside it."""

    one_record_a_line: bool
    column: str | None
    known_columns: frozenset[str]

    @classmethod
    def detect(cls, file: CorpusFile, requested: str | None) -> "JsonLayout":
        by_line = has_a_record_a_line(file)
        with open_text(file) as reader:
            sample = sample_records((record for _, record in json_records(reader, by_line)), requested)
        if not (records := [record for record in sample if isinstance(record, dict)]):
            return cls(by_line, None, frozenset())
        column = choose_field(records, requested, str(file))
        holders = [record for record in records if find_column(record, column) or "." in column]
        return cls(by_line, column, frozenset(name for record in holders for name in record))

    def read(self, reader: TextReader) -> Iterator[str | None]:
        column = self.column or "text"
        for line, record in json_records(reader, self.one_record_a_line):
            is_object = isinstance(record, dict)
            # Some writers leave null fields out. But text under a new name would be lost.
            if is_object and not find_column(record, column) and not record.keys() <= self.known_columns:
                if "." not in column and any(
                    isinstance(record[name], str) for name in record.keys() - self.known_columns
                ):
                    reader.fail(line, f"this record has no {column!r}, only {list(record)}. Use one field throughout.")
            for text in field_values(record, column) if is_object else [record]:
                if not isinstance(text, str) and text is not None and text == text:  # pandas can write NaN for null
                    reader.fail(line, f"expected a string but found {json.dumps(text)[:60]}. Quote it or remove it.")
                if isinstance(text, str) and not text.isascii() and (half := _SURROGATE.search(text)):
                    reader.fail(line, f"{half[0]!a} is half of a surrogate pair. Remove or complete it.")
                yield text if isinstance(text, str) else None


def has_a_record_a_line(file: CorpusFile) -> bool:
    """The suffix does not tell: C4, for one, keeps JSON Lines in `.json` files."""
    with open_text(file) as reader:
        lines = filter(str.strip, iter(lambda: reader.readline(MAX_RECORD_CHARACTERS), ""))
        first, second = next(lines, ""), next(lines, "")
    is_cut = len(first) == MAX_RECORD_CHARACTERS
    by_line = file.suffix != ".json" if is_cut else bool(second and _RECORD.fullmatch(first))
    if not by_line and (file.is_compressed or file.size > MAX_JSON_CHARACTERS):
        _require_within_limit(file)
    return by_line


def _require_within_limit(file: CorpusFile) -> None:
    """It is counted a little at a time, since parsing takes several times its size in memory."""
    with open_text(file) as reader:
        sizes = accumulate(map(len, iter(lambda: reader.read(2**20), "")))
        if any(size > MAX_JSON_CHARACTERS for size in sizes):
            reader.fail(
                1, f"this JSON is longer than the limit of {MAX_JSON_CHARACTERS:,} characters. Use JSON Lines."
            )


def json_records(reader: TextReader, by_line: bool) -> Iterator[tuple[int, Any]]:
    """Top-level values and the items of top-level arrays, each with the line on which that value starts."""
    for line, text in enumerate(reader.records() if by_line else [reader.read(MAX_JSON_CHARACTERS)], 1):
        start = 0
        while (position := _SPACE.match(text, start).end()) < len(text):  # type: ignore[union-attr]
            try:
                value, end = _DECODER.raw_decode(text, position)
            except json.JSONDecodeError as error:
                place = line if by_line else error.lineno
                reader.fail(
                    place, f"invalid JSON at column {error.colno} ({error.msg}). Repair or remove this record."
                )
            except RecursionError:
                reader.fail(line, f"this JSON is nested beyond the limit of about {sys.getrecursionlimit():,} levels.")
            line += text.count("\n", start, position)
            yield from ((line, record) for record in (value if isinstance(value, list) and not by_line else [value]))
            line, start = line + text.count("\n", position, end), end
