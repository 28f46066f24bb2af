"""Finds the random generators that a dataset, transform, collator or sampler owns."""

import dis
import functools
import logging
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch


GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_LIBRARIES = sys.stdlib_module_names | {"accelerate", "datasets", "numpy", "pyarrow", "torch", "transformers"}
_LEAVES = (str, bytes, int, float, type(None), np.ndarray, torch.Tensor, type, logging.Logger)
# Large, and no part of the data. Named, because importing them here would be circular.
_DEAD_ENDS = {"PreTrainedModel", "PreTrainedTokenizerBase", "Trainer"}
# A dataset may hold millions of objects. The search is breadth-first, so these limits cut off its rows.
_MAX_ITEMS, _MAX_OBJECTS = 64, 10_000


def is_library_code(definition: Any) -> bool:
    return (definition.__module__ or "").partition(".")[0] in _LIBRARIES


def follows_seed_convention(value: Any) -> bool:
    """Whether `value` is a collator or transform that makes its `generator` from its `seed`."""
    attributes = getattr(value, "__dict__", {})
    if not callable(value) or not isinstance(attributes.get("seed"), int):
        return False
    generator = attributes.get("generator", getattr(type(value), "generator", False))
    return generator is None or isinstance(generator, GENERATORS)


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _global_names(inner)


def _function_members(function: FunctionType) -> Iterator[tuple[Any, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        try:
            yield name, cell.cell_contents
        except ValueError:  # Not assigned yet.
            continue
    yield from enumerate(function.__defaults__ or ())
    yield from (function.__kwdefaults__ or {}).items()
    if not is_library_code(function):
        yield from ((name, function.__globals__.get(name)) for name in _global_names(function.__code__))


def _members(value: Any) -> Iterator[tuple[Any, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        items = enumerate(islice(dict.items(value), _MAX_ITEMS))
        yield from ((key if isinstance(key, str) else index, item) for index, (key, item) in items)
    elif kind in (list, tuple):
        yield from enumerate(value[:_MAX_ITEMS])
    elif issubclass(kind, ModuleType):
        if vars(value).get("__name__", "").partition(".")[0] not in _LIBRARIES:
            yield from (item for item in list(vars(value).items()) if issubclass(type(item[1]), GENERATORS))
    elif kind is FunctionType:
        yield from _function_members(value)
    elif kind in (MethodType, BuiltinMethodType) or kind.__name__ == "cython_function_or_method":
        yield "self", getattr(value, "__self__", None)
        yield "function", getattr(value, "__func__", None)
    elif issubclass(kind, functools.partial):
        yield from {"function": value.func, "args": value.args, "keywords": value.keywords}.items()
    elif not any(base.__name__ in _DEAD_ENDS for base in kind.__mro__):
        # The generators of a `datasets` stream's own steps are seeds for its order, and never advance.
        hidden = "generator" if kind.__module__ == "datasets.iterable_dataset" else None
        if kind.__dictoffset__:
            yield from (item for item in list(vars(value).items()) if item[0] != hidden)
        for base in kind.__mro__:
            if not is_library_code(base):
                yield from ((name, getattr(value, name, None)) for name in vars(base).get("__slots__", ()))
                yield from ((f"{base.__name__}.{name}", item) for name, item in vars(base).items())


def find_generators(owner: object, skip: Iterable[object] = ()) -> dict[str, Any]:
    """
    The generators that `owner` reaches through attributes, closures, partial arguments, and the global variables and
    modules that its functions read, each under a path that is the same in every process. A collator that
    `follows_seed_convention` is listed in place of its generator, which may not exist yet.
    """
    shared = (random.random.__self__, np.random.mtrand._rand, torch.default_generator)  # type: ignore[attr-defined]
    seen = {id(each): each for each in (*shared, *skip)}
    queue: deque[tuple[str, Any]] = deque([("", owner)])
    found = {}
    while queue and len(seen) < _MAX_OBJECTS:
        path, value = queue.popleft()
        if id(value) in seen or issubclass(type(value), random.SystemRandom):
            continue
        seen[id(value)] = value
        if issubclass(type(value), GENERATORS):
            found[path] = value
            continue
        members = [(name, item) for name, item in _members(value) if not issubclass(type(item), _LEAVES)]
        if callable(value) and follows_seed_convention(value):
            found[path] = value
            seen[id(value.generator)] = value.generator
        queue.extend((f"{path}/{name}", item) for name, item in members)
    return found
