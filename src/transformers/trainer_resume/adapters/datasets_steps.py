"""
Everything that depends on private parts of `datasets`: a stream's steps, changed so that it resumes exactly.

A stream is a tree of steps, each with a state. Three things keep that state from being enough, and are replaced here
in a copy of the tree: the shuffle buffer is not in it, an interleaving runs its sources in threads that race for the
global generators, and a function that is called again after a resume would draw other random numbers.
`datasets_self_test.py` tries all of this on the installed release before it is used.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass, replace
from typing import Any

import datasets.iterable_dataset as steps
import numpy as np
import pyarrow as pa

from ..data.randomness import Noise, derive_seed, get_global_states
from ..data.serialization import Frozen, Unsaveable


_KNOWN_STEPS = {
    f"{name}ExamplesIterable"
    for name in (
        " Arrow BufferShuffled CyclingMultiSources Filtered Formatted HorizontallyConcatenatedMultiSources "
        "InterleavedShards Mapped RandomlyCyclingMultiSources RebatchedArrow Repeat Skip Step Take "
        "VerticallyConcatenatedMultiSources"
    ).split(" ")
} | {"SelectColumnsIterable"}
# A generator that draws no random number for this many rows of a shard is taken to draw none.
_PROBED_ROWS = 8


def _children(step: Any) -> list[Any]:
    return [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", [])


def _walk(step: Any) -> Iterator[Any]:
    yield step
    for child in _children(step):
        yield from _walk(child)


def _is_map(step: Any) -> bool:
    return isinstance(step, steps.MappedExamplesIterable)


def _is_generator(step: Any) -> bool:
    builder = getattr(getattr(step, "generate_examples_fn", None), "__self__", None)
    return type(builder).__name__ == "Generator"


@dataclass(frozen=True)
class _StepSeeds:
    """Seeds a step from where it is in the run. `laps` read how often the steps above it have started it afresh."""

    noise: Noise
    path: tuple[object, ...]
    laps: tuple[Callable[[], int], ...] = ()

    def below(self, *names: object, lap: Callable[[], int] | None = None) -> "_StepSeeds":
        return replace(self, path=(*self.path, *names), laps=(*self.laps, lap) if lap else self.laps)

    def reseed(self, *key: object) -> None:
        self.noise.reseed(self.path, [lap() for lap in self.laps], *key)


def _seed_map(step: Any, seeds: _StepSeeds) -> None:
    function, wants_indices = step.function, step.with_indices

    def seeded(*args: Any, **kwargs: Any) -> Any:
        seeds.reseed(args[-1][:1] if step.batched else args[-1])
        return function(*(args if wants_indices else args[:-1]), **kwargs)

    if not inspect.iscoroutinefunction(function):
        step.function, step.with_indices = seeded, True


def _seed_generator(step: Any, seeds: _StepSeeds) -> None:
    generate = step.generate_examples_fn

    def states() -> str:
        return repr((get_global_states(), seeds.noise.states()))

    def seeded(**kwargs: Any) -> Iterator[Any]:
        # A resume runs the shard's generator from its start, so seeding every row would slow down all generators.
        shard, rows = step._state_dict["shard_idx"], generate(**kwargs)
        index, draws = 0, False
        while draws or index < _PROBED_ROWS:
            seeds.reseed(shard, index)
            before = None if draws else states()
            if (row := next(rows, None)) is None:
                return
            index, draws = index + 1, draws or before != states()
            yield row
        yield from rows

    step.generate_examples_fn = seeded


class _Wrapper(steps._BaseExamplesIterable):
    """A step that looks like `self.like` to the steps above it."""

    like: Any
    _state_dict: Any
    is_typed = property(lambda self: self.like.is_typed)
    features = property(lambda self: self.like.features)
    num_shards = property(lambda self: self.like.num_shards)
    sleep_on_threads_shutdown = property(lambda self: self.like.sleep_on_threads_shutdown)
    iter_arrow = property(lambda self: self._iter_arrow if self.like.iter_arrow else None)

    def __iter__(self) -> Iterator[Any]:
        return self._run(arrow=False)

    def _iter_arrow(self) -> Iterator[Any]:
        return self._run(arrow=True)

    def _run(self, arrow: bool) -> Iterator[Any]:
        raise NotImplementedError


def _read(step: Any, arrow: bool) -> Iterator[Any]:
    return step.iter_arrow() if arrow else iter(step)


class _Interleave(_Wrapper):
    """Takes turns among sources as `like` does, without threads."""

    def __init__(self, like: Any) -> None:
        super().__init__()
        self.like = like

    def _init_state_dict(self) -> dict[str, Any]:
        self._state_dict = self.like._init_state_dict()
        self._state_dict["laps"] = [0] * len(self.like.ex_iterables)
        return self._state_dict

    def _run(self, arrow: bool) -> Iterator[Any]:
        state, sources = self._state_dict, self.like.ex_iterables
        restarts = self.like.stopping_strategy != "all_exhausted_without_replacement"
        readers: dict[int, Iterator[Any]] = {}
        ahead: dict[int, Any] = {}
        for turn in self.like._get_indices_iterator():
            if self.like.bool_strategy_func(state["is_exhausted"]):
                return
            if state["is_exhausted"][turn] and not restarts:
                continue
            source = sources[turn]
            if turn not in readers:
                if state["previous_states"][turn] is None:
                    source._init_state_dict()
                else:
                    source.load_state_dict(state["previous_states"][turn])
                readers[turn] = _read(source, arrow)
                ahead[turn] = next(readers[turn], None)
            # A source counts as exhausted as soon as its last row is taken, which needs one row of look-ahead.
            item, state["previous_states"][turn] = ahead[turn], source.state_dict()
            ahead[turn] = next(readers[turn], None)
            if ahead[turn] is None:
                state["is_exhausted"][turn] = True
                if restarts:
                    del readers[turn]
                    state["previous_states"][turn] = None
                    state["laps"][turn] += 1
            if item is not None:
                yield item


def _join(pieces: list[Any], arrow: bool) -> Any:
    return pa.concat_tables(pieces) if arrow else [row for piece in pieces for row in piece]


def _pick(rows: Any, indices: Sequence[int] | np.ndarray, arrow: bool) -> Any:
    return rows.take(np.asarray(indices, dtype=np.int64)).combine_chunks() if arrow else [rows[i] for i in indices]


def _table_to_bytes(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


class _Shuffle(_Wrapper):
    """
    Shuffles as `like` does: each round fills the buffer, permutes it, and lets all but half a buffer go.

    The state is the start of the current round, and how much of the round has gone out. If a function made the rows,
    they are saved: those left over, and as soon as the buffer is full again, all of it. Otherwise reading them again is
    cheap, and only their serial numbers are saved, with the source's state at the start of each round that they came in.
    """

    def __init__(self, like: Any) -> None:
        super().__init__()
        self.like, self.ex_iterable = like, like.ex_iterable
        self.saves_rows = False

    def _init_state_dict(self) -> dict[str, Any]:
        self._state_dict = {"unshuffled": self.ex_iterable._init_state_dict(), "round": None, "sent": 0}
        return self._state_dict

    def _pieces(self, arrow: bool) -> Iterator[Any]:
        return (item if arrow else [item] for _, item in _read(self.ex_iterable, arrow))

    def _reopen(self, start: dict[str, Any], arrow: bool) -> tuple[list[Any], Iterator[Any]]:
        """The rows left over at `start`, as a list of pieces, and the pieces that follow."""
        serial, source_state = start["marks"][0]
        self.ex_iterable.load_state_dict(source_state)
        self._state_dict["unshuffled"] = self.ex_iterable._state_dict
        pieces = self._pieces(arrow)
        if not len(start["serials"]):
            return [], pieces
        if self.saves_rows:
            return [pa.ipc.open_stream(start["rows"]).read_all() if arrow else start["rows"]], pieces
        wanted, found = set(start["serials"].tolist()), []
        while serial < start["marks"][-1][0]:
            if (piece := next(pieces, None)) is None:
                raise ValueError(
                    "The dataset has fewer rows than when the checkpoint was saved. Restore it, or set "
                    "`ignore_data_skip=True` to read it from its start."
                )
            if here := [index for index in range(len(piece)) if serial + index in wanted]:
                found.append(_pick(piece, here, arrow))
            serial += len(piece)
        return [_pick(_join(found, arrow), start["serials"].argsort().argsort(), arrow)], pieces

    def _run(self, arrow: bool) -> Iterator[Any]:
        state, size, rng = self._state_dict, self.like.buffer_size, deepcopy(self.like.generator)
        if state["round"] is None:
            start = {
                "rng": rng.bit_generator.state,
                "serials": np.arange(0),
                "marks": [(0, self.ex_iterable.state_dict())],
            }
            state["round"] = Frozen(start)
        start = state["round"].thaw()
        rng.bit_generator.state = start["rng"]
        serials, marks = start["serials"], start["marks"]
        buffer, pieces = self._reopen(start, arrow)
        is_filled = start.get("is_filled", False)

        def record(rows: Any, **more: Any) -> dict[str, Any]:
            saved = {"rows": _table_to_bytes(rows) if arrow else rows} if self.saves_rows else {}
            return {"rng": rng.bit_generator.state, "serials": serials, "marks": marks, **saved, **more}

        while True:
            held = len(serials)
            for piece in () if is_filled else pieces:
                buffer.append(piece)
                held += len(piece)
                if held >= size:
                    break
            if not held:
                return
            rows, is_full = _join(buffer, arrow), held >= size
            if not is_filled:
                read = marks[-1][0] + held - len(serials)
                serials = np.concatenate([serials, np.arange(marks[-1][0], read)])
                marks = [*([] if self.saves_rows else marks), (read, self.ex_iterable.state_dict())]
                if self.saves_rows:
                    state["round"].revise(record(rows, is_filled=True))
            order, cut = rng.permutation(held), held - size // 2 if is_full else held
            leaving, kept = _pick(rows, order[:cut], arrow), _pick(rows, order[cut:], arrow)
            serials, is_filled = serials[order[cut:]], False
            if not self.saves_rows:
                oldest = serials.min(initial=marks[-1][0])
                marks = marks[max(index for index, (serial, _) in enumerate(marks) if serial <= oldest) :]
            following = record(kept)
            items = [leaving] if arrow else leaving
            for index in range(state["sent"], len(items)):
                state["sent"] = index + 1
                if is_full and index == len(items) - 1:
                    state["round"], state["sent"] = Frozen(following), 0
                yield 0, items[index]
            if not is_full:
                return
            buffer = [kept]


def _rewrite(step: Any, seeds: _StepSeeds) -> Any:
    """A copy of the tree under `step`, with the replacements."""
    if isinstance(step, steps.InterleavedShardsExamplesIterable):
        return _rewrite(step._interleave_shards(), seeds)
    has_maps, has_generators = any(map(_is_map, _walk(step))), any(map(_is_generator, _walk(step)))
    step = copy(step)
    is_serial = isinstance(step, steps.CyclingMultiSourcesExamplesIterable) and (has_maps or has_generators)

    def lap(index: int) -> Callable[[], int] | None:
        if isinstance(step, steps.RepeatExamplesIterable):
            return lambda: step._state_dict["repeat_index"]
        return (lambda: step._state_dict["laps"][index]) if is_serial else None

    children = [_rewrite(child, seeds.below(index, lap=lap(index))) for index, child in enumerate(_children(step))]
    if hasattr(step, "ex_iterable"):
        step.ex_iterable = children[0]
    elif children:
        step.ex_iterables = children
    if isinstance(step, steps.BufferShuffledExamplesIterable):
        shuffle = _Shuffle(step)
        shuffle.saves_rows = has_maps
        return shuffle
    if _is_map(step):
        _seed_map(step, seeds)
    elif _is_generator(step):
        _seed_generator(step, seeds)
    return _Interleave(step) if is_serial else step


class _Root(_Wrapper):
    """Lets `datasets` reorder and shard its own steps, and rewrites them only when they are about to run."""

    def __init__(self, ex_iterable: Any, seeds: _StepSeeds) -> None:
        super().__init__()
        self.ex_iterable, self.seeds = ex_iterable, seeds

    @property
    def like(self) -> Any:  # type: ignore[override]
        return self.ex_iterable

    def shuffle_data_sources(self, generator: np.random.Generator) -> "_Root":
        return _Root(self.ex_iterable.shuffle_data_sources(generator), self.seeds)

    def shard_data_sources(self, num_shards: int, index: int, contiguous: bool = True) -> "_Root":
        shard = self.ex_iterable.shard_data_sources(num_shards, index, contiguous=contiguous)
        return _Root(shard, self.seeds.below(f"shard {index}"))

    def _init_state_dict(self) -> dict[str, Any]:
        self._rewritten = _rewrite(self.ex_iterable, self.seeds)
        # A worker first loads its state into the unsharded stream, which it does not fit. A tuple is loaded unread.
        self._state_dict = {"rewritten": (self._rewritten._init_state_dict(),)}
        return self._state_dict

    def _run(self, arrow: bool) -> Iterator[Any]:
        self._state_dict["rewritten"] = (self._rewritten.load_state_dict(*self._state_dict["rewritten"]),)
        yield from _read(self._rewritten, arrow)


def check_datasets(dataset: Any) -> None:
    """Raises `Unsaveable` unless `dataset` is made of steps that this module knows."""
    if dataset._starting_state_dict:
        raise Unsaveable("the stream was given a state of its own with `load_state_dict`")
    for step in _walk(dataset._ex_iterable):
        if type(step).__name__ not in _KNOWN_STEPS or getattr(step, "is_batch_accumulate_arrow_table_function", False):
            raise Unsaveable(f"the stream has a step whose state Trainer does not know, `{type(step).__name__}`")


def has_own_start(dataset: Any) -> bool:
    """Whether the script has loaded a state into `dataset` for its present epoch."""
    return bool(dataset._starting_state_dict) and dataset._starting_state_dict["epoch"] == dataset.epoch


def has_shuffle_buffer(dataset: Any) -> bool:
    return any(isinstance(step, steps.BufferShuffledExamplesIterable) for step in _walk(dataset._ex_iterable))


def describe(dataset: Any) -> str:
    """A short name for the shape of the stream, which changes with its steps, sizes and seeds."""
    shape = []
    for step in _walk(dataset._ex_iterable):
        generator = getattr(step, "generator", None)
        sizes = [getattr(step, name, None) for name in ("buffer_size", "batch_size", "max_input_shards")]
        shape.append((type(step).__name__, step.num_shards, sizes, generator and generator.bit_generator.state))
    code = f"{derive_seed(shape):032x}"[:6]
    return f"a stream of {dataset.num_shards} shards (steps and seeds {code})"


def resumable_copy(dataset: Any, noise: Noise, epoch: int, rank: int | None) -> Any:
    """A stream with the same rows in the same order, whose `state_dict` is exact."""
    # Ranks that take turns at the same rows must filter them alike. If they take shards, `_Root` tells them apart.
    seeds = _StepSeeds(noise, (epoch, None if dataset._distributed else rank))
    stream = object.__new__(type(dataset))
    vars(stream).update(vars(dataset), _ex_iterable=_Root(dataset._ex_iterable, seeds), _starting_state_dict=None)
    return stream


def _native(state: Any) -> Any:
    if isinstance(state, list):
        return [_native(item) for item in state]
    if not isinstance(state, dict):
        return state
    if "rewritten" in state:
        return _native(*state["rewritten"])
    if "unshuffled" in state:
        return _native(state["unshuffled"])
    return {key: _native(item) for key, item in state.items() if key != "laps"}


def publish_state(dataset: Any, state: dict[str, Any]) -> None:
    """Keeps the user's own `dataset.state_dict()` as current as if `dataset` had been read, and not its copy."""
    dataset._state_dict = _native(state)
