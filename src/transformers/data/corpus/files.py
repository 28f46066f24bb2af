"""Find the files of a corpus."""

import glob
import json
import os
import re
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from .reading import FORMATS, CorpusFile


PathFilter = Callable[[str], bool]

_UNSUPPORTED = (".tar", ".tgz", ".7z", ".rar", ".pdf", ".doc", ".docx", ".rtf", ".xls", ".xlsx", ".ods")
_NOT_DATA = re.compile(r"(readme|licen[cs]e|notice)(\.(md|txt))?|dataset_infos?\.json", re.IGNORECASE)


@dataclass
class LeftOut:
    """What a folder holds besides data: what is set `aside` as hidden or about the data, and files of `other_formats`."""

    aside: list[str] = field(default_factory=list)
    other_formats: list[CorpusFile] = field(default_factory=list)


def saved_splits(path: str) -> list[str]:
    """The splits in a folder written by `DatasetDict.save_to_disk`, and none for any other path."""
    index = Path(path, "dataset_dict.json")
    return json.loads(index.read_text(encoding="utf-8"))["splits"] if index.is_file() else []


def is_saved_dataset(path: str) -> bool:
    return Path(path, "state.json").is_file() and Path(path, "dataset_info.json").is_file()


def matching_paths(pattern: str) -> Iterator[str]:
    """As much of its start as exists is no pattern, and nor are brackets that some name really has."""
    if os.path.exists(pattern):
        return iter([pattern])
    start = next((folder for folder in PurePath(pattern).parents if os.path.isdir(folder)), PurePath())
    rest = str(PurePath(pattern).relative_to(start))
    literal, wild = (str(PurePath(glob.escape(str(start)), each)) for each in (rest.replace("[", "[[]"), rest))
    return glob.iglob(literal if "[" in rest and any(glob.iglob(literal, recursive=True)) else wild, recursive=True)


def find_files(
    patterns: list[str],
    split: str,
    skip: PathFilter | None = None,
    left_out: LeftOut | None = None,
    whole: bool = False,
) -> list[CorpusFile]:
    """
    Expand paths, globs and folders, in a fixed order and without repeats. A saved `DatasetDict` gives its `split`.

    A file or folder is ignored if `skip` is true of its absolute path. What a folder holds besides data is added to
    `left_out`. If text files are read `whole`, they are the data, whatever their suffix.
    """
    files: dict[tuple[str, str | None], CorpusFile] = {}
    finder = _Finder(split, skip, left_out or LeftOut(), whole)
    for pattern in map(os.path.expanduser, patterns):
        if not (paths := sorted(matching_paths(pattern))):
            hint = "For remote data use --dataset_name." if "://" in pattern else f"Looked from {os.getcwd()}."
            raise FileNotFoundError(f"No file or folder matches {pattern}. {hint}")
        found = [file for path in paths for file in finder.expand(os.path.abspath(path))]
        if not found:
            raise FileNotFoundError(f"{pattern} holds no data files. Known suffixes: {', '.join(FORMATS)}.")
        for file in found:
            files.setdefault(file.identity, file)
    for file in files.values():
        if file.suffix in _UNSUPPORTED and not (whole and len(files) > 1):
            raise ValueError(
                f"Cannot read {file}: {file.suffix} is not supported. Unpack it, or export it as text, JSON, CSV or Parquet."
            )
    return list(files.values())


@dataclass
class _Finder:
    split: str
    skip: PathFilter | None
    left_out: LeftOut
    whole: bool

    def expand(self, path: str) -> list[CorpusFile]:
        if self.skip is not None and self.skip(path):
            return []
        if splits := saved_splits(path):
            if self.split not in splits:
                raise ValueError(f"{path} has no {self.split!r} split, only {splits}. Name the folder of one of them.")
            path = os.path.join(path, self.split)
        if is_saved_dataset(path):
            state = json.loads(Path(path, "state.json").read_text(encoding="utf-8"))
            return [CorpusFile(os.path.join(path, entry["filename"])) for entry in state["_data_files"]]
        if os.path.isdir(path):
            children = [os.path.join(path, name) for name in self._may_be_data(os.listdir(path), path)]
            return self._of_known_format([file for child in children for file in self.expand(child)])
        if not os.path.isfile(path):
            raise ValueError(
                f"{path} is a pipe, a device or a broken link. A corpus is read more than once: save it first."
            )
        if path.lower().endswith(".zip"):
            if not zipfile.is_zipfile(path):
                raise ValueError(f"{path} is not a whole zip archive. Fetch it again, or correct its suffix.")
            with zipfile.ZipFile(path) as archive:
                names = [name for name in archive.namelist() if not name.endswith("/")]
            return self._of_known_format([CorpusFile(path, name) for name in self._may_be_data(names, path)])
        return [CorpusFile(path)]

    def _may_be_data(self, names: list[str], folder: str) -> list[str]:
        prefixes = (".", "__MACOSX", "__pycache__") if self.whole else (".", "__")
        other = {
            name
            for name in names
            for part in PurePath(name).parts
            if part.startswith(prefixes) or _NOT_DATA.fullmatch(part)
        }
        self.left_out.aside += [os.path.join(folder, name) for name in sorted(other)]
        return sorted(set(names) - other)

    def _of_known_format(self, files: list[CorpusFile]) -> list[CorpusFile]:
        """Files such as `wiki_00` are read as text, unless they sit among files of a known format."""
        known = [file for file in files if file.suffix in FORMATS]
        if self.whole or not known:
            return files
        self.left_out.other_formats += [file for file in files if file.suffix not in FORMATS]
        return known
