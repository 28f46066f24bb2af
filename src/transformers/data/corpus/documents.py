"""What counts as a document, whichever format the text came in."""

import re
from collections.abc import Iterable, Iterator


# Longer documents are cut, so that no later stage has to hold a whole book, or a whole file without line breaks.
MAX_DOCUMENT_CHARACTERS = 2**16
MAX_FILE_DOCUMENT_CHARACTERS = 2**20
# A line of JSON Lines, a CSV row and any other JSON file have to be parsed whole, so longer ones are refused.
MAX_RECORD_CHARACTERS = 2**25
MAX_JSON_CHARACTERS = 2**30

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


def to_documents(text: str | None, keep_indentation: bool = False) -> Iterable[str]:
    """The documents in one line or cell: none if it is null or blank, and several if it is very long."""
    if not text:
        return ()
    if "\r" in text:
        text = _LINE_END.sub("\n", text)
    text = text.lstrip("\ufeff").rstrip()
    body = text.lstrip()
    if len(body) > MAX_DOCUMENT_CHARACTERS:
        return cut_document([body])
    indentation = text[: len(text) - len(body)].rpartition("\n")[2] if keep_indentation else ""
    return (indentation + body,) if body else ()


def hashed_bytes(document: str) -> bytes:
    """What a document is known by. A line is the same with and without its indentation."""
    return (document if "\n" in document else document.lstrip()).encode()


def looks_like_code(text: str) -> bool:
    """Whether many lines are indented, and many end as statements do. Prose may have either, but not both."""
    lines = [line.rstrip() for line in text.splitlines() if line.strip()]
    indented = sum(line.startswith(("  ", "\t")) for line in lines)
    return min(indented, sum(line[-1] in ":;{}()[]" for line in lines)) > len(lines) / 8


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
