"""The dataset that workers run for a stream. Each item is a whole batch, with the state after it."""

import os
from collections.abc import Iterable, Iterator
from copy import copy
from itertools import islice
from multiprocessing.util import Finalize
from typing import Any

import torch
from accelerate.data_loader import IterableDatasetShard
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from .randomness import Noise, preserved_globals
from .seeded_batches import Batches, LoadedBatch
from .serialization import Channel, Frozen, Unsaveable
from .stream_reader import StreamReader


def _exit_if_orphaned(parent: int) -> None:
    if os.getppid() != parent:
        os._exit(1)


class _Rows:
    """A reader's rows, as accelerate's `IterableDatasetShard` or a data loader would read them from the dataset."""

    def __init__(self, reader: StreamReader, rows: Iterator[Any], group_size: int, head: Frozen | None) -> None:
        self.reader, self.rows, self.group_size, self.head = reader, rows, group_size, head
        self.ran_out = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.reader.dataset, name)

    def __iter__(self) -> Iterator[Any]:
        # The shard fills up its last group of rows from its first, so a resumed one must see that group too.
        if self.head is not None:
            yield from self.head.thaw()
        elif self.group_size:
            first = list(islice(self.rows, self.group_size))
            self.head, self.ran_out = Frozen(first), len(first) < self.group_size
            yield from first
        while not self.ran_out:
            try:
                yield next(self.rows)
            except StopIteration:
                self.ran_out = True


class StreamBatches(Batches, IterableDataset):
    """The batches of an iterable dataset, each with the state that the worker can continue from."""

    def __init__(self, loader: DataLoader, reader: StreamReader, collator: Noise, rank: int) -> None:
        super().__init__(loader, reader.noise, collator, rank)
        self.reader = reader
        self.batch_size, self.drop_last = loader.batch_size or 1, loader.drop_last
        self.outlives_epoch = loader.num_workers == 0 or loader.persistent_workers
        self.epoch = torch.tensor(0).share_memory_() if loader.persistent_workers else torch.tensor(0)
        # Each worker's state, and whose turn it is. Used once.
        self.saved: tuple[dict[int, Any], int] = ({}, 0)

    def init_worker(self, worker: int) -> None:
        # A state can be larger than a pipe holds, so after a kill the worker would wait for ever to send it. A queue does
        # that waiting at priority -5.
        Finalize(None, _exit_if_orphaned, (os.getppid(),), exitpriority=-4)
        with self.reader.starting_worker(worker):
            super().init_worker(worker)

    def __iter__(self) -> Iterator[LoadedBatch | None]:
        (states, turn), self.saved = self.saved, ({}, 0)
        info = get_worker_info()
        worker = 0 if info is None else info.id
        return self._load_batches(int(self.epoch), worker, states.get(worker), waits=worker < turn)

    def _load_batches(
        self, epoch: int, worker: int, saved: tuple[Frozen | None, bool] | None, waits: bool
    ) -> Iterator[LoadedBatch | None]:
        if waits:
            # torch always asks worker 0 first.
            yield None
        state = None if saved is None or saved[0] is None else saved[0].thaw()
        if saved is not None and (saved[1] or (state is not None and state["epoch"] < epoch)):
            self._finish_pass(worker, state)
            if saved[1]:
                return
            state = None
        count = 0 if state is None else state["batches"]
        with preserved_globals(), self.reader.reading():
            self._move_to(epoch)
            rows, share = self._open(epoch, worker, state)
        channel = Channel()
        while not rows.ran_out:
            with preserved_globals():
                with self.reader.reading(), self.rows.seeded_collators(self.rank, epoch, worker, count):
                    taken = list(islice(share, self.batch_size))
                if not taken or (self.drop_last and len(taken) < self.batch_size):
                    return
                # After its last row a dataset may have reset itself, so the state before this batch is kept.
                after = None if rows.ran_out else self._snapshot(channel, epoch, count + 1, rows.head)
                batch = self._collate(taken if self.is_batched else taken[0], epoch, worker, count)
            count += 1
            yield LoadedBatch(batch, worker, after, rows.ran_out)

    def _open(self, epoch: int, worker: int, state: dict[str, Any] | None) -> tuple[_Rows, Iterator[Any]]:
        stream = self.reader.open(epoch, worker, state and state["source"])
        if not isinstance(self.dataset, IterableDatasetShard):
            rows = _Rows(self.reader, stream, 0, None)
            return rows, iter(rows)
        shard = copy(self.dataset)
        group_size = shard.batch_size * (1 if shard.split_batches else shard.num_processes)
        head = state["head"] if state else None
        shard.dataset = rows = _Rows(self.reader, stream, 0 if shard.drop_last else group_size, head)
        return rows, islice(shard, 0 if head is None else self.batch_size, None)

    def _snapshot(self, channel: Channel, epoch: int, batches: int, head: Frozen | None) -> Frozen | str:
        try:
            return channel.send(
                Frozen({"epoch": epoch, "batches": batches, "head": head, "source": self.reader.state()})
            )
        except Unsaveable as problem:
            return str(problem)

    def _finish_pass(self, worker: int, state: dict[str, Any] | None) -> None:
        """Reads the last few rows of a pass that is over, so that the dataset enters the next as it would have."""
        if state is not None and self.outlives_epoch and self.reader.remembers:
            with preserved_globals(), self.reader.reading():
                self._move_to(state["epoch"])
                rest: Iterable[Any] = self.reader.open(state["epoch"], worker, state["source"])
                for _ in rest:
                    pass
