"""What counts as a document, whichever format the text came in."""

import re
from collections.abc import Iterable, Iterator, Sequence


# Longer documents are cut, so that no later stage has to hold a whole book, or a whole file without line breaks.
MAX_DOCUMENT_CHARACTERS = 2**16
# A JSON record or a CSV row has to be parsed whole, so longer ones are refused.
MAX_RECORD_CHARACTERS = 2**25

_LINE_END = re.compile(r"\r+\n?")


def cut_document(fragments: Iterable[str], limit: int = MAX_DOCUMENT_CHARACTERS) -> Iterator[str]:
    """Join `fragments` and cut the text between words into stripped, non-empty parts of at most `limit` characters."""
    rest = ""
    for fragment in fragments:
        for start in range(0, len(fragment), limit):
            rest = (rest + fragment[start : start + limit]).lstrip()
            while len(rest) > limit:
                cut = max(rest.rfind(space, 0, limit + 1) for space in " \n\t")
                cut = cut if cut > 0 else limit
                yield rest[:cut].rstrip()
                rest = rest[cut:].lstrip()
    if rest:
        yield rest.rstrip()


def to_documents(text: str | None) -> Iterable[str]:
    """The documents in one line or cell: none if it is null or blank, and several if it is very long."""
    if not text:
        return ()
    if "\r" in text:
        text = _LINE_END.sub("\n", text)
    text = text.lstrip("\ufeff").strip()
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        return cut_document([text])
    return (text,) if text else ()


def find_column(columns: Iterable[str], name: str) -> str | None:
    """The column called `name`, or else the only one that differs from it just by case or surrounding spaces."""
    columns = list(columns)
    if name in columns:
        return name
    matches = [column for column in columns if column.strip().casefold() == name.strip().casefold()]
    return matches[0] if len(matches) == 1 else None


def choose_text_column(columns: Sequence[str], textual: Sequence[str], requested: str | None, source: str) -> str:
    """Pick the column to read among `columns`, of which those in `textual` hold strings. `source` is for messages."""
    column = find_column(columns, requested or "text")
    if column is None and requested is None and len(textual) == 1:
        column = textual[0]
    if column is not None and column in textual:
        if list(columns).count(column) > 1:
            raise ValueError(f"{source} has several columns named {column!r}. Rename all but one.")
        return column

    if column is not None:
        problem = f"The column {column!r} of {source} does not hold strings."
    elif requested is not None:
        problem = f"{source} has no column {requested!r}."
    else:
        problem = f"Cannot tell which column of {source} holds the text."
    listing = ", ".join(repr(name[:60]) for name in columns[:50])
    raise ValueError(f"{problem} Its columns are: {listing}. Name the right one with --text_column_name.")


def batch_documents(documents: Iterable[str], characters: int) -> Iterator[list[str]]:
    """Group documents into lists of about `characters` characters."""
    batch: list[str] = []
    size = 0
    for document in documents:
        batch.append(document)
        size += len(document)
        if size >= characters:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
