"""Open a corpus file as text, whatever its compression and encoding."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import re
import sys
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from importlib import import_module
from itertools import chain
from pathlib import PurePath
from typing import IO, Any, NoReturn

from .documents import MAX_DOCUMENT_CHARACTERS, MAX_RECORD_CHARACTERS, cut_document, to_documents


FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".raw", ".tokens"), "text"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".csv": "csv",
    ".tsv": "tsv",
    ".arrow": "arrow",
}
_COMPRESSIONS = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".lz4")


@lru_cache(maxsize=4)
def _opened_archive(path: str, *state: int) -> zipfile.ZipFile:
    return zipfile.ZipFile(path)


def _archive(path: str) -> zipfile.ZipFile:
    """Opening one reads the list of all its members, so each process keeps it open until it changes."""
    stat = os.stat(path)
    return _opened_archive(path, os.getpid(), stat.st_ino, stat.st_size, stat.st_ctime_ns)


@dataclass
class ReadState:
    """What has been `skipped` in reading something, by kind, and a function that says what share of it is read."""

    skipped: Counter[str] = field(default_factory=Counter)
    progress: Callable[[], float] = lambda: 1.0


@dataclass(frozen=True)
class CorpusFile:
    """A file on disk, or with `member` a file inside a zip archive. The other fields are [`CorpusArguments`]' own."""

    path: str
    member: str | None = None
    encoding: str = "utf-8"
    file_format: str | None = None
    header_row: int | None = None
    quoted_cells: bool | None = None
    keep_indentation: bool = False
    # Whether `--encoding` would hold for other files too.
    has_company: bool = field(default=False, repr=False)

    def __str__(self) -> str:
        return self.path if self.member is None else f"{self.member} in {self.path}"

    @property
    def name(self) -> PurePath:
        """In lower case, and without the number of a part, as in `a.jsonl.1`."""
        return PurePath(re.sub(r"(?<=[^/])\.\d+$", "", (self.member or self.path).lower()))

    @property
    def identity(self) -> tuple[str, str | None]:
        """The same for all paths that lead to this file."""
        return os.path.realpath(self.path), self.member

    @property
    def is_compressed(self) -> bool:
        return self.member is not None or self.name.suffix in _COMPRESSIONS

    @property
    def plain_name(self) -> str:
        """Without its folder and its compression: `c4.json` for `en/C4.JSON.gz`."""
        return (CorpusFile(self.name.stem) if self.name.suffix in _COMPRESSIONS else self).name.name

    @property
    def suffix(self) -> str:
        """The one that tells the format."""
        return PurePath(self.plain_name).suffix

    @property
    def kind(self) -> str:
        return self.file_format or FORMATS.get(self.suffix, "text")

    @contextmanager
    def open(self, reading: ReadState | None = None) -> Iterator[IO[bytes]]:
        import pyarrow as pa

        zstd = import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
        damage = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile, pa.ArrowInvalid)
        try:
            with ExitStack() as stack:
                entry = self._entry
                raw = stack.enter_context(_archive(self.path).open(entry) if entry else open(self.path, "rb"))
                stream: Any = raw
                if reading is not None:
                    size = entry.file_size if entry else self.size
                    reading.progress = lambda: raw.tell() / size
                if self.name.suffix in (".zst", ".zstd"):
                    stream = zstd.open(stream, options={zstd.DecompressionParameter.window_log_max: 31})
                elif self.name.suffix == ".lz4":
                    stream = io.BufferedReader(pa.CompressedInputStream(stream, "lz4"))
                elif self.name.suffix in _COMPRESSIONS:
                    stream = {".bz2": bz2, ".xz": lzma}.get(self.name.suffix, gzip).open(stream)
                yield stack.enter_context(stream)
        except (PermissionError, FileNotFoundError):
            raise
        except damage as error:
            raise ValueError(
                f"Cannot read {self}: {error}. It is damaged, cut short or not what its name says. Fetch it again, "
                "or correct its suffix."
            ) from error

    @property
    def _entry(self) -> zipfile.ZipInfo | None:
        return None if self.member is None else _archive(self.path).getinfo(self.member)

    @property
    def size(self) -> int:
        """The bytes that it takes on disk."""
        return entry.compress_size if (entry := self._entry) else os.path.getsize(self.path)

    def encoding_advice(self, example: str) -> str:
        if self.has_company:
            return "Save this file as UTF-8. Name an --encoding only if all the files have it, since it holds for all"
        return f"Save the file as UTF-8, or name its encoding, as in --encoding {example}"

    def with_encoding(self, requested: str | None) -> "CorpusFile":
        """This file with the encoding that its byte-order mark declares, or else the `requested` one, or else UTF-8."""
        import webencodings

        # Python's own codec, since the web means other ones by names such as latin-1.
        codec = codecs.lookup(requested or "utf-8")
        unmarked = webencodings.Encoding(codec.name, codec)
        with self.open() as stream:
            head, encoding = webencodings.decode(start := stream.read(4096), unmarked, errors="ignore")
        if encoding is unmarked and codec.name in ("utf-16", "utf-32"):
            raise ValueError(f"{self} needs a byte order. Pass --encoding {codec.name}-le or {codec.name}-be.")
        # NUL is valid in every encoding, so nothing else would stop these files. Scraped text has only a stray one.
        if head.count("\0") > len(start) / 100:
            raise ValueError(
                f"{self} starts with many NUL bytes, so it is not {encoding.name} text. It may be UTF-16. "
                f"{self.encoding_advice('utf-16-le or utf-16-be')}. If it is UTF-32, save it as UTF-8. If it is compressed or Parquet, give it the matching suffix."
            )
        # Python's utf-16 reads the mark itself, and leaves it out of the text.
        return replace(self, encoding="utf-16" if encoding.name in ("utf-16le", "utf-16be") else encoding.name)


class TextReader:
    """Reads decoded text with `\\n` line ends, and keeps count of the lines so that errors can name their place."""

    def __init__(self, file: CorpusFile, stream: IO[bytes], offset: int = 0, reading: ReadState | None = None) -> None:
        self.file, self.offset, self.lines_read = file, offset, 0
        self.skipped = (reading or ReadState()).skipped
        self._text = io.TextIOWrapper(stream, "utf-8-sig" if file.encoding == "utf-8" else file.encoding)

    def read(self, size: int) -> str:
        """Line by line, so that an error has its place."""
        text = io.StringIO()
        while size > 0 and (line := self.readline(size)):
            size -= text.write(line)
        return text.getvalue()

    def readline(self, size: int) -> str:
        try:
            text = self._text.readline(size)
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(self.file.encoding, errors="ignore")
            self.fail(
                self.lines_read + before.count("\n") + 1,
                f"the bytes after {before.rpartition(chr(10))[2][-30:]!r} are not valid {self.file.encoding}. "
                f"{self.file.encoding_advice('cp1252')}.",
            )
        self.lines_read += text.endswith("\n")
        return text

    def _rest_of_line(self) -> Iterator[str]:
        while fragment := self.readline(MAX_DOCUMENT_CHARACTERS):
            yield fragment
            if fragment.endswith("\n"):
                return

    def lines(self) -> Iterator[str]:
        """Each as a document."""
        while line := self.readline(MAX_DOCUMENT_CHARACTERS):
            if line.endswith("\n") or len(line) < MAX_DOCUMENT_CHARACTERS:
                yield from to_documents(line, self.file.keep_indentation)
            else:
                yield from cut_document(chain([line.lstrip("\ufeff")], self._rest_of_line()))

    def records(self) -> Iterator[str]:
        """Lines that have to be parsed whole. Files that were joined end to end may have a byte-order mark in any."""
        while text := self.readline(MAX_RECORD_CHARACTERS + 1):
            if len(text) > MAX_RECORD_CHARACTERS:
                limit = f"the limit of {MAX_RECORD_CHARACTERS:,} characters"
                self.fail(self.lines_read + 1, f"this is longer than {limit}. Split it, or save it as a .txt file.")
            yield text.lstrip("\ufeff")

    def fail(self, line: int, problem: str) -> NoReturn:
        """Raise an error about `line`, which counts from 1 at the place where this reader started."""
        if self.offset:
            with self.file.open() as stream:
                for start in range(0, self.offset, 2**20):
                    line += stream.read(min(2**20, self.offset - start)).count(b"\n")
        raise ValueError(f"{self.file}, line {line}: {problem}") from None


class _Window(io.RawIOBase):
    """The next `size` bytes of `stream`."""

    def __init__(self, stream: IO[bytes], size: int) -> None:
        self.stream = stream
        self.remaining = size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self.stream.read(min(len(buffer), self.remaining))
        buffer[: len(data)] = data
        self.remaining -= len(data)
        return len(data)


def _next_line_start(stream: IO[bytes], offset: int, give_up_at: float = float("inf")) -> int:
    if offset > 0:
        stream.seek(offset - 1)
        while (part := stream.readline(2**16)) and not part.endswith(b"\n") and stream.tell() < give_up_at:
            pass
        return stream.tell()
    return 0


@contextmanager
def open_text(
    file: CorpusFile, span: tuple[int, int] | None = None, reading: ReadState | None = None
) -> Iterator[TextReader]:
    """Open all of `file`, or just the lines whose first byte lies in the half-open range `span`."""
    with file.open(reading if span is None else None) as stream:
        if span is None:
            yield TextReader(file, stream, reading=reading)
        else:
            start = _next_line_start(stream, span[0], give_up_at=span[1])
            end = _next_line_start(stream, span[1]) if start < span[1] else start
            stream.seek(start)
            yield TextReader(file, io.BufferedReader(_Window(stream, end - start)), start, reading)
