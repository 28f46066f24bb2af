"""Stops a source that is largely not running text, or whose lines are not documents, and shows a sample of it."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import NoReturn

import numpy as np

from .blocks import Block
from .downloads import DOWNLOADS
from .reading import open_text


AS_IS = "If it is meant to be so, pass --text_as_is."
_SAMPLED_BLOCKS, _BLOCK_CHARACTERS = 16, 2**15
# Less says too little about a source.
_LEAST_LINES = 20
_MOST_SHARE = 0.5
_TAG = re.compile(r"""</(?!s>)[A-Za-z][\w:-]*>|<[A-Za-z][\w:-]* [\w:-]+=["']""")
_WIKI_LINK = re.compile(r"\[\[[^\W\d][^][]*\]\]")
_URL = re.compile(r"(?:https?://|www\.)\S+")
_IDENTIFIER = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){4,14}|[A-Za-z]+[-_:]\d+")
# Whole files of any other kind may be code, in which all of that is ordinary.
_PROSE_SUFFIXES = ("", ".txt", ".htm", ".html", ".xml")
_PLAIN_KINDS = ("text", "paragraphs", "whole")
_WIDTHS = range(55, 133)
# Hand-wrapped text is this many columns ragged.
_SLACK = 3
_SENTENCE_BREAK = re.compile(r"[.!?] +[^\W\d]")
_SENTENCE_END = re.compile(r"""[.!?:…。]["'”’»)\]_*]*$""")
_ADVICE = {
    "markup": "Extract the text from it first",
    "numbers or ids": "Name only the files with text, or the right column in --text_column_name",
    "URLs": "Name only the files with text, or the right column in --text_column_name",
    "paragraphs that are wrapped at one width, so each line would end in mid-sentence": "Pass --document paragraph",
}
_MARKUP, _NUMBERS, _URLS, _WRAPPED = _ADVICE


def _kind_of(line: str) -> str | None:
    if (line.startswith("<") and _TAG.search(line)) or _WIKI_LINK.search(line):
        return _MARKUP
    if 2 * sum(map(len, _URL.findall(line))) > len(line):
        return _URLS
    if _IDENTIFIER.fullmatch(line) or sum(map(str.isdigit, line)) > 9 * sum(map(str.isalpha, line)):
        return _NUMBERS
    return None


def _wrapped(lines: list[str]) -> list[str]:
    """
    The full lines, if the text is wrapped. Then a line breaks where the next word would not fit, in
    mid-sentence, and sentences end inside full lines and with short ones. Verse and unpunctuated text differ.
    """
    width = int(np.percentile([len(line) for line in lines if line] or [0], 90))
    if width not in _WIDTHS:
        return []
    full, short = [], []
    for line, after in pairwise(lines):
        if after and len(line) <= width + 2 * _SLACK and len(line) + 1 + len(after.split()[0][:20]) > width - _SLACK:
            full.append((line, after))
        elif line:
            short.append(line)
    runs_on = sum(line[-1].isalnum() and not after.lstrip()[0].isupper() for line, after in full)
    ends = sum(bool(_SENTENCE_END.search(line)) for line in short)
    has_sentences = 20 * sum(bool(_SENTENCE_BREAK.search(line)) for line, _ in full) > len(full)
    is_wrapped = has_sentences and 2 * runs_on > len(full) and 2 * (ends + 1) > len(short)
    return [line for line, _ in full] if is_wrapped else []


def _stop(name: str, problem: str, advice: str, lines: Iterable[str]) -> NoReturn:
    shown = "".join(f"\n    {line[:100]!r}" for line, _ in zip(filter(None, lines), range(3)))
    raise ValueError(f"The text of {name} is {problem}:{shown}\n{advice}. {AS_IS}")


def _judge(name: str, samples: Sequence[tuple[float, list[str], bool]]) -> None:
    """Each sample has its share of the source, its lines, and whether each of those is a document."""
    shares: dict[str, float] = dict.fromkeys(_ADVICE, 0)
    found: dict[str, list[str]] = {kind: [] for kind in _ADVICE}
    for weight, lines, are_documents in samples:
        kinds = [(_WRAPPED, line) for line in _wrapped(lines)] if are_documents else []
        size = sum(map(len, lines))
        for kind, line in kinds or [(kind, line) for line in lines if (kind := _kind_of(line.strip()))]:
            shares[kind] += weight * len(line) / size
            found[kind].append(line)
    if sum(shares.values()) > _MOST_SHARE and sum(map(len, found.values())) >= _LEAST_LINES:
        kind = max(shares, key=shares.__getitem__)
        _stop(name, f"largely {kind}", _ADVICE[kind], found[kind])


def _lines_of(documents: Iterable[str], characters: int = _BLOCK_CHARACTERS) -> list[str]:
    lines: list[str] = []
    for document in documents:
        lines += map(str.rstrip, document[:characters].split("\n"))
        if (characters := characters - len(document)) <= 0:
            break
    return lines


def _sample(block: Block) -> list[str]:
    """Reading the whole of it will say what is wrong with a damaged one."""
    with suppress(ValueError):
        if block.field != "lines":
            return _lines_of(block.documents())
        with open_text(block.file, block.span) as reader:
            return _lines_of([reader.read(_BLOCK_CHARACTERS)])
    return []


def check_documents(name: str, documents: Sequence[str]) -> None:
    """`documents` are a sample of a dataset's."""
    size = sum(map(len, documents))
    _judge(name, [(len(each) / size, _lines_of([each], 2**12), False) for each in documents])


def check_blocks(name: str, blocks: list[Block]) -> None:
    """The sample comes from all over them, by their sizes."""
    if not (ends := np.cumsum([block.size for block in blocks])).any():
        return
    chosen = Counter(ends.searchsorted((np.arange(_SAMPLED_BLOCKS) + 0.5) / _SAMPLED_BLOCKS * ends[-1]).tolist())
    samples, plain_lines = [], list[str]()
    for index, count in chosen.items():
        block = blocks[index]
        if block.file.kind != "whole" or block.file.suffix in _PROSE_SUFFIXES:
            samples.append((count / _SAMPLED_BLOCKS, _sample(block), block.field == "lines"))
            plain_lines += filter(None, samples[-1][1]) if block.file.kind in _PLAIN_KINDS else ()
    files = list(dict.fromkeys(block.file for block in blocks if block.file.kind in _PLAIN_KINDS))
    for flag, download in DOWNLOADS.items():
        if download.is_in(files, plain_lines):
            _stop(name, download.title, f"Pass --file_format {flag}", plain_lines)
    _judge(name, samples)
