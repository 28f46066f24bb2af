"""
Tells when a class or a function of the user's own has changed. It follows the loaded code to all of the user's that it
can reach, so a script, a helper module and a notebook cell are treated alike.
"""

import dis
import functools
import hashlib
import inspect
import os
import re
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from importlib.util import find_spec
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any
from uuid import uuid4

import numpy as np
import torch
from datasets.fingerprint import Hasher

from ..settings.digests import digest
from ..settings.user_code import definition_of


_PLAIN = (type(None), type(...), int, float, complex, bytes, bytearray, range, slice, np.generic)
# Code that uses these may run other code, which cannot be found by reading it.
_RUNS_OTHER_CODE = {"exec", "globals", "import_module", "__import__"}
# The files that such code names may be its logs.
_WRITES = {"write", "writelines", "write_text", "write_bytes", "touch"}
# Another release of these does not make another run.
_PLATFORM = {__name__.partition(".")[0], "torch", "numpy", "datasets", *sys.stdlib_module_names}
_HEAP_TYPE = 1 << 9

# What a run has made of a digest, as by filling a transform's cache, with the digest from before.
_BEFORE_USE: dict[str, str] = {}


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


class CodeDigest:
    """
    Attributes:
        steady (`str`): Of the user's code and the values that it holds. It is the same at every start.
        files (`set[str]`): The modules that the code is in, other than the script, and the files that it names.
        is_in_files (`bool`): Whether all of the code has a file, as a notebook's has not.
        is_in_script (`bool`): Whether any of it is in the script.
    """

    def __init__(self, *roots: Any) -> None:
        self.files: set[str] = set()
        self.is_in_files, self.is_in_script = True, False
        self._names: set[str] = set()
        self._named_files: set[str] = set()
        self._library_objects: list[Any] = []
        # A package that the user names a function of is theirs, even if it is installed.
        self._own = {
            str(getattr(definition_of(root), "__module__", "builtins")).partition(".")[0] for root in roots
        } - _PLATFORM
        hashed, seen, stack = hashlib.sha256(), {}, list(roots)  # type: ignore[var-annotated]
        while stack:
            value = stack.pop()
            if id(value) in seen:
                hashed.update(b"again %d" % seen[id(value)][0])
                continue
            label, parts = self._split(value)
            if parts and not isinstance(value, tuple | frozenset | CodeType):
                seen[id(value)] = len(seen), value
            hashed.update(repr((label, len(parts))).encode(errors="backslashreplace"))
            stack += parts
        self._steady = hashed.hexdigest()[:16]
        self.steady = _BEFORE_USE.get(self._steady, self._steady)
        self.files |= set() if self._names & _WRITES else self._named_files

    @functools.cached_property
    def _exact(self) -> str:
        if not self._names & _RUNS_OTHER_CODE:
            with suppress(Exception):  # Pickling an object of any library may raise anything.
                return digest(self._steady, Hasher.hash(self._library_objects))
        return uuid4().hex

    @property
    def exact(self) -> str:
        """Also of the libraries' objects that the code holds. It is never the same twice if those cannot be read."""
        return _BEFORE_USE.get(self._exact, self._exact)

    def _is_own(self, module_name: str | None) -> bool:
        """Also notes the module's file."""
        package, file = (
            str(module_name).partition(".")[0],
            getattr(sys.modules.get(str(module_name)), "__file__", None),
        )
        if package in _PLATFORM:
            return False
        self.is_in_files &= bool(file)
        self.is_in_script |= package == "__main__"
        if file and package != "__main__":
            self.files.add(file)
        return package in (*self._own, "__main__") or not _is_installed(file)

    def _split(self, value: Any) -> tuple[Any, list[Any]]:
        """What tells `value` from others of its kind, and the values that it is made of."""
        kind = type(value)
        if isinstance(value, Enum):
            return value.name, [kind]
        if isinstance(value, str | PurePath):
            return self._text(str(value)), []
        if isinstance(value, _PLAIN):
            return value, []
        if isinstance(value, re.Pattern):
            return (value.pattern, value.flags), []
        if isinstance(value, np.ndarray | torch.Tensor):
            return Hasher.hash(value), []
        if isinstance(value, CodeType):
            names = value.co_names, value.co_varnames, value.co_argcount
            return (value.co_code, value.co_exceptiontable, names), list(value.co_consts)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, ModuleType):
            members = vars(value).values() if self._is_own(value.__name__) else ()
            return value.__name__, [each for each in members if isinstance(each, FunctionType | type)]
        if isinstance(value, torch.nn.Module):
            return self._layer(value)
        if isinstance(value, functools.partial):
            return "partial", [value.func, value.args, value.keywords]
        if isinstance(value, property):
            return "property", [value.fget, value.fset]
        if isinstance(value, functools.cached_property | functools.partialmethod):
            return kind.__name__, [value.func]
        if (inspect.isroutine(value) or hasattr(kind, "cache_info")) and not self._has_own_class(value):
            return self._routine(value)
        return self._instance(value)

    def _text(self, text: str) -> str:
        if 1 < len(text) < 1024 and ("." in text or os.sep in text) and os.path.exists(text):
            self._named_files |= {text} if os.path.isfile(text) else set()
            # The project may have been moved.
            return os.path.basename(text) if os.path.isabs(text) else text
        return text

    def _function(self, function: FunctionType) -> tuple[Any, list[Any]]:
        held = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # It is empty.
                held.append(cell.cell_contents)
        if not self._is_own(function.__globals__.get("__name__")):
            # A library's decorator holds the user's function.
            return function.__qualname__, [each for each in held if isinstance(each, FunctionType)]
        codes = list(_nested(function.__code__))
        names = sorted({name for code in codes for name in code.co_names})
        self._names.update(names)
        used, modules = [], set()
        namespaces = [function.__globals__, *map(vars, self._imported(function, codes))]
        while namespaces:
            namespace = namespaces.pop()
            for value in (namespace[name] for name in names if name in namespace and name[:2] != "__"):
                if not isinstance(value, ModuleType) or not self._is_own(value.__name__):
                    used.append(value)
                elif value not in modules:
                    modules.add(value)
                    namespaces.append(vars(value))
                    used += [value] if "getattr" in names else []
        return "function", [function.__code__, function.__defaults__, function.__kwdefaults__, *held, *used]

    def _imported(self, function: FunctionType, codes: list[CodeType]) -> Iterator[ModuleType]:
        """The user's modules that `function` imports only when it is called."""
        steps = [step for code in codes for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for level, names, step in zip(steps, steps[1:], steps[2:]):
            if step.opname == "IMPORT_NAME":
                with suppress(ImportError, ValueError):
                    spec = None if level.argval else find_spec(step.argval.partition(".")[0])
                    if not spec or spec.name in self._own or not is_foreign_module(spec.name, spec.origin):
                        module = __import__(step.argval, function.__globals__, None, names.argval, level.argval)
                        yield from [module] if self._is_own(module.__name__) else []

    def _class(self, kind: type) -> tuple[Any, list[Any]]:
        # `exec` puts its classes among the built-in ones.
        is_made_by_exec = kind.__module__ == "builtins" and kind.__flags__ & _HEAP_TYPE
        if not (is_made_by_exec or self._is_own(kind.__module__)):
            return kind.__qualname__, []
        members = {
            name: value
            for name, value in vars(kind).items()
            if name != "_abc_impl"
            and (name[:2] != "__" or isinstance(value, FunctionType | staticmethod | classmethod))
        }
        return kind.__qualname__, [*kind.__bases__, members]

    def _has_own_class(self, value: Any) -> bool:
        return bool(self._class(type(value))[1])

    def _layer(self, layer: torch.nn.Module) -> tuple[Any, list[Any]]:
        """Without its weights."""
        is_own, hooks = self._is_own(type(layer).__module__), [layer._forward_pre_hooks, layer._forward_hooks]
        settings = {
            name: value
            for name, value in vars(layer).items()
            if name[0] != "_" and name not in ("training", "name_or_path") and not name.endswith("config")
            if isinstance(value, FunctionType | MethodType | functools.partial) or (is_own and _is_setting(value))
        }
        return "layer", [type(layer), settings, dict(layer._modules), *(each for of in hooks for each in of.values())]

    def _routine(self, routine: Any) -> tuple[Any, list[Any]]:
        """A method, a built-in function, or a wrapper such as `staticmethod` and `functools.cache`."""
        name, owner = getattr(routine, "__name__", ""), getattr(routine, "__self__", None)
        # `random.choice` is a method of the generator that all code shares.
        if getattr(sys.modules.get(type(owner).__module__), name, None) is routine:
            return name, []
        return name, [getattr(routine, "__func__", None) or getattr(routine, "__wrapped__", None), owner]

    def _instance(self, value: Any) -> tuple[Any, list[Any]]:
        kind, items = type(value), None
        if isinstance(value, dict):
            items = [each for pair in value.items() for each in pair]
        elif isinstance(value, list | tuple | deque):
            items = list(value)
        elif isinstance(value, set | frozenset):
            items = sorted(value, key=repr)
        if self._has_own_class(value) or kind.__name__ in ("SimpleNamespace", "Namespace"):
            return "object", [kind, object.__getstate__(value), *(items or ())]
        if items is not None:
            return kind.__name__, items
        # A library's object may hold what differs at each start, such as a handle or a temporary folder.
        self._library_objects.append(value)
        settings = getattr(value, "__dict__", {}).items()
        words = {name: each for name, each in settings if isinstance(each, str) and not os.path.isabs(each)}
        held = [each for _, one in settings for each in (one if isinstance(one, list | tuple) else [one])]
        code = [
            each for each in held if isinstance(each, FunctionType) or (callable(each) and self._has_own_class(each))
        ]
        return (kind.__qualname__, words), code


def _is_setting(value: Any) -> bool:
    return isinstance(value, str | int | float) or (isinstance(value, list | tuple) and all(map(_is_setting, value)))


def _is_installed(file: str | None) -> bool:
    return bool({"site-packages", "dist-packages"} & set(PurePath(file or "").parts))


def is_foreign_module(package: str, file: str | None) -> bool:
    return package in _PLATFORM or _is_installed(file)


def replaced_model_code() -> list[Any]:
    """The functions and classes that a program has put in place of those in the library's model files."""
    package, found = __name__.partition(".")[0], []
    for name in sorted(name for name in sys.modules if re.fullmatch(rf"{package}\.models\.\w+\.modeling_\w+", name)):
        members = list(vars(sys.modules[name]).values())
        classes = [each for each in members if isinstance(each, type) and each.__module__ == name]
        for member in (*members, *(member for each in classes for member in vars(each).values())):
            if isinstance(member, FunctionType | type):
                module = member.__module__ if isinstance(member, type) else str(member.__globals__.get("__name__"))
                is_library = _is_installed(getattr(sys.modules.get(module), "__file__", None)) and module != "__main__"
                found += [] if is_library or module.partition(".")[0] in _PLATFORM else [member]
    return found


@contextmanager
def unchanged_by_use(code: Any) -> Iterator[None]:
    """Whatever `code` does to its own values meanwhile does not count as a change, as long as the process lasts."""
    before = CodeDigest(code)
    steady, exact = before.steady, before.exact
    try:
        yield
    finally:
        after = CodeDigest(code)
        _BEFORE_USE.update({after._steady: steady, after._exact: exact})
