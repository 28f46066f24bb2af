"""Puts a feed under the training data loader, leaving accelerate to shard and move the batches."""

from collections.abc import Callable
from typing import Any

from accelerate.data_loader import DataLoaderDispatcher
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, MapDataPipe

from ..data.loader_tracker import LoaderTracker, unprepared
from ..data.position import Position
from ..data.seeded_loader import SeededLoader


MakeFeed = Callable[[DataLoader, int, int], SeededLoader | None]


def _feed_if_indexed(loader: DataLoader, seed: int, rank: int) -> SeededLoader | None:
    return None if isinstance(loader.dataset, IterableDataset) else SeededLoader(loader, seed, rank)


def is_dispatched(loader: Any) -> bool:
    """Whether the first process reads `loader` for others."""
    return type(loader) is DataLoaderDispatcher and loader.state.num_processes > 1


class FeedTracker(LoaderTracker):
    """
    Keeps the place of one of torch's plain loaders, prepared by accelerate or not, and of others as `LoaderTracker` does.

    Attributes:
        loader: What to iterate over: `feed`, or a copy of `original` that reads from it, or else `original` itself.
        feed (`SeededLoader`, *optional*): What `make_feed` made, unless the workings of `original` are unknown.
        fan_in (`int`): How many of the feed's batches make one of the loader's.
    """

    def __init__(self, original: Any, seed: int, rank: int, make_feed: MakeFeed = _feed_if_indexed) -> None:
        super().__init__(original)
        base, self.fan_in = unprepared(original), 1
        is_plain = type(base) is DataLoader and not isinstance(base.dataset, IterDataPipe | MapDataPipe)
        self.feed = make_feed(base, seed, rank) if is_plain and self._can_follow(original) else None
        if self.feed is None:
            name = type(original).__name__
            self.caveat = f"Trainer cannot seed a `{name}`, so its random order and noise may differ after resuming."
            return
        self.loader, self.problem, self._saves_itself = self.feed, None, False
        if base is not original:
            self.loader = object.__new__(type(original))
            vars(self.loader).update(vars(original), base_dataloader=self.feed)

    def _can_follow(self, original: Any) -> bool:
        return not is_dispatched(original)

    def settings(self) -> dict[str, Any]:
        return {} if self.feed is None else self.feed.settings(self.is_dispatched)

    def find_shifts(self) -> dict[str, int]:
        return {} if self.feed is None else self.feed.find_shifts()

    def shift(self, found: list[dict[str, int]]) -> None:
        if self.feed is not None:
            self.feed.shift(found)

    def begin(self, epoch: int) -> None:
        if self.feed is not None:
            self.feed.begin(epoch)
            self.loader.end_of_dataloader = False

    def commit(self, batches: int) -> None:
        if self.feed is not None:
            self.feed.commit(batches * self.fan_in)

    def state(self) -> dict[str, Any]:
        return super().state() if self.feed is None else self.feed.position()

    def seek(self, saved: Position, is_usable: bool) -> bool:
        if self.feed is None:
            return super().seek(saved, is_usable)
        batches = saved.batches * self.fan_in
        is_found = self.feed.seek(batches, saved.loader if is_usable else {})
        if "epoch_start" in saved.loader:
            self.feed.restore_epoch(saved.loader, next_batch=0 if is_found else batches)
        return is_found

    def restore_run(self, state: dict[str, Any]) -> None:
        if self.feed is not None and "generators" in state:
            self.feed.restore_generators(state)

    def start_afresh(self, step: int, epoch: int) -> None:
        if self.feed is not None:
            self.feed.start_afresh(step, epoch)

    def restore_finished(self, state: dict[str, Any]) -> None:
        if self.feed is not None:
            self.feed.restore_finished(state)

    def restore_order(self, state: dict[str, Any]) -> None:
        if self.feed is not None and "epoch_start" in state:
            self.feed.restore_epoch(state, next_batch=None)

    def order_of(self, state: dict[str, Any]) -> dict[str, Any]:
        return {"epoch_start": state["epoch_start"], "next_batch": None} if "epoch_start" in state else {}

    def regrouped(self, state: dict[str, Any]) -> dict[str, Any]:
        return {} if self.feed is None else self.feed.regrouped(state)

    def close(self) -> None:
        if self.feed is not None:
            self.feed.close()
