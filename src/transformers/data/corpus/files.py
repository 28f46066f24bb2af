"""Find corpus files, and open them as text whatever their compression and encoding."""

import bz2
import codecs
import glob
import gzip
import io
import json
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import IO, Any, NoReturn

from ...utils import logging


logger = logging.get_logger(__name__)

Skip = Callable[[str], bool]

FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".raw", ".tokens"), "text"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".csv": "csv",
    ".tsv": "tsv",
    ".arrow": "arrow",
}
_COMPRESSIONS = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".lz4")
_UNSUPPORTED = (".tar", ".tgz", ".7z", ".rar", ".pdf", ".doc", ".docx", ".rtf", ".xls", ".xlsx", ".ods")
_NOT_DATA = re.compile(r"(readme|licen[cs]e|notice)(\.(md|txt))?|dataset_infos?\.json", re.IGNORECASE)
# UTF-32 comes first, since its little-endian mark starts with UTF-16's.
_BYTE_ORDER_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ((codecs.BOM_UTF8,), "utf-8"),
)

# Python decodes ahead of the line being read, so its own error cannot name the line. Bad bytes become a lone
# surrogate instead, which valid text never holds, and are reported when their line comes up.
_BAD_BYTES = "\udfff"
codecs.register_error("transformers.corpus", lambda error: (_BAD_BYTES, error.end))  # type: ignore[attr-defined]


@dataclass(frozen=True)
class CorpusFile:
    """A file on disk, or with `member` a file inside a zip archive."""

    path: str
    member: str | None = None
    encoding: str = "utf-8"

    def __str__(self) -> str:
        return self.path if self.member is None else f"{self.member} in {self.path}"

    @property
    def name(self) -> PurePath:
        return PurePath((self.member or self.path).lower())

    @property
    def is_compressed(self) -> bool:
        return self.member is not None or self.name.suffix in _COMPRESSIONS

    @property
    def suffix(self) -> str:
        """The suffix that tells the format: `.json` for `C4.JSON.gz`."""
        return (self.name.with_suffix("") if self.name.suffix in _COMPRESSIONS else self.name).suffix

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        import pyarrow as pa

        try:
            with ExitStack() as stack:
                stream: Any = stack.enter_context(open(self.path, "rb"))
                if self.member is not None:
                    stream = stack.enter_context(zipfile.ZipFile(stream).open(self.member))
                if self.name.suffix in (".gz", ".gzip"):
                    stream = gzip.open(stream)
                elif self.name.suffix == ".bz2":
                    stream = bz2.open(stream)
                elif self.name.suffix == ".xz":
                    stream = lzma.open(stream)
                elif self.name.suffix in _COMPRESSIONS:
                    codec = "lz4" if self.name.suffix == ".lz4" else "zstd"
                    stream = io.BufferedReader(pa.CompressedInputStream(stream, codec))
                yield stack.enter_context(stream)
        except (PermissionError, FileNotFoundError):
            raise
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowInvalid) as error:
            raise ValueError(
                f"Cannot read {self}: {error}. It is damaged, cut short or not what its name says. Fetch it again, "
                "or correct its suffix."
            ) from error

    def with_encoding(self, fallback: str | None) -> "CorpusFile":
        """This file with the encoding that its byte-order mark declares, or else `fallback`, or else UTF-8."""
        with self.open() as stream:
            head = stream.read(4096)
        declared = [encoding for marks, encoding in _BYTE_ORDER_MARKS if head.startswith(marks)]
        encoding = codecs.lookup(declared[0] if declared else fallback or "utf-8").name
        if encoding in ("utf-16", "utf-32") and not declared:
            raise ValueError(f"{self} has no byte-order mark. Pass --encoding {encoding}-le or {encoding}-be.")
        # Scraped text has a stray NUL now and then. UTF-16 has one beside every space.
        if head.decode(encoding, errors="ignore").count("\0") > len(head) / 100:
            raise ValueError(
                f"{self} starts with many NUL bytes, so it is not {encoding} text. If it is UTF-16, pass --encoding "
                "utf-16-le or utf-16-be. If it is compressed or Parquet, give it the matching suffix."
            )
        return replace(self, encoding=encoding)


class TextReader:
    """Reads decoded text with `\\n` line ends, and keeps count of the lines so that errors can name their place."""

    def __init__(self, file: CorpusFile, stream: IO[bytes], offset: int = 0) -> None:
        self.file = file
        self.offset = offset
        self.lines_read = 0
        encoding = "utf-8-sig" if file.encoding == "utf-8" else file.encoding
        self._text = io.TextIOWrapper(stream, encoding, errors="transformers.corpus")

    def read(self, size: int) -> str:
        text = self._text.read(size)
        self._check(text)
        self.lines_read += text.count("\n")
        return text

    def readline(self, size: int) -> str:
        text = self._text.readline(size)
        self._check(text)
        self.lines_read += text.endswith("\n")
        return text

    def fail(self, line: int, problem: str) -> NoReturn:
        """Raise an error about `line`, which counts from 1 at the place where this reader started."""
        if self.offset:
            with self.file.open() as stream:
                for start in range(0, self.offset, 2**20):
                    line += stream.read(min(2**20, self.offset - start)).count(b"\n")
        raise ValueError(f"{self.file}, line {line}: {problem}") from None

    def _check(self, text: str) -> None:
        if _BAD_BYTES in text:
            before = text[: text.index(_BAD_BYTES)]
            self.fail(
                self.lines_read + before.count("\n") + 1,
                f"the bytes after {before[-30:]!r} are not valid {self.file.encoding}. Save the file as UTF-8, or name "
                "its encoding, as in --encoding cp1252.",
            )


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
def open_text(file: CorpusFile, span: tuple[int, int] | None = None) -> Iterator[TextReader]:
    """Open all of `file`, or just the lines whose first byte lies in the half-open range `span`."""
    with file.open() as stream:
        if span is None:
            yield TextReader(file, stream)
        else:
            start = _next_line_start(stream, span[0], give_up_at=span[1])
            end = _next_line_start(stream, span[1]) if start < span[1] else start
            stream.seek(start)
            yield TextReader(file, io.BufferedReader(_Window(stream, end - start)), offset=start)


def saved_splits(path: str) -> list[str]:
    """The splits in a folder written by `DatasetDict.save_to_disk`, and none for any other path."""
    index = Path(path, "dataset_dict.json")
    return json.loads(index.read_text(encoding="utf-8"))["splits"] if index.is_file() else []


def is_saved_dataset(path: str) -> bool:
    return Path(path, "state.json").is_file() and Path(path, "dataset_info.json").is_file()


def find_files(patterns: list[str], split: str, skip: Skip | None = None) -> list[CorpusFile]:
    """
    Expand paths, globs and folders, in a fixed order and without repeats. A saved `DatasetDict` gives its `split`.

    A file or folder is left out if `skip` is true of its absolute path.
    """
    files: dict[tuple[str, str | None], CorpusFile] = {}
    for pattern in map(os.path.expanduser, patterns):
        paths = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))
        if not paths:
            hint = "For remote data use --dataset_name." if "://" in pattern else f"Looked from {os.getcwd()}."
            raise FileNotFoundError(f"No file or folder matches {pattern}. {hint}")
        found = [file for path in paths for file in _expand(os.path.abspath(path), split, skip)]
        if not found:
            raise FileNotFoundError(f"{pattern} holds no data files. Known suffixes: {', '.join(FORMATS)}.")
        for file in found:
            files.setdefault((os.path.realpath(file.path), file.member), file)
    for file in files.values():
        if file.suffix in _UNSUPPORTED:
            raise ValueError(
                f"Cannot read {file}: {file.suffix} is not supported. Unpack it, or export it as text, JSON, CSV or Parquet."
            )
    return list(files.values())


def _expand(path: str, split: str, skip: Skip | None) -> list[CorpusFile]:
    if skip is not None and skip(path):
        return []
    if splits := saved_splits(path):
        if split not in splits:
            raise ValueError(f"{path} has no {split!r} split, only {splits}. Name the folder of one of them.")
        path = os.path.join(path, split)
    if is_saved_dataset(path):
        state = json.loads(Path(path, "state.json").read_text(encoding="utf-8"))
        return [CorpusFile(os.path.join(path, entry["filename"])) for entry in state["_data_files"]]
    if os.path.isdir(path):
        children = [os.path.join(path, name) for name in sorted(os.listdir(path)) if _may_be_data(name)]
        return _drop_unknown_formats([file for child in children for file in _expand(child, split, skip)], path)
    if not os.path.isfile(path):
        raise ValueError(
            f"{path} is a pipe, a device or a broken link. A corpus is read more than once: save it first."
        )
    if path.lower().endswith(".zip"):
        if not zipfile.is_zipfile(path):
            raise ValueError(f"{path} is not a whole zip archive. Fetch it again, or correct its suffix.")
        with zipfile.ZipFile(path) as archive:
            names = sorted(name for name in archive.namelist() if not name.endswith("/"))
        members = [CorpusFile(path, name) for name in names if all(map(_may_be_data, PurePath(name).parts))]
        return _drop_unknown_formats(members, path)
    return [CorpusFile(path)]


def _may_be_data(name: str) -> bool:
    return not name.startswith((".", "__")) and not _NOT_DATA.fullmatch(name)


def _drop_unknown_formats(files: list[CorpusFile], folder: str) -> list[CorpusFile]:
    """Files such as `wiki_00` are read as text, unless they sit among files of a known format."""
    unknown = [file for file in files if file.suffix not in FORMATS]
    if len(unknown) in (0, len(files)):
        return files
    logger.warning(
        f"Skipping {len(unknown)} file(s) of no known format in {folder}, such as {unknown[0]}. To read them as "
        "text, name them directly or with a glob."
    )
    return [file for file in files if file.suffix in FORMATS]
