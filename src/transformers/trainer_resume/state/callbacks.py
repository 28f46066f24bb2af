"""Carries the state of each `ExportableState` callback over a resume, into the objects that the user passed."""

import inspect
import json
import weakref
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...trainer_callback import ExportableState, TrainerState
from ...training_args import TrainingArguments
from .run_settings import SettingChanges, differences, plain


Fields = dict[str, Any]

# What each callback exported before its first run, by its `id`: the same object may go through several.
_AS_MADE: dict[int, Fields] = {}


def _encode(value: Any) -> Any:
    """For JSON, which would turn tuples into lists and keys into text. Raises a `TypeError` for what it cannot hold."""
    if type(value) is dict:
        return {"dict": [[_encode(key), _encode(each)] for key, each in value.items()]}
    if type(value) in (list, tuple):
        return {type(value).__name__: [_encode(each) for each in value]}
    if value is None or type(value) in (bool, int, str) or isinstance(value, float):
        return value
    raise TypeError(type(value).__name__)


def _decode(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    [(kind, items)] = value.items()
    if kind == "dict":
        return {_decode(key): _decode(each) for key, each in items}
    return (tuple if kind == "tuple" else list)(map(_decode, items))


def _has_numbers_for_keys(value: Any) -> bool:
    """Whether JSON may have turned a key in `value` into text."""
    if isinstance(value, dict):
        return any(key.lstrip("-")[:1].isdigit() or _has_numbers_for_keys(each) for key, each in value.items())
    return isinstance(value, list) and any(map(_has_numbers_for_keys, value))


def _fields(exported: Any) -> Fields:
    if not isinstance(exported, Mapping):
        return {"state": exported}
    parts = [exported[key] for key in ("args", "attributes") if isinstance(exported.get(key), Mapping)]
    return {str(name): value for part in parts or [exported] for name, value in part.items()}


def _given(callback: Any, exported: Any) -> Fields:
    """The exported values that the user chooses."""
    names = {*inspect.signature(type(callback).__init__).parameters}
    if isinstance(exported, Mapping) and isinstance(exported.get("args"), Mapping):
        names |= exported["args"].keys()
    return {name: plain(value) for name, value in _fields(exported).items() if name in names}


def _is_attribute(callback: Any, name: str, exported: Any) -> bool:
    """Whether `exported` is the attribute `name` as it stands, and not something that was made from it."""
    if name not in vars(callback):
        return False
    value = vars(callback)[name]
    try:
        if isinstance(value, set):
            value = list(exported) if value == set(exported) else value
        elif isinstance(value, deque):
            value = list(value)
        elif isinstance(value, dict) and isinstance(exported, dict):
            value, exported = dict(value), dict(exported)
        return json.dumps(_encode(value)) == json.dumps(_encode(exported))
    except (TypeError, ValueError):
        return False


def _set(callback: Any, name: str, value: Any) -> None:
    """A container is filled in place: it keeps its type, and the script may hold it too."""
    own = getattr(callback, name)
    if isinstance(own, list | deque | set) and isinstance(value, list | tuple):
        fill = own.update if isinstance(own, set) else own.extend
        own.clear()
        fill(value)
    elif isinstance(own, dict) and isinstance(value, dict):
        own.clear()
        own.update(value)
    else:
        setattr(callback, name, tuple(value) if isinstance(own, tuple) and isinstance(value, list) else value)


def _entry(callback: Any) -> Fields:
    """The callback's state as it exports it, and under `values` the part that can be put back, with its types."""
    exported = callback.state()
    values = {name: value for name, value in _fields(exported).items() if _is_attribute(callback, name, value)}
    return {
        "class": type(callback).__name__,
        "given": _given(callback, exported),
        "state": plain(exported),
        "values": {name: _encode(dict(value) if isinstance(value, dict) else value) for name, value in values.items()},
    }


def _put(callback: Any, entry: Fields, names: set[str]) -> None:
    exported = _fields(callback.state())
    wrong = names & differences(_fields(entry["state"]), exported).keys()
    if wrong and inspect.getattr_static(callback, "from_state") is not vars(ExportableState)["from_state"]:
        rebuilt = vars(type(callback).from_state(entry["state"]))
        for name in wrong & rebuilt.keys():
            setattr(callback, name, rebuilt[name])
        return
    for name in wrong & entry["values"].keys():
        if _is_attribute(callback, name, exported[name]):
            _set(callback, name, _decode(entry["values"][name]))


def _entries_in_state(state: TrainerState, callback: Any) -> list[Fields]:
    """For a checkpoint without a record. Where a class has several callbacks, earlier releases list all their saves."""
    saved = state.stateful_callbacks.get(type(callback).__name__, [])  # type: ignore[union-attr]
    entries = []
    for each in saved if isinstance(saved, list) else [saved]:
        values = {name: _encode(value) for name, value in _fields(each).items() if not _has_numbers_for_keys(value)}
        entries.append({"given": _given(callback, each), "state": each, "values": values})
    return entries


def _pair(given: Sequence[Fields], entries: Sequence[Fields]) -> list[Fields | None]:
    """An entry for each callback of one class: the last that were given the same, or else the last that are left."""
    keys = [json.dumps(each, sort_keys=True) for each in given]
    pools: dict[str | None, list[Fields]] = {}
    for entry in entries:
        key = json.dumps(entry["given"], sort_keys=True)
        pools.setdefault(key if key in keys else None, []).append(entry)
    wanted = [key if key in pools else None for key in keys]
    last = {key: iter(pools.get(key, [])[-count:]) for key, count in Counter(wanted).items()}
    return [next(last[key], None) for key in wanted]


def _exportable(callbacks: Iterable[Any]) -> list[Any]:
    return [each for each in callbacks if isinstance(each, ExportableState)]


class CarriedCallbacks:
    """
    The stateful callbacks of one call of [`Trainer.train`]. It is made before `on_train_begin` and restores after it, so
    that what a callback restores by itself there is seen, and left alone.
    """

    def __init__(self, callbacks: Iterable[Any] = ()) -> None:
        self._callbacks = _exportable(callbacks)
        exported = [each.state() for each in self._callbacks]
        self._given = {id(each): _given(each, state) for each, state in zip(self._callbacks, exported)}
        self._before_begin = {id(each): plain(_fields(state)) for each, state in zip(self._callbacks, exported)}
        self._carried: list[tuple[Any, set[str]]] = []
        for each in self._callbacks:
            if id(each) not in _AS_MADE:
                _AS_MADE[id(each)] = self._before_begin[id(each)]
                weakref.finalize(each, _AS_MADE.pop, id(each))

    def record(self, callbacks: Iterable[Any], args: TrainingArguments, changes: SettingChanges) -> None:
        entries = []
        for callback in _exportable(callbacks):
            entries.append(entry := _entry(callback))
            entry["given"] = self._given.get(id(callback), entry["given"])
            # With the flag, Trainer may have made the callback from a checkpoint.
            entry["made"] = {} if args.restore_callback_states_from_checkpoint else _AS_MADE.get(id(callback), {})
        if changes.now:
            changes.now["callbacks"] = entries

    def restore(self, args: TrainingArguments, state: TrainerState, changes: SettingChanges) -> None:
        # `True` has had Trainer make the callbacks anew, and `False` asks for none of their state.
        if args.restore_callback_states_from_checkpoint is not None:
            return
        for name in dict.fromkeys(type(each).__name__ for each in self._callbacks):
            alike = [each for each in self._callbacks if type(each).__name__ == name]
            if "callbacks" in changes.before:
                entries = [entry for entry in changes.before["callbacks"] if entry["class"] == name]
            else:
                entries = _entries_in_state(state, alike[0])
            for callback, entry in zip(alike, _pair([self._given[id(each)] for each in alike], entries)):
                if entry is not None:
                    self._restore_one(callback, entry, changes)

    def _restore_one(self, callback: Any, entry: Fields, changes: SettingChanges) -> None:
        kind = type(callback).__name__
        # An attribute that starts at another value follows from an argument that goes by another name.
        before, now = entry.get("made", {}) | entry["given"], _AS_MADE[id(callback)] | self._given[id(callback)]
        unsaved = differences(_fields(entry["state"]), now)
        changed = {name: values for name, values in differences(before, now).items() if name in unsaved}
        changes.name({f"{kind}.{name}": values for name, values in changed.items()})
        set_by_itself = differences(self._before_begin[id(callback)], _fields(callback.state()))
        names = _fields(entry["state"]).keys() - changed.keys() - set_by_itself.keys()
        self._carried.append((callback, names))
        _put(callback, entry, names)
        if left := differences(_fields(entry["state"]), _fields(callback.state())).keys() - changed.keys():
            changes.say(
                f"{kind} goes on with its own {', '.join(f'`{name}`' for name in sorted(left))}, not the checkpoint's. "
                "Only attributes that `state()` exports as they are, or that `from_state` rebuilds, are carried over, "
                "unless `on_train_begin` sets them."
            )

    def hold(self) -> list[tuple[Any, Fields, set[str]]]:
        """What was carried over, as it is now. The epoch that was under way is about to begin for the second time."""
        return [(callback, _entry(callback), names) for callback, names in self._carried]

    def put_back(self, held: Iterable[tuple[Any, Fields, set[str]]]) -> None:
        for callback, entry, names in held:
            _put(callback, entry, names)
