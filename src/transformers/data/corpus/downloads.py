"""The layouts of well-known downloads. One is used only if `--file_format` names it, and is otherwise only noticed."""

import html
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from .documents import to_documents
from .reading import CorpusFile, TextReader


_NUMBERED = re.compile(r"(\d+)\t(.*)", re.DOTALL)
_SENTENCES = re.compile(r".*[-_]sentences\.txt")
_MOSES = re.compile(r".+\.([a-z_]+)-([a-z_]+)\.([a-z_]+)")


@dataclass(frozen=True)
class Download:
    """
    Attributes:
        title (`str`): What a message calls it.
        field (`str`): What its documents are.
        select (`Callable`): Of a source's files, those that hold text, given any `--text_column_name`.
        read (`Callable`): The documents of one.
        is_in (`Callable`): Whether a source's files, and some of their lines, are plainly of this layout.
        is_by_line (`bool`): Whether reading can start at any line.
    """

    title: str
    field: str
    select: Callable[[list[CorpusFile], str | None], list[CorpusFile]]
    read: Callable[[TextReader], Iterator[str]]
    is_in: Callable[[Sequence[CorpusFile], list[str]], bool]
    is_by_line: bool = True


def _wiki_files(files: list[CorpusFile], _: str | None) -> list[CorpusFile]:
    def starts_with_a_tag(file: CorpusFile) -> bool:
        with file.open() as stream:
            return b"<doc " in stream.read(64).replace(b"\0", b"")

    return list(filter(starts_with_a_tag, files))


def _articles(reader: TextReader) -> Iterator[str]:
    lines: list[str] | None = None
    for line in filter(None, map(str.strip, reader.records())):
        if lines is None and not line.startswith("<doc "):
            reader.fail(reader.lines_read, "this is outside any <doc>. Remove it, or pass --file_format text.")
        elif lines is None:
            lines = []
        elif line != "</doc>":
            lines.append(html.unescape(line))
        else:
            # The first line is the title.
            reader.skipped["article(s) with only a title"] += len(lines) < 2
            yield from to_documents("\n".join(lines)) if lines[1:] else ()
            lines = None
    if lines is not None:
        reader.fail(reader.lines_read, "the last <doc> has no end, so the file is cut short. Extract it again.")


def _has_doc_tags(_: Sequence[CorpusFile], lines: list[str]) -> bool:
    return "</doc>" in lines and any(line.startswith('<doc id="') for line in lines)


def _leipzig_files(files: list[CorpusFile], _: str | None = None) -> list[CorpusFile]:
    return [file for file in files if _SENTENCES.fullmatch(file.plain_name)] or files


def _sentences(reader: TextReader) -> Iterator[str]:
    for number, line in enumerate(reader.records(), 1):
        if found := _NUMBERED.fullmatch(line):
            yield from to_documents(found[2])
        elif line.strip():
            reader.fail(number, "this is not a number, a tab and a sentence. Remove it, or pass --file_format text.")


def _is_leipzig(files: Sequence[CorpusFile], lines: list[str]) -> bool:
    numbered = [found for line in lines if (found := _NUMBERED.fullmatch(line))]
    if any(_SENTENCES.fullmatch(file.plain_name) for file in files):
        return len(numbered) > len(lines) / 2
    numbers = [int(found[1][-9:]) for found in numbered if "\t" not in found[2]]
    return sum(after == before + 1 for before, after in pairwise(numbers)) > max(0.8 * len(lines), 20)


def _sides(files: Sequence[CorpusFile]) -> dict[CorpusFile, str | None]:
    """The language of each that is named as Moses files are, or `None` for the table that aligns the two."""
    found = {file: match for file in files if (match := _MOSES.fullmatch(file.plain_name))}
    return {file: match[3] if match[3] in match.group(1, 2) else None for file, match in found.items()}


def _moses_files(files: list[CorpusFile], wanted: str | None) -> list[CorpusFile]:
    sides = {file: language for file, language in _sides(files).items() if language}
    if wanted and sides and wanted.lower() not in sides.values():
        raise ValueError(f"--text_column_name must be one of the languages {sorted({*sides.values()})}, not {wanted}.")
    return [file for file, language in sides.items() if language == (wanted or language).lower()]


def _is_moses(files: Sequence[CorpusFile], _: list[str]) -> bool:
    sides = _sides(files)
    return any(sides.values()) and any(file.suffix in (".ids", ".xml", ".scores") for file in sides)


DOWNLOADS = {
    "wikiextractor": Download("WikiExtractor's output", "articles", _wiki_files, _articles, _has_doc_tags, False),
    "leipzig": Download("numbered sentences, as Leipzig's are", "sentences", _leipzig_files, _sentences, _is_leipzig),
    "moses": Download("a Moses archive from OPUS", "segments", _moses_files, TextReader.lines, _is_moses),
}
