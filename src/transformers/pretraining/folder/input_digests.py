"""Tells whether the text, code and weights behind a run's flags and objects are still what they were."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any
from uuid import uuid4

import datasets
import torch
import xxhash
from huggingface_hub import HfApi

from ...data.corpus.checksums import file_stamps, remembered_checksums
from ...data.corpus.files import find_files
from ...utils.durable_files import checksum, write_durably
from ..settings.digests import digest, ends_digest
from ..settings.flags import Flags, without
from ..settings.inputs import CODE, Inputs
from .code_digest import CodeDigest, replaced_model_code
from .migrations import Format2Digests
from .names import PLOT_NAME, RESULT_NAMES, STATE_NAME, cache_folder, corpus_filter, is_output_file
from .record import RunRecord


# A stream's files are read whole up to this size. Larger ones are known by their sizes, their ends and their times.
_STREAMED_BYTES = 2**22
_HUB_SECONDS = 10
_BESIDE_A_MODEL = (*RESULT_NAMES, PLOT_NAME, STATE_NAME, "training_args.bin")


def _table_digest(table: Any) -> str:
    hashed = xxhash.xxh3_128()
    for batch in table.with_format("arrow").iter(256):
        hashed.update(repr(batch.to_pydict()).encode())
    return hashed.hexdigest()


def _weights_digest(model: torch.nn.Module) -> str:
    hashed = xxhash.xxh3_128(repr(model).encode())
    for weight in model.parameters():
        hashed.update(weight.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return hashed.hexdigest()


def _behind(stream: Any) -> Iterator[Any]:
    """The functions, their arguments, the tables and the paths that a stream of `datasets` is made from."""
    seen, stack = {}, [stream._ex_iterable]
    while stack:
        if id(value := stack.pop()) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, str | FunctionType | datasets.Dataset):
            yield value
        elif isinstance(value, dict | list | tuple):
            stack += value.values() if isinstance(value, dict) else value
        elif isinstance(value, partial):
            stack += [value.func, value.args, value.keywords]
        elif isinstance(value, MethodType):
            stack.append(value.__self__)
        elif any(kind.__module__.startswith("datasets.") for kind in type(value).__mro__):
            held = getattr(value, "__dict__", {})
            yield from (held[name] for name in ("function", "fn_kwargs", "generator", "gen_kwargs") if held.get(name))
            stack += [each for name, each in held.items() if name != "_state_dict"]


class InputDigests:
    """
    What `inputs` and `flags` stand for, in a run that writes to `folder`. Each digest has its flag's or object's name.

    Attributes:
        steady (`dict`): Digests that are the same at every start and for every faithful copy. If one differs, the run
            is another.
        exact (`dict`): Digests that no change can escape, though they may differ without one. An old result is
            returned only if these agree too.
    """

    def __init__(self, inputs: Inputs, flags: Flags, folder: Path) -> None:
        self.steady: dict[str, str] = {}
        self.exact: dict[str, str] = {}
        self._format_2 = Format2Digests()
        self._cache = cache_folder(flags.get("cache_dir"))
        is_streamed = bool(flags.get("streaming"))

        self.add_code("model's code", CodeDigest(*replaced_model_code()))
        for name in CODE:
            if code := inputs.code(name, flags):
                self.add_code(name, CodeDigest(code), code)
        if (model := inputs.model) is not None:
            self.add_code("model", CodeDigest(model), type(model))
            self.exact["weights"] = _weights_digest(model)
            self._format_2.add_weights(model)
        for name in ("train_dataset", "eval_dataset"):
            if (rows := getattr(inputs, name)) is not None:
                self._add_rows(name, list(rows.values()) if isinstance(rows, dict) else [rows], is_streamed)
        for name, split in (("train_file", "train"), ("validation_file", "validation")):
            if flags.get(name):
                whole = flags.get("document") == "file" or "file_format" in flags
                files = find_files(flags[name], split, corpus_filter(flags.get("cache_dir")), whole=whole)
                self._add_files(name, paths := [Path(file.path) for file in files], is_streamed)
                self._format_2.add_files(name, paths, paths)
        for name in ("dataset_name", "model_name_or_path", "config_name", "tokenizer_name"):
            source = Path(flags.get(name) or folder).expanduser().resolve()
            if source.exists() and not source.is_relative_to(folder):
                self._add_folder(name, source, flags)
            elif name == "dataset_name" and not source.exists() and flags.get(name):
                self._add_hub_dataset(flags[name], flags.get("token") or inputs.flags.get("token"))

    def _remembered(self, key: Any, compute: Callable[[], str]) -> str:
        """So that a large table is read once, and not at every start."""
        note = self._cache / "text_corpus" / "digests" / digest(key)
        with suppress(OSError):
            return note.read_text(encoding="utf-8")
        found = compute()
        with suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            write_durably(note, found.encode())
        return found

    def _add_files(self, name: str, paths: list[Path], is_streamed: bool) -> None:
        paths = list(dict.fromkeys(paths))
        stamps = file_stamps(paths)
        if sum(stamp[0] for stamp in stamps) <= _STREAMED_BYTES:
            self.steady[name] = digest([checksum(path) for path in paths])
        elif is_streamed:
            self.steady[name] = digest(ends_digest(paths), [stamp[1] for stamp in stamps])
            self.exact[name] = digest(stamps)
        else:
            self.steady[name] = digest(remembered_checksums(paths, self._cache))

    def _add_folder(self, name: str, source: Path, flags: Flags) -> None:
        if name == "dataset_name":
            paths = [path for path in source.rglob("[!.]*") if not path.name.startswith("cache-")]
        else:
            paths = [source] if source.is_file() else [path for path in source.iterdir() if is_output_file(path.name)]
        paths = sorted(path for path in paths if path.is_file() and path.suffix != ".md")
        used = paths
        if name != "dataset_name":
            patterns = ["*.model", "vocab.*", "merges.txt", *(["*.py"] if flags.get("trust_remote_code") else [])]
            more = sorted(path for pattern in patterns for path in source.glob(pattern) if path.is_file())
            used = [path for path in paths if path.name not in _BESIDE_A_MODEL] + more
        self._add_files(name, used, name == "dataset_name" and bool(flags.get("streaming")))
        self._format_2.add_files(name, paths, used)

    def _add_hub_dataset(self, name: str, token: str | None) -> None:
        try:
            self.steady["dataset_name"] = str(HfApi(token=token).dataset_info(name, timeout=_HUB_SECONDS).sha)
        except Exception:  # Loading it will say what is wrong, unless it is in the cache.
            self.exact["dataset_name"] = uuid4().hex

    def add_code(self, name: str, found: CodeDigest, code: Any = None) -> None:
        self.steady[name] = found.steady
        files = filter(os.path.isfile, found.files)
        self.exact[name] = digest(found.exact, sorted(self._of_file(Path(file)) for file in files))
        self._format_2.add_code(name, found, code)

    def _of_file(self, path: Path) -> str:
        return checksum(path) if path.stat().st_size <= _STREAMED_BYTES else digest(file_stamps([path]))

    def _of_table(self, table: Any, is_streamed: bool) -> str:
        files = [each["filename"] for each in table.cache_files]
        if not files or table.data.nbytes <= _STREAMED_BYTES:
            return _table_digest(table)
        key = table._fingerprint, [stamp[:2] for stamp in file_stamps(files)]
        return digest(key) if is_streamed else self._remembered(key, partial(_table_digest, table))

    def _add_rows(self, name: str, splits: list[Any], is_streamed: bool) -> None:
        streams = [each for each in splits if isinstance(each, datasets.IterableDataset)]
        parts = [*splits, *(part for stream in streams for part in _behind(stream))]
        tables = [self._of_table(each, is_streamed) for each in parts if isinstance(each, datasets.Dataset)]
        self._add_files(name, [Path(each) for each in parts if isinstance(each, str) and os.path.isfile(each)], True)
        code = CodeDigest(*(each for each in parts if callable(each) or isinstance(each, dict)))
        self.steady[name] = digest(tables, self.steady[name], code.steady)
        # Whatever is known of a stream, only reading it would tell what it gives.
        self.exact |= {name: uuid4().hex} if streams else {}
        self._format_2.add_rows(name)

    def changed_since(self, record: RunRecord) -> list[str]:
        """The names of those that are known to differ from what `record` has."""
        if record.early_digests_time:
            return sorted(self._format_2.changed(record.contents))
        return sorted(name for name, before in record.contents.items() if self.steady.get(name, before) != before)

    def doubted_since(self, record: RunRecord) -> list[str]:
        """The names of those that are not known to be what `record` has."""
        if record.early_digests_time:
            doubted = self._format_2.doubted(record.contents, record.early_digests_time)
        else:
            doubted = {name for name, _ in self.exact.items() ^ record.exact_contents.items()}
        return sorted(doubted.union(self.changed_since(record)))

    def noted_in(self, record: RunRecord) -> RunRecord:
        """What has not changed keeps the exact digest that the run began with, and so its cached text."""
        exact = self.exact | without(record.exact_contents, self.changed_since(record))
        steady = ({} if record.early_digests_time else record.contents) | self.steady
        return replace(record, contents=steady, exact_contents=exact, early_digests_time=0)

    def comparable(self, record: RunRecord) -> RunRecord:
        """`record`, with digests that equal today's wherever the input is the same."""
        is_current = not record.early_digests_time
        return record if is_current else replace(record, contents=without(self.steady, self.changed_since(record)))
