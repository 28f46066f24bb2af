"""Divides a source's passages among a fixed number of lanes, anew for each epoch."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from .shards import Passage, Shards


# Its multiples fall more evenly into any part of a circle than those of another number.
_GOLDEN = (math.sqrt(5) - 1) / 2


class Bookmark(NamedTuple):
    """Before passage `number` of the shard that has this `turn` in its epoch, or else before a lane's first shard."""

    epoch: int = 0
    turn: int = -1
    number: int = 0
    mark: Any = None


class _Layout:
    """
    An epoch's shards, shuffled and laid end to end on a line of which each lane has an equal part. The passages of a
    shard that lies in several parts are dealt out in proportion, so even a single shard serves all lanes.
    """

    def __init__(self, sizes: list[float], lanes: int, seed: list[int]) -> None:
        generator = np.random.default_rng(seed)
        self.order, self.phases = generator.permutation(len(sizes)), generator.random(len(sizes))
        ends = np.cumsum(np.asarray(sizes, dtype=float)[self.order])
        self.edges = np.append(0, ends / ends[-1] * lanes)

    def turns(self, lane: int) -> range:
        return range(int(self.edges.searchsorted(lane, "right")) - 1, int(self.edges.searchsorted(lane + 1)))

    def lanes(self, turn: int) -> range:
        return range(int(self.edges[turn]), math.ceil(self.edges[turn + 1]))

    def dealer(self, turn: int) -> Callable[[int], int]:
        """From a passage's number to its lane."""
        (start, end), phase = self.edges[turn : turn + 2].tolist(), float(self.phases[turn])
        return lambda number: min(int(start + (number * _GOLDEN + phase) % 1 * (end - start)), math.ceil(end) - 1)


class _Pass:
    """One reading of a shard, for several lanes. `starts` has the number of the first passage that each wants."""

    def __init__(self, passages: Iterator[Passage], dealer: Callable[[int], int], starts: dict[int, int]) -> None:
        self._passages, self._dealer, self._starts = passages, dealer, starts
        self._queues: dict[int, deque[Passage]] = {lane: deque() for lane in starts}

    def of(self, lane: int) -> Iterator[Passage]:
        queue = self._queues[lane]
        while queue or (passage := next(self._passages, None)):
            if queue:
                yield queue.popleft()
            elif passage and passage.number >= self._starts.get(owner := self._dealer(passage.number), math.inf):
                self._queues[owner].append(passage)


class Shares:
    """
    Reads one source for the lanes of one process or worker.

    Args:
        shards (`Shards`): The source.
        lanes (`int`): The number of lanes in all processes.
        seed (`list[int]`): Decides the order of the shards.
        characters (`int`): The size of a passage.
        places (`dict`): Where each of the lanes that are read here begins.
    """

    def __init__(
        self, shards: Shards, lanes: int, seed: list[int], characters: int, places: dict[int, Bookmark]
    ) -> None:
        self._shards, self._characters = shards, characters
        self._layout = lru_cache(4)(lambda epoch: _Layout(shards.sizes, lanes, [*seed, epoch]))
        # Where each lane will next begin to read, and the passes that already gather passages for it.
        self._coming = dict(places)
        self._joined: dict[int, _Pass] = {}

    def _resolved(self, lane: int, place: Bookmark) -> Bookmark:
        return place if place.turn >= 0 else Bookmark(place.epoch, self._layout(place.epoch).turns(lane).start)

    def _open(self, lane: int, place: Bookmark) -> _Pass:
        """A compressed file cannot be entered in the middle, so the lanes that begin in one share its reading."""
        layout, starts = self._layout(place.epoch), {lane: place}
        for other in layout.lanes(place.turn):
            if other != lane and other not in self._joined and (coming := self._coming.get(other)):
                if coming.epoch == place.epoch and (coming := self._resolved(other, coming)).turn == place.turn:
                    starts[other] = coming
        first = min(starts.values(), key=lambda each: each.number)
        passages = self._shards.read(int(layout.order[place.turn]), place.epoch, self._characters, *first[2:])
        shared = _Pass(passages, layout.dealer(place.turn), {each: start.number for each, start in starts.items()})
        self._joined |= dict.fromkeys(starts.keys() - {lane}, shared)
        return shared

    def read(self, lane: int, place: Bookmark) -> Iterator[tuple[list[str], Bookmark]]:
        """The passages of `lane` from `place` to the end of that epoch, each with the place after it."""
        joined, is_expected = self._joined.pop(lane, None), self._coming[lane][:3] == place[:3]
        place, self._coming[lane] = self._resolved(lane, place), Bookmark(place.epoch + 1)
        for turn in range(place.turn, self._layout(place.epoch).turns(lane).stop):
            if turn > place.turn:
                joined = self._open(lane, Bookmark(place.epoch, turn))
            elif joined is None or not is_expected:
                joined = self._open(lane, place)
            for passage in joined.of(lane):
                yield passage.documents, Bookmark(place.epoch, turn, passage.number + 1, passage.mark)
