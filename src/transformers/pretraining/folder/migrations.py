"""
Every rule for runs that an earlier release stored. They open, and go on as they began.

Format 1 of the record is that of commit f921d57, and format 2 that of 23336f7. A plan without `zero_starts` has none,
so its optimizer keeps the groups that it was saved with.
"""

import functools
import inspect
import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from ...models.byt5.tokenization_byt5 import ByT5Tokenizer
from ...tokenization_utils_base import PreTrainedTokenizerBase
from ...trainer_resume.data.position_recorder import data_seed
from ...trainer_resume.saving.checksums import CHECKSUMS_NAME
from ...training_args import TrainingArguments
from ..settings.defaults import DEFAULT_OUTPUT_DIR, with_defaults
from ..settings.digests import digest, ends_digest
from ..settings.flags import LOCATION_FLAGS, Flags, declared_defaults, normalize, without
from ..settings.user_code import definition_of
from .code_digest import CodeDigest
from .names import CARD_NAME, RECORD_NAME, STATE_NAME, checkpoints_in, files_in, is_output_file


# What a run did if it is from before these were flags.
_BEFORE_THE_FLAGS = {
    "hold_out": "head",
    "data_order": "trainer",
    "init": "stock",
    "embedding_rate": None,
    "demonstration": None,
    "halley": False,
}
# What runs of formats 1 and 2 did, and have to go on doing: they kept the validation data's documents in training, took
# ByT5's sentinels from its last 100 bytes, read UL2's prefixes in the text as tokens, and stripped every line.
_BEFORE_FORMAT_3 = dict.fromkeys(("trains_on_repeats", "byte_sentinels", "prefixes_are_tokens", "strips_lines"), True)
_BYTE_SENTINELS = tuple(range(258, 158, -1))
_SAMPLED_WEIGHTS = 16


def upgraded_record(content: dict[str, Any], version: int, path: Path) -> dict[str, Any]:
    """The `content` of the record at `path`, in today's format."""
    if version == 1:
        content = _from_format_1(content["flags"], path.parent)
    content["plan"] = {"objective": "span", **_BEFORE_THE_FLAGS} | content["plan"]
    if version == 3:
        return content
    for flags in (content["flags"], content["plan"], content["command"], *(each for _, each in content["history"])):
        # It had one code for all sources.
        flags |= {"src_lang": [flags["src_lang"]]} if isinstance(flags.get("src_lang"), str) else {}
    return content | _added_in_format_3(content["plan"], path)


def _from_format_1(flags: Flags, folder: Path) -> dict[str, Any]:
    """It held only the last command. Its stage shows in its files: the card was the last that it wrote."""
    command = normalize(flags)
    flags = without(command, LOCATION_FLAGS)
    plan = with_defaults({"init": "stock"} | flags) | _BEFORE_THE_FLAGS
    if flags.get("data_seed") == 0:
        # That release took 0 for unset when it shuffled a stream.
        plan["shuffle_seed"] = flags.get("seed", declared_defaults()["seed"])
    content: dict[str, Any] = {"flags": flags, "plan": plan, "command": command, "history": [(0, flags)]}
    content["asked_for"] = Path(command.get("output_dir", DEFAULT_OUTPUT_DIR)).name
    content["overwrote"] = bool(command.get("overwrite_output_dir"))
    if (folder / "train_results.json").exists():
        content["stage"] = "finished" if (folder / CARD_NAME).exists() else "trained"
        content["files"] = {path.name: None for path in folder.iterdir() if is_output_file(path.name)}
        content["step"] = json.loads((folder / STATE_NAME).read_bytes())["global_step"]
    return content


def _added_in_format_3(plan: Flags, path: Path) -> dict[str, Any]:
    """Checkpoints were not listed. Those with a copy of the record and their checksums are the run's own."""
    own = {}
    for checkpoint in checkpoints_in(path.parent):
        with suppress(KeyError, OSError, TypeError, ValueError):
            if RECORD_NAME in (files := json.loads((checkpoint / CHECKSUMS_NAME).read_bytes())["xxh3_128"]):
                # The checksums leave out hidden files, such as the index of a sharded save.
                indexes = [name for name in files_in(checkpoint) if name.endswith("/.metadata")]
                own[checkpoint.name] = [*files, *indexes, CHECKSUMS_NAME]
    return {"plan": plan | _BEFORE_FORMAT_3, "checkpoints": own, "early_digests_time": max(path.stat().st_mtime_ns, 1)}


def unrecorded_flags(checkpoint: str) -> tuple[Flags, Flags]:
    """For a checkpoint without a record: the flags that it was saved under, and what else its plan must keep."""
    try:
        position = json.loads(Path(checkpoint, "data_state_0.json").read_bytes())
        flags = {} if "rows" in position["loader"] else {"data_order": "trainer"}
        if position["version"] > 1:
            return flags, {}
        flags |= {"hold_out": "head", "init": "stock"}
    except (OSError, KeyError, TypeError, ValueError):
        flags = {"data_order": "trainer", "init": "stock"}
    return flags, {"demonstration": None, "halley": False, **_BEFORE_FORMAT_3}


def kept_for_a_score(plan: Flags) -> Flags:
    """What a later score of a model takes over from the `plan` that trained it."""
    return {"byte_sentinels": True} if plan.get("byte_sentinels") else {}


def stored_sentinels(plan: Mapping[str, Any], tokenizer: PreTrainedTokenizerBase) -> Sequence[int]:
    """The sentinels that the run began with, if they are not today's."""
    return _BYTE_SENTINELS if plan.get("byte_sentinels") and isinstance(tokenizer, ByT5Tokenizer) else ()


def shuffle_seed(plan: Mapping[str, Any], args: TrainingArguments) -> int:
    return data_seed(args) or plan.get("shuffle_seed", 0)


class Format2Digests:
    """That format's digests only sampled their inputs, so it takes the files' times to show that nothing has changed."""

    def __init__(self) -> None:
        self._digests: dict[str, Callable[[], str]] = {}
        self._written: dict[str, float] = {}

    def add_files(self, name: str, sampled: list[Path], used: list[Path]) -> None:
        self._digests[name], self._written[name] = partial(ends_digest, sampled), _last_written(used)

    def add_code(self, name: str, found: CodeDigest, code: Any = None) -> None:
        script = [getattr(sys.modules["__main__"], "__file__", "")] if found.is_in_script else []
        files = filter(os.path.isfile, [*found.files, *script])
        self._written[name] = _last_written(files) if found.is_in_files else math.inf
        self._digests |= {name: partial(_source_digest, code)} if code else {}

    def add_weights(self, model: Any) -> None:
        first = (weight.detach().flatten()[:_SAMPLED_WEIGHTS].tolist() for weight in model.parameters())
        self._digests["weights"] = cache(lambda: digest(list(first)))

    def add_rows(self, name: str) -> None:
        """A dataset has no time."""
        self._written[name] = math.inf

    def _differing(self, recorded: dict[str, str], names: Iterable[str]) -> set[str]:
        return {name for name in names if name in self._digests and self._digests[name]() != recorded.get(name)}

    def changed(self, recorded: dict[str, str]) -> set[str]:
        # The weights of an unfinished run come from its checkpoint.
        return self._differing(recorded, recorded.keys() - {"weights"})

    def doubted(self, recorded: dict[str, str], time: int) -> set[str]:
        later = {name for name, written in self._written.items() if written > time}
        return later | self._differing(recorded, ["weights"])


def _last_written(paths: Iterable[str | Path]) -> int:
    return max((os.stat(path).st_mtime_ns for path in paths), default=0)


def _settings(code: Any) -> list[Any]:
    if isinstance(code, functools.partial):
        bound = [*code.args, *code.keywords.values()]
        return [value for value in bound if isinstance(value, str | int | float)] + _settings(code.func)
    if inspect.isfunction(code):
        held = [*(code.__defaults__ or ()), *inspect.getclosurevars(code).nonlocals.values()]
    else:
        held = list(getattr(getattr(code, "__self__", code), "__dict__", {}).values())
    return [value for value in held if isinstance(value, str | bool | float)]


def _source_digest(code: Any) -> str:
    """Of the module that defines `code` or, in a script, of its own lines."""
    definition = definition_of(code)
    module = inspect.getmodule(definition)
    is_imported = module is not None and module.__name__ != "__main__"
    try:
        source: Any = inspect.getsource(module if module and is_imported else definition)
    except (OSError, TypeError):
        compiled = getattr(definition, "__code__", None)
        source = compiled and (compiled.co_code, compiled.co_names)
    line = definition.__code__.co_firstlineno if is_imported and inspect.isfunction(definition) else None
    return digest(source, line, [] if inspect.isclass(code) else _settings(code))
