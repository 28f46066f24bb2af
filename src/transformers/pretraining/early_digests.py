"""The digests that records of format 2 hold. They sample their inputs, and serve only to recognize such a run."""

import functools
import inspect
import os
from collections.abc import Iterable
from typing import Any

from .own_code import definition_of, digest


_SAMPLED_BYTES, _SAMPLED_WEIGHTS = 4096, 16


def ends_digest(paths: Iterable[str | os.PathLike]) -> str:
    """From each file's size and both its ends."""
    parts = []
    for path in paths:
        with open(path, "rb") as file:
            size, head = os.path.getsize(path), file.read(_SAMPLED_BYTES)
            file.seek(max(size - _SAMPLED_BYTES, 0))
            parts.append(digest(size, head, file.read()))
    return digest(parts)


def first_weights_digest(model: Any) -> str:
    return digest([weight.detach().flatten()[:_SAMPLED_WEIGHTS].tolist() for weight in model.parameters()])


def _settings(code: Any) -> list[Any]:
    if isinstance(code, functools.partial):
        bound = [*code.args, *code.keywords.values()]
        return [value for value in bound if isinstance(value, str | int | float)] + _settings(code.func)
    if inspect.isfunction(code):
        held = [*(code.__defaults__ or ()), *inspect.getclosurevars(code).nonlocals.values()]
    else:
        held = list(getattr(getattr(code, "__self__", code), "__dict__", {}).values())
    return [value for value in held if isinstance(value, str | bool | float)]


def source_digest(code: Any) -> str:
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
