"""Makes `TrainingArguments` and its subclasses take, and give back, the arguments in `argument_table`."""

import dataclasses
import functools
import inspect
import os
import sys
from collections.abc import Callable, Collection
from importlib.util import find_spec
from types import FrameType
from typing import Any, TypeVar

from .argument_table import OLD_ARGUMENTS, OLD_VALUES, Kept, Renamed, Values
from .notice import warn


Class = TypeVar("Class", bound=type)


def takes_old_arguments(cls: Class) -> Class:
    """The decorator of `TrainingArguments`. It adds no field, so the help, `to_dict` and pickles stay as they are."""

    # `@dataclass` writes a subclass's `__init__` after `__init_subclass__` has run, and it calls no other `__init__`.
    @functools.wraps(vars(cls)["__init__"])
    def new(subclass: type, *args: Any, **kwargs: Any) -> Any:
        for each in subclass.__mro__:
            init = vars(each).get("__init__")
            if issubclass(each, cls) and init and not hasattr(init, "translates") and _takes_fields(init):
                each.__init__ = _translating(init)  # type: ignore[method-assign, misc]
        return super(cls, subclass).__new__(subclass)  # type: ignore[arg-type]

    def set_attribute(self: Any, name: str, value: Any) -> None:
        # What a subclass stores before the fields are set is its own.
        is_old = name in OLD_ARGUMENTS and "output_dir" in vars(self) and name not in vars(self)
        if is_old and name in old_names(type(self)):
            changes, kept = translate({name: value}, vars(self), typed=())
            vars(self).update(changes | kept)
        else:
            super(cls, self).__setattr__(name, value)  # type: ignore[arg-type]

    cls.__new__ = staticmethod(new)  # type: ignore[assignment]
    cls.__getattr__ = _read  # type: ignore[attr-defined]
    cls.__setattr__ = set_attribute  # type: ignore[assignment]
    cls._takes_old_arguments = True  # type: ignore[attr-defined]
    return cls


def old_names(cls: Any) -> list[str]:
    """The old arguments that `cls` takes. One that it declares itself is its own business."""
    if not getattr(cls, "_takes_old_arguments", False):
        return []
    return [name for name in OLD_ARGUMENTS if name not in cls.__dataclass_fields__ and not hasattr(cls, name)]


def old_logging_dir(arguments: Any) -> str | None:
    """The folder that the old argument gives to TensorBoard."""
    folder = "logging_dir" in old_names(type(arguments)) and arguments.logging_dir
    return os.path.expanduser(folder) if folder else None


def translate(old: Values, values: Values, typed: Collection[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """
    Says `old` in today's fields, and warns.

    Args:
        old (`Mapping`):
            The old arguments.
        values (`Mapping`):
            The value that each of today's fields would have without them.
        typed (`Collection[str]`):
            The fields that the user set, and which `old` must therefore not contradict.

    Returns:
        The fields that change, and the old arguments to keep as they are.
    """
    changes: dict[str, Any] = {}
    kept, advice = {}, []
    said = {name: f"`{name}`" for name in typed}
    for name, row in OLD_ARGUMENTS.items():
        if old.get(name) is None:
            continue
        if isinstance(row, Kept):
            kept[name] = old[name]
            advice.append(f"`{name}` {row.advice}")
            continue
        now = {**values, **changes}
        if not agrees(row, old[name], now[row.new]):
            if row.new in said and row.read(now[row.new]) is not None:
                raise ValueError(f"`{name}` disagrees with {said[row.new]}. Pass only `{row.new}`, today's spelling.")
            changes[row.new] = row.write(old[name], now)
        said.setdefault(row.new, f"`{name}`")
        value = changes.get(row.new, now[row.new])
        is_shown = isinstance(value, int | float | str) and not row.new.endswith("_token")
        advice.append(f"`{name}` is now `{row.new}={value!r}`." if is_shown else f"`{name}` is now `{row.new}`.")
    if advice:
        warn(*advice)
    return changes, kept


def agrees(row: Renamed, old_value: Any, new_value: Any) -> bool:
    return old_value == _as_old(row, new_value)


def _as_old(row: Renamed, new_value: Any) -> Any:
    value = row.read(new_value)
    return row.default if value is None else value


def _read(self: Any, name: str) -> Any:
    # Without a warning, because libraries probe for these names on behalf of scripts that use none of them.
    row = OLD_ARGUMENTS.get(name)
    if row is None:
        # Raises the original error again, which may have come from inside a property.
        return object.__getattribute__(self, name)
    return row.default if isinstance(row, Kept) else _as_old(row, getattr(self, row.new))


def _takes_fields(init: Callable[..., None]) -> bool:
    """False for a constructor written by hand, which passes the old arguments on if it takes them at all."""
    wanted = {row.new for row in OLD_ARGUMENTS.values() if isinstance(row, Renamed)}
    return wanted <= inspect.signature(init).parameters.keys()


def _translating(init: Callable[..., None]) -> Callable[..., None]:
    parameters = list(inspect.signature(init).parameters)[1:]

    @functools.wraps(init)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
        for name, old_value, value in OLD_VALUES:
            if name in kwargs and kwargs[name] == old_value:
                warn(f"`{name}={old_value!r}` is now `{name}={value!r}`.")
                kwargs[name] = value
        original = _being_replaced(sys._getframe(1))
        if isinstance(original, type(self)):
            vars(self).update({name: vars(original)[name] for name in old_names(type(self)) if name in vars(original)})
        old = {name: kwargs.pop(name) for name in OLD_ARGUMENTS if name in kwargs and name not in parameters}
        if old:
            given = dict(zip(parameters, args)) | kwargs
            typed = [name for name in given if original is None or given[name] is not getattr(original, name, None)]
            changes, kept = translate(old, _defaults(self) | given, typed)
            vars(self).update(kept)
            # It was the default to report to whatever is installed.
            if "logging_dir" in kept and "report_to" not in given and find_spec("tensorboard"):
                changes["report_to"] = "tensorboard"
            args = tuple(changes.pop(name, value) for name, value in zip(parameters, args)) + args[len(parameters) :]
            kwargs |= changes
        init(self, *args, **kwargs)

    wrapper.translates = True  # type: ignore[attr-defined]
    return wrapper


def _defaults(arguments: Any) -> dict[str, Any]:
    return {
        field.name: field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        for field in dataclasses.fields(arguments)
    }


def _being_replaced(caller: FrameType) -> Any:
    """The object that `dataclasses.replace` is copying, if that is the caller. It passes on nothing but the fields."""
    return caller.f_locals[caller.f_code.co_varnames[0]] if caller.f_globals is vars(dataclasses) else None
