"""Carries the data's state from workers to the main process, and from there into JSON, which can hold no code."""

import base64
import copyreg
import datetime
import hashlib
import io
import itertools
import os
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch


_PLAIN = {type(None), bool, int, float, str}
_TAG = "__type__"
_serials = itertools.count()


class Unsaveable(Exception):
    """The position in the data cannot be saved. The message completes "... because"."""


def _part(index: int) -> None:
    """Stands for a nested `Frozen` in the bytes of the one around it."""


class Frozen:
    """
    A copy of a value as it is now, which later costs nothing to copy again.

    The bytes are a pickle, but never reach a file. A `Frozen` inside the value is kept by reference in `parts`, so
    that a large part that seldom changes is pickled once, and sent between processes once.
    """

    def __init__(self, value: Any) -> None:
        self.token, self.revision = (os.getpid(), next(_serials)), 0
        self.parts: list[Any] = []
        self.problem: str | None = None
        file = io.BytesIO()
        pickler = pickle.Pickler(file, pickle.HIGHEST_PROTOCOL)
        pickler.dispatch_table = {**copyreg.dispatch_table, Frozen: self._refer}  # type: ignore[attr-defined]
        try:
            pickler.dump(value)
        except Exception as error:  # Arbitrary objects fail in arbitrary ways, and training must go on.
            self.problem = f"the dataset's state cannot be copied ({error})"
        self.data = file.getvalue()

    def _refer(self, part: "Frozen") -> tuple[Callable[[int], None], tuple[int]]:
        self.parts.append(part)
        return _part, (len(self.parts) - 1,)

    def revise(self, value: Any) -> None:
        """Puts an equivalent `value` in this one's place, also in the copies that were taken earlier."""
        # In one assignment, since a worker's queue may be pickling this in another thread.
        self.__dict__ = vars(Frozen(value)) | {"token": self.token, "revision": self.revision + 1}

    def __deepcopy__(self, memo: object) -> "Frozen":
        return self

    def thaw(self) -> Any:
        if self.problem:
            raise Unsaveable(self.problem)
        parts = self.parts

        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                return parts.__getitem__ if (module, name) == (__name__, "_part") else super().find_class(module, name)

        return Unpickler(io.BytesIO(self.data)).load()


class Channel:
    """One end of the way from a worker to the main process. It leaves out the parts that the last state had too."""

    def __init__(self) -> None:
        self._sent: dict[tuple[int, int], int] = {}
        self._received: dict[tuple[int, int], Frozen] = {}

    def send(self, state: Frozen) -> Frozen:
        parts = state.parts
        state.parts = [part.token if self._sent.get(part.token) == part.revision else part for part in parts]
        self._sent = {part.token: part.revision for part in parts}
        return state

    def receive(self, state: Frozen) -> Frozen:
        state.parts = [self._known(part) for part in state.parts]
        self._received = {part.token: part for part in state.parts}
        return state

    def _known(self, part: Any) -> Frozen:
        if not isinstance(part, Frozen):
            return self._received[part]
        known = self._received.get(part.token, part)
        known.__dict__ = vars(part)
        return known


def _tagged(kind: str, *fields: Any) -> dict[str, Any]:
    return {_TAG: kind, "fields": [encode(field) for field in fields]}


def encode(value: Any) -> Any:
    """`value` in JSON's types. Raises `Unsaveable` if `decode` could not bring it back."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is list:
        return value if _PLAIN.issuperset(map(type, value)) else [encode(item) for item in value]
    if kind in (tuple, set):
        return _tagged(kind.__name__, list(value))
    if kind is bytes:
        return _tagged("bytes", base64.b64encode(value).decode())
    if kind in (datetime.datetime, datetime.date):
        return _tagged(kind.__name__, value.isoformat())
    if kind is Frozen:
        return _tagged("frozen", value.thaw())
    if isinstance(value, Mapping):
        if _TAG not in value and all(type(key) is str for key in value):
            return {key: encode(item) for key, item in value.items()}
        return _tagged("dict", [list(item) for item in value.items()])
    if kind is torch.Tensor and value.layout == torch.strided:
        return _tagged("tensor", safetensors.torch.save({"value": value.detach().cpu().contiguous()}))
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSUmM" and value.itemsize:
        return _tagged("array" if kind is np.ndarray else "scalar", value.tobytes(), value.dtype.str, value.shape)
    raise Unsaveable(f"the dataset's state holds a `{kind.__name__}`, which cannot be saved without pickling")


def _array(data: bytes, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    return np.frombuffer(data, dtype).reshape(shape).copy()


_DECODERS: dict[str, Callable[..., Any]] = {
    "array": _array,
    "bytes": base64.b64decode,
    "date": datetime.date.fromisoformat,
    "datetime": datetime.datetime.fromisoformat,
    "dict": dict,
    "frozen": Frozen,
    "scalar": lambda *fields: _array(*fields)[()],
    "set": set,
    "tensor": lambda data: safetensors.torch.load(data)["value"].clone(),
    "tuple": tuple,
}


def decode(entry: dict[str, Any]) -> Any:
    """The `object_hook` with which `json` undoes `encode`."""
    return _DECODERS[entry[_TAG]](*entry["fields"]) if _TAG in entry else entry


def fingerprint(value: Any) -> str:
    """A hash of the numbers and text in a batch."""
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
        value = (tuple(value.shape), value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy())
    if isinstance(value, Mapping):
        content = repr(sorted((str(key), fingerprint(item)) for key, item in value.items())).encode()
    elif isinstance(value, list | tuple):
        content = repr([item if type(item) in _PLAIN else fingerprint(item) for item in value]).encode()
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        content = value.tobytes()
    else:
        content = repr(value if type(value) in _PLAIN else type(value).__name__).encode()
    return hashlib.blake2b(content, digest_size=8).hexdigest()
