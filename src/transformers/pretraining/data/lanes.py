"""
Streams the rows of a corpus through a fixed number of lanes. Row `p` of the run comes from lane `p % lanes`, so a
process reads and tokenizes only the lanes of its own rows, and any process can go on with any lane.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ...trainer_resume.data.randomness import derive_seed, seed_globals
from .shards import Shards
from .shares import Bookmark, Shares


_ROWS_PER_PASSAGE, _CHARACTERS_PER_TOKEN = 4, 4
# A source with a single passage gives it to each lane about once in as many epochs as there are lanes.
_MAX_EMPTY_ROUNDS = 20


class Cursor(NamedTuple):
    """
    How far one lane is in one source. It shuffles a window of `size` passages from `start` on, and has `used` some.
    `rest` is their tokens that are in no row yet, and `rows` counts its rows.
    """

    start: Bookmark = Bookmark()
    size: int = 0
    used: int = 0
    rest: np.ndarray = np.empty(0, dtype=np.int32)
    rows: int = 0


@dataclass
class LaneSource:
    """Its `share` of the rows comes from `shards`. With a `limit`, it repeats that many. A `code` goes before each."""

    name: str
    shards: Shards
    share: float = 1.0
    limit: int | None = None
    code: Sequence[int] = ()
    # A resume keeps this, since the saved places count passages.
    characters: int = 0


class LaneRows:
    """
    The rows of a streamed corpus. There is no end to them: a lane that has read its share begins its next epoch.

    Args:
        sources (`list[LaneSource]`): One, or those of a mixture.
        encode (`Callable`): From documents to their token ids. It may draw from the global generators.
        length (`int`): The tokens in a row.
        lanes (`int`): How many lanes there are.
        buffer (`int`): About how many rows' text all lanes shuffle at a time.
        seed (`int`): Decides the order.
    """

    def __init__(
        self,
        sources: list[LaneSource],
        encode: Callable[[list[str]], np.ndarray],
        length: int,
        lanes: int,
        buffer: int,
        seed: int,
    ) -> None:
        self.sources, self.encode, self.length, self.lanes, self.seed = sources, encode, length, lanes, seed
        self.buffer = buffer
        for source in sources:
            source.characters = _ROWS_PER_PASSAGE * _CHARACTERS_PER_TOKEN * length
        # By the source's name and the lane. Only the lanes of this process are kept up to date.
        self.cursors: dict[tuple[str, int], Cursor] = {}

    def state(self, cursors: dict[tuple[str, int], Cursor]) -> dict[str, Any]:
        return {
            source.name: {
                "fits": self._describe(source),
                "characters": source.characters,
                "cursors": [
                    [lane, list(each.start), *each[1:]]
                    for (name, lane), each in cursors.items()
                    if name == source.name
                ],
            }
            for source in self.sources
        }

    def _describe(self, source: LaneSource) -> str:
        return f"{source.shards.describe()}, {self.lanes} lanes, seed {self.seed}, limit {source.limit}"

    def restore(self, state: dict[str, Any]) -> list[str]:
        """Returns the names of the sources that have to start afresh. One that was renamed does not."""
        self.cursors, fresh, unclaimed = {}, [], dict(state)
        for source in sorted(self.sources, key=lambda each: each.name not in state):
            fits = self._describe(source)
            name = next(
                (name for name in (source.name, *unclaimed) if unclaimed.get(name, {}).get("fits") == fits), None
            )
            if name is None:
                fresh.append(source.name)
                continue
            saved = unclaimed.pop(name)
            source.characters = saved["characters"]
            for lane, start, *others in saved["cursors"]:
                self.cursors[source.name, lane] = Cursor(Bookmark(*start), *others)
        return fresh


class _Lane:
    """Cuts one lane's share of one source into rows."""

    def __init__(self, rows: LaneRows, source: LaneSource, shares: Shares, lane: int, cursor: Cursor) -> None:
        self._rows, self._source, self._shares, self._lane, self.cursor = rows, source, shares, lane, cursor
        self._size = math.ceil(rows.buffer * source.share / (rows.lanes * _ROWS_PER_PASSAGE))
        self._passages: Iterator[tuple[list[str], Bookmark]] | None = None

    def _fill(self, start: Bookmark, size: int, used: int = 0) -> None:
        if self._passages is None or start.turn < 0:
            self._passages = self._shares.read(self._lane, start)
        found = list(islice(self._passages, size))
        self._after = found[-1][1] if len(found) == size else Bookmark(start.epoch + 1)
        self._key = (self._rows.seed, self._lane, *start[:3])
        order = np.random.default_rng(derive_seed(self._key)).permutation(len(found))
        self._window = [found[index][0] for index in order]
        self.cursor = self.cursor._replace(start=start, size=size, used=used)

    def _next_tokens(self) -> np.ndarray:
        if self._passages is None:
            self._fill(self.cursor.start, self.cursor.size or self._size, self.cursor.used)
        if (used := self.cursor.used) >= len(self._window):
            self._fill(self._after, self._size)
            return np.empty(0, dtype=np.int32)
        self.cursor = self.cursor._replace(used=used + 1)
        seed_globals(derive_seed(self._key, used))
        return self._rows.encode(self._window[used])

    def next_row(self) -> np.ndarray:
        limit, lanes, length = self._source.limit, self._rows.lanes, self._rows.length
        if limit is not None and self.cursor.rows >= max(len(range(self._lane, limit, lanes)), 1):
            self.cursor, self._passages = Cursor(), None
        ids, epoch = self.cursor.rest, self.cursor.start.epoch
        while len(ids) < length:
            if len(tokens := self._next_tokens()):
                ids, epoch = np.concatenate([ids, tokens]), self.cursor.start.epoch
            elif self.cursor.start.epoch > epoch + _MAX_EMPTY_ROUNDS * lanes:
                raise ValueError(f"{self._source.name} has no text to train on. Check it, and any --transform.")
        self.cursor = self.cursor._replace(rest=ids[length:], rows=self.cursor.rows + 1)
        return np.insert(ids[:length], 0, self._source.code) if self._source.code else ids[:length]


class LaneReader:
    """Reads some of the lanes of `rows`, from their cursors on."""

    def __init__(self, rows: LaneRows, lanes: Iterable[int]) -> None:
        self._rows, self._own = rows, set(lanes)
        self._bounds = np.cumsum([source.share for source in rows.sources])
        self._lanes: dict[tuple[str, int], _Lane] = {}
        for source in rows.sources:
            cursors = {lane: rows.cursors.get((source.name, lane), Cursor()) for lane in self._own}
            places = {lane: cursor.start for lane, cursor in cursors.items()}
            shares = Shares(source.shards, rows.lanes, [rows.seed], source.characters, places)
            self._lanes |= {
                (source.name, lane): _Lane(rows, source, shares, lane, each) for lane, each in cursors.items()
            }

    def take(self, places: range) -> tuple[dict[int, np.ndarray], dict[tuple[str, int], Cursor]]:
        """The next rows of these lanes, by their place in the run, and the cursors that have moved."""
        rows, moved = {}, {}
        for place in places:
            if (lane := place % self._rows.lanes) in self._own:
                point = derive_seed(self._rows.seed, place) / 2**128 * self._bounds[-1]
                key = self._rows.sources[self._bounds[:-1].searchsorted(point, "right")].name, lane
                rows[place], moved[key] = self._lanes[key].next_row(), self._lanes[key].cursor
        return rows, moved
