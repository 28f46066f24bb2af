"""Classes and functions of the user's own: finding them by name, and telling when they have changed."""

import contextlib
import functools
import hashlib
import importlib
import inspect
import os
import sys
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from .flags import Flags, without


def code_flags(flags: Flags) -> Flags:
    """Those of `flags` that make a run execute code."""
    names = ["model_class", "transform", "trust_remote_code"]
    names += ["objective"] if ":" in (flags.get("objective") or "") else []
    return {name: flags[name] for name in names if flags.get(name)}


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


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


def _definition(code: Any) -> Any:
    while isinstance(code, functools.partial):
        code = code.func
    return code if hasattr(code, "__qualname__") else type(code)


def name_of(code: Any) -> str:
    """The name of a class or a callable. The module is left out: a script is `__main__` only to itself."""
    return _definition(code).__qualname__


def _settings(code: Any) -> list[Any]:
    """The text and numbers that a callable was made with, such as a phonemizer's language."""
    if isinstance(code, functools.partial):
        bound = [*code.args, *code.keywords.values()]
        return [value for value in bound if isinstance(value, str | int | float)] + _settings(code.func)
    if inspect.isfunction(code):
        held = [*(code.__defaults__ or ()), *inspect.getclosurevars(code).nonlocals.values()]
    else:
        held = list(getattr(getattr(code, "__self__", code), "__dict__", {}).values())
    # A whole number in here is as likely to be a counter.
    return [value for value in held if isinstance(value, str | bool | float)]


def code_digest(code: Any) -> str:
    """Changes with the module that defines `code`. In a script or a notebook, only its own lines count."""
    definition = _definition(code)
    module = inspect.getmodule(definition)
    is_imported = module is not None and module.__name__ != "__main__"
    try:
        source: Any = inspect.getsource(module if module and is_imported else definition)
    except (OSError, TypeError):
        compiled = getattr(definition, "__code__", None)
        source = compiled and (compiled.co_code, compiled.co_names)
    # All the lambdas of a module have one name.
    line = definition.__code__.co_firstlineno if is_imported and inspect.isfunction(definition) else None
    return digest(source, line, [] if inspect.isclass(code) else _settings(code))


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
