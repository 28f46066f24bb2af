"""One worker's pass over a `datasets` stream."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import ModuleType
from typing import Any

from torch.utils.data import get_worker_info

from ...utils import is_datasets_available
from ..data.loader_tracker import is_stateful
from ..data.randomness import Noise
from ..data.serialization import Unsaveable
from ..data.stream_reader import StreamReader


def _steps() -> ModuleType:
    # Imported late, because it needs `datasets`, and fails on a release that lacks what it builds on.
    from . import datasets_steps

    return datasets_steps


class DatasetsReader(StreamReader):
    """Reads a `datasets.IterableDataset`, and seeds each call of its functions from that call's place in it."""

    remembers = False

    def __init__(self, dataset: Any, noise: Noise, rank: int | None) -> None:
        super().__init__(dataset, noise, rank)
        self._description = _steps().describe(dataset)

    def describe(self) -> str:
        return self._description

    def is_outdated(self) -> bool:
        return _steps().has_own_start(self.dataset)

    def starting_worker(self, worker: int) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()

    @contextmanager
    def reading(self) -> Iterator[None]:
        with self.noise.borrowed():
            yield

    def open(self, epoch: int, worker: int, state: Any = None) -> Iterator[Any]:
        self._stream = _steps().resumable_copy(self.dataset, self.noise, epoch, self.rank)
        if state is not None:
            self._stream.load_state_dict(state)
        return iter(self._stream)

    def state(self) -> Any:
        state = self._stream.state_dict()
        if get_worker_info() is None:
            _steps().publish_state(self.dataset, state)
        return state


class WrapperReader(StreamReader):
    """
    Reads a user's iterable whose `state_dict` relies on those of the shuffled `datasets` streams in its attributes,
    which would lose their buffers. While it is being read, exact copies take their place.
    """

    def __init__(self, dataset: Any, noise: Noise, rank: int | None, streams: dict[str, Any]) -> None:
        super().__init__(dataset, noise, rank)
        self._noises = {name: Noise(stream, noise.seed) for name, stream in streams.items()}
        self._swaps: dict[str, tuple[Any, Any]] = {}

    def is_outdated(self) -> bool:
        return any(_steps().has_own_start(noise.owner) for noise in self._noises.values())

    def _swap(self, to_copies: bool) -> None:
        for name, pair in self._swaps.items():
            old, new = pair if to_copies else reversed(pair)
            if vars(self.dataset).get(name) is old:
                vars(self.dataset)[name] = new

    @contextmanager
    def _copies(self) -> Iterator[None]:
        self._swap(to_copies=True)
        try:
            yield
        finally:
            self._swap(to_copies=False)

    @contextmanager
    def reading(self) -> Iterator[None]:
        with super().reading(), self._copies():
            yield

    def open(self, epoch: int, worker: int, state: Any = None) -> Iterator[Any]:
        self._swap(to_copies=False)
        initial = {id(self.noise.found.get(path)): each for path, each in self.noise.initial.items()}
        for noise in self._noises.values():
            noise.origin = self.noise.origin
            if noise.origin.shifts is not None:
                # The checkpoint knows how these generators began the run, which may have been after an earlier one.
                noise.start_from({path: initial.get(id(each)) for path, each in noise.found.items()})
        self._swaps = {
            name: (noise.owner, _steps().resumable_copy(noise.owner, noise, epoch, None))
            for name, noise in self._noises.items()
        }
        self._swap(to_copies=True)
        return super().open(epoch, worker, state)

    def state(self) -> Any:
        if get_worker_info() is None:
            for stream, copy in self._swaps.values():
                _steps().publish_state(stream, copy.state_dict())
        with self._copies():
            return super().state()


def _check(stream: Any) -> None:
    from .datasets_self_test import release_is_known

    if not release_is_known():
        raise Unsaveable("this release of `datasets` shuffles, maps or saves in a way that Trainer does not know")
    _steps().check_datasets(stream)


def open_reader(dataset: Any, noise: Noise, rank: int | None) -> StreamReader:
    """The best `StreamReader` for `dataset`. One that has to be replayed knows why."""
    reader = StreamReader(dataset, noise, rank)
    if not is_datasets_available():
        return reader
    import datasets

    try:
        if is_stateful(dataset):
            shuffled = {
                name: value
                for name, value in getattr(dataset, "__dict__", {}).items()
                if isinstance(value, datasets.IterableDataset) and _steps().has_shuffle_buffer(value)
            }
            for stream in shuffled.values():
                _check(stream)
            return WrapperReader(dataset, noise, rank, shuffled) if shuffled else reader
        if isinstance(dataset, datasets.IterableDataset):
            if type(dataset).__iter__ is not datasets.IterableDataset.__iter__:
                raise Unsaveable(f"`{type(dataset).__name__}` has an `__iter__` of its own, but no `state_dict`")
            _check(dataset)
            return DatasetsReader(dataset, noise, rank)
    except Unsaveable as problem:
        reader.problem = str(problem)
    except Exception as error:  # Another release can fail in any way, and training must go on.
        reader.problem = f"Trainer does not know the streams of `datasets` {datasets.__version__} ({error!r})"
    return reader
