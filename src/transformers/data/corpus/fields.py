"""Which field of a record holds the text. A field inside another is named by its path, such as `doc.text`."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any


SAMPLED_RECORDS = 100
# How far the first value of a field is looked for, if the text could be there.
SEARCHED_RECORDS = 10_000
TEXT_FLAG = "--text_column_name"
_MAX_DEPTH = 8


def find_column(columns: Iterable[str], name: str) -> str | None:
    """The column called `name`, or else the only one that differs from it just by case or surrounding spaces."""
    columns = list(columns)
    if name in columns:
        return name
    matches = [column for column in columns if column.strip().casefold() == name.strip().casefold()]
    return matches[0] if len(matches) == 1 else None


def choose_text_column(
    columns: Sequence[str], textual: Sequence[str], requested: str | None, where: str, flag: str = TEXT_FLAG
) -> str:
    """Pick the column to read among `columns`, of which those in `textual` hold strings. Errors say `where` they are."""
    column = find_column(columns, requested or "text")
    if column is None and requested is None and len(textual) == 1:
        column = textual[0]
    if column is not None and column in textual:
        if list(columns).count(column) > 1:
            raise ValueError(f"{where} has several columns named {column!r}. Rename all but one.")
        return column

    if column is not None:
        problem = f"The column {column!r} of {where} does not hold strings."
    elif requested is not None:
        problem = f"{where} has no column {requested!r}."
    else:
        problem = f"Cannot tell which column of {where} holds the text."
    listing = ", ".join(repr(name[:60]) for name in columns[:50])
    raise ValueError(f"{problem} Its columns are: {listing}. Name the right one with {flag}.")


def _items(value: Any) -> Iterable[Any]:
    """What a field holds: the items of a list, or of a pandas column such as `{"0": ...}`, or else the one value."""
    if isinstance(value, dict) and value and all(map(str.isdigit, value)):
        return value.values()
    return value if isinstance(value, list) else (value,)


def field_values(record: Any, field: str) -> Iterator[Any]:
    """The values of `field` in `record`, with `None` where it is missing."""
    root, _, rest = field.partition(".")
    if not isinstance(record, dict):
        yield None
    elif (name := field if field in record else find_column(record, field)) is not None:
        yield from _items(record[name])
    else:
        for item in _items(record.get(root)):
            yield from field_values(item, rest)


def _strings(record: dict[str, Any], depth: int = 0) -> Iterator[tuple[str, int]]:
    """The path and the length of the strings in `record`."""
    for name, value in record.items():
        for item in islice(_items(value), SAMPLED_RECORDS):
            if isinstance(item, str):
                yield name, len(item)
            elif isinstance(item, dict) and depth < _MAX_DEPTH:
                yield from ((f"{name}.{path}", length) for path, length in _strings(item, depth + 1))


def sample_records(records: Iterator[Any], requested: str | None) -> list[Any]:
    """The first ones. In a sorted export the text may be missing from those, so the first that has it comes too."""
    sample = list(islice(records, SAMPLED_RECORDS))
    objects = [record for record in sample if isinstance(record, dict)]
    names = {name for record in objects for name in record}
    if requested or find_column(names, "text"):
        return sample
    empty = {name for name in names if all(record.get(name) in (None, "") for record in objects)}
    for record in islice(records, SEARCHED_RECORDS if empty else 0):
        if isinstance(record, dict) and (found := {name for name in empty if record.get(name) not in (None, "")}):
            sample.append(record)
            empty -= found
    return sample


def choose_field(records: Sequence[dict[str, Any]], requested: str | None, where: str) -> str:
    """Pick the field to read, given the first `records`. Errors say `where` they are."""
    lengths: Counter[str] = Counter()
    for record in records:
        for path, length in _strings(record):
            lengths[path] += length
    columns = list(dict.fromkeys([*(name for record in records for name in record), *lengths]))
    if named := find_column(columns, requested or "text"):
        # A column that is null so far may still have text further down.
        is_null = all(record.get(named) is None or record[named] != record[named] for record in records)
        return choose_text_column(columns, [*lengths, *([named] if is_null else [])], requested, where)

    plain = [path for path in lengths if any(isinstance(record.get(path), str) for record in records)]
    inner = [path for path in lengths if find_column(path.split(".")[-1:], requested or "text")]
    # A file that is one record is a table in a wrapper, whose other strings only describe it.
    is_wrapped = len(records) == 1 and all(lengths[path] < lengths[each] for path in plain for each in inner)
    if len(inner) == 1 and (requested or is_wrapped or not plain):
        return inner[0]
    is_clear = len(plain) == 1 and not inner and lengths[plain[0]] == max(lengths.values())
    return choose_text_column(columns, plain if is_clear else list(lengths), requested, where)
