"""Classes and functions of the user's own: finding them by name, and whether the user has agreed to run them."""

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from .digests import digest
from .flags import Flags, without


def code_flags(flags: Mapping[str, Any]) -> Flags:
    """Those of `flags` that make a run execute code."""
    names = ["model_class", "transform", "trust_remote_code"]
    names += ["objective"] if ":" in (flags.get("objective") or "") else []
    return {name: flags[name] for name in names if flags.get(name)}


def import_named(flag: str, spelling: str) -> Any:
    """What `module:name` or `path/to/module.py:name` stands for. The working folder is searched too."""
    module, _, name = spelling.rpartition(":")
    if not module or not name:
        raise ValueError(f"--{flag} must look like `module:name`, not {spelling!r}.")
    folder = Path.cwd()
    if module.endswith(".py"):
        folder, module = Path(module).expanduser().resolve().parent, Path(module).stem
    # It stays there, since spawned workers have to find the module too.
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        imported = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise ValueError(
            f"--{flag} {spelling}: there is no module {module}, in {folder} or installed. Run the command where it "
            "is, or name its file, as in `path/to/module.py:name`."
        ) from None
    try:
        return functools.reduce(getattr, name.split("."), imported)
    except AttributeError:
        raise ValueError(f"--{flag} {spelling}: {imported} has no {name}.") from None


def definition_of(code: Any) -> Any:
    """The function or the class behind a callable."""
    while isinstance(code, functools.partial):
        code = code.func
    return code if hasattr(code, "__qualname__") else type(code)


def name_of(code: Any) -> str:
    """The name of a class or a callable. The module is left out: a script is `__main__` only to itself."""
    return definition_of(code).__qualname__


def _consent(flag: str, value: Any, folder: Path) -> Path:
    return Path(constants.HF_HOME, "pretraining", digest(flag, value, str(folder)))


def remember_consent(flags: Flags, folder: Path) -> None:
    """Notes, outside of `folder`, that this user has named code for the run in it."""
    for flag, value in code_flags(flags).items():
        with contextlib.suppress(OSError):  # Then a resume asks for the flag again.
            note = _consent(flag, value, folder)
            os.makedirs(note.parent, exist_ok=True)
            note.touch()


def without_unasked_code(flags: Flags, folder: Path) -> Flags:
    """The recorded `flags` of the run in `folder`, less those that name code without this user's consent."""
    return without(flags, [name for name, value in code_flags(flags).items() if not has_consent(name, value, folder)])


def has_consent(flag: str, value: Any, folder: Path) -> bool:
    """Whether this user gave that flag to the run in `folder`. Its record cannot say so: anyone may have written it."""
    return _consent(flag, value, folder).exists()
