import datetime
import io
import random
from functools import partial
from itertools import count
from unittest.mock import patch

import numpy as np
import torch
from parameterized import parameterized
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from tqdm.auto import tqdm

from tests.trainer.resume_helper import (
    PERSISTENT,
    WORKERS,
    MakesGeneratorLate,
    PlainStream,
    StatefulStream,
    assert_resumes,
    checkpoint,
    noisy_stack,
    resume_and_listen,
    train,
    warnings_logged,
)
from transformers import Trainer
from transformers.testing_utils import TestCasePlus, require_torch


class SizedStream(StatefulStream):
    def __len__(self):
        return len(self.rows)


class StatefulIterator:
    def __init__(self, rows):
        self.rows, self.position = rows, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.position == len(self.rows):
            raise StopIteration
        self.position += 1
        return self.rows[self.position - 1]

    def state_dict(self):
        return {(0, "position"): self.position}

    def load_state_dict(self, state):
        self.position = state[0, "position"]


class HasStatefulIterator(PlainStream):
    def __iter__(self):
        return StatefulIterator(self.rows)


class ShufflesItself(IterableDataset):
    def __init__(self):
        self.generator = random.Random(4)

    def __iter__(self):
        order, worker = self.generator.sample(range(22), 22), get_worker_info()
        return ({"input_ids": [index]} for index in (order if worker is None else order[worker.id :: 2]))


class Samples(IterableDataset):
    def __iter__(self):
        return ({"input_ids": [random.randrange(10**9)]} for _ in count())


class HoldsAnObject(StatefulStream):
    def state_dict(self):
        return {**super().state_dict(), "rows": self.rows}


class StateFails(StatefulStream):
    def state_dict(self):
        raise NotImplementedError("no state here")


@require_torch
class IterableResumeTest(TestCasePlus):
    def check(self, make, stops=None, **args):
        def noisy():
            return {"dataset": make(), "collator": noisy_stack}

        return assert_resumes(self.get_auto_remove_tmp_dir(), noisy, stops, **{"max_steps": 18, **args})

    @parameterized.expand(
        [
            ("main_process", {}, None),
            ("accumulation", {"gradient_accumulation_steps": 3, "max_steps": 8}, None),
            ("drop_last", {"dataloader_drop_last": True}, [6, 7, 8]),
            ("saved_at_epoch_end", {"save_strategy": "epoch"}, [8, 16]),
            ("forked", WORKERS, [1, 3, 6, 8, 11]),
            ("persistent", PERSISTENT, [3, 8, 9, 13]),
        ]
    )
    def test_state_dict_is_honoured(self, _, args, stops):
        self.check(lambda: StatefulStream(noisy=True), stops, **args)

    def test_with_a_length(self):
        self.check(lambda: SizedStream(21, noisy=True), [3, 7, 9], max_steps=-1)

    def test_state_on_the_iterator(self):
        self.check(lambda: HasStatefulIterator(noisy=True), [3, 8, 11])

    def test_transform_with_a_seed_inside_the_iterable(self):
        class Noised(StatefulStream):
            def __init__(self):
                super().__init__()
                self.transform = MakesGeneratorLate()

            def __iter__(self):
                return ({"input_ids": self.transform([row])["input_ids"][0]} for row in super().__iter__())

        self.check(Noised, [3, 11])

    def test_no_trained_row_is_made_again(self):
        folder, stream = self.get_auto_remove_tmp_dir(), StatefulStream(1000)
        train(folder, StatefulStream(1000), max_steps=101, save_steps=100)
        train(folder, stream, resume=checkpoint(folder, 100), max_steps=101)
        self.assertEqual(stream.rows.calls, 6, "one batch to train on, and one read ahead")

    @parameterized.expand([({},), (WORKERS,), (PERSISTENT,)])
    def test_plain_iterable_is_replayed_exactly(self, args):
        self.check(lambda: PlainStream(noisy=True), [3, 8, 11], replays=True, **args)

    @parameterized.expand([({},), (WORKERS,)])
    def test_own_generator_still_splits_the_rows_among_workers(self, args):
        run = self.check(ShufflesItself, [11], replays=True, max_steps=16, **args)
        self.assertEqual([sorted(run.rows[:22]), sorted(run.rows[22:])], [list(range(22))] * 2)
        self.assertNotEqual(run.rows[:22], run.rows[22:])

    def test_replay_says_why_and_reads_only_the_current_epoch(self):
        for kind, reason in [
            (PlainStream, "no `state_dict`"),
            (HoldsAnObject, "`Rows`"),
            (StateFails, "no state here"),
        ]:
            folder, stream = self.get_auto_remove_tmp_dir(), kind()
            unbroken = train(folder, kind(), max_steps=12)
            # pytest's live logging puts its own `sys.stderr` back at each warning, so the bar gets a file.
            bar = partial(tqdm, file=(printed := io.StringIO()))
            with warnings_logged() as said, patch("transformers.trainer_resume.data.position_restorer.tqdm", bar):
                resumed = train(folder, stream, resume=checkpoint(folder, 11), max_steps=12, disable_tqdm=False)
            self.assertEqual(resumed.rows, unbroken.rows[-3:])
            self.assertRegex(said[0], f"Replaying 3 batches .* because .*{reason}")
            self.assertIn("Replaying trained batches", printed.getvalue())
            self.assertEqual(stream.rows.calls, 15)

    def test_worker_init_fn_finds_its_dataset(self):
        def shrink(worker):
            get_worker_info().dataset.rows.size = 3

        class OwnLoader(Trainer):
            def get_train_dataloader(self):
                return DataLoader(self.train_dataset, 3, num_workers=1, collate_fn=noisy_stack, worker_init_fn=shrink)

        run = train(self.get_auto_remove_tmp_dir(), PlainStream(), trainer_class=OwnLoader, max_steps=2)
        self.assertEqual(set(run.rows), {0, 1, 2})

    def test_loader_of_ones_own_is_exact_and_reads_no_further_than_trained(self):
        class OwnLoader(Trainer):
            def get_train_dataloader(self):
                return DataLoader(self.train_dataset, 3, collate_fn=noisy_stack)

        for size, accumulation in [(21, 1), (22, 1), (22, 3)]:
            data = lambda: {"dataset": StatefulStream(size, noisy=True), "trainer_class": OwnLoader}  # noqa: B023, E731
            assert_resumes(
                self.get_auto_remove_tmp_dir(), data, max_steps=10, gradient_accumulation_steps=accumulation
            )
        stream = StatefulStream()
        train(self.get_auto_remove_tmp_dir(), stream, trainer_class=OwnLoader, max_steps=2)
        self.assertEqual(stream.position, 6)

    def test_ignoring_the_position_draws_new_rows_and_resumes_exactly_later(self):
        folder = self.get_auto_remove_tmp_dir()
        first = train(folder, Samples(), max_steps=3)
        second = train(folder, Samples(), resume=checkpoint(folder, 3), max_steps=8, ignore_data_skip=True)
        third = train(folder, Samples(), resume=checkpoint(folder, 5), max_steps=8)
        self.assertFalse(set(first.rows) & set(second.rows))
        self.assertEqual((third.batches, third.weights), (second.after(5), second.weights))

    def test_stream_continues_after_its_last_row_under_another_batch_size(self):
        folder = self.get_auto_remove_tmp_dir()
        train(folder, StatefulStream(), max_steps=3)
        run, said = resume_and_listen(
            folder, StatefulStream(), 3, per_device_train_batch_size=4, gradient_accumulation_steps=2
        )
        self.assertEqual(run.rows[:13], list(range(9, 22)))
        self.assertIn("the batch size was 3 and is now 4", said)
        self.assertNotIn("Replaying", said)

    def test_stream_under_another_worker_count(self):
        folder = self.get_auto_remove_tmp_dir()
        train(folder, StatefulStream(), max_steps=3)
        _, said = resume_and_listen(folder, StatefulStream(), 3, dataloader_num_workers=2, max_steps=4)
        self.assertIn("the number of workers was 0 and is now 2", said)
        self.assertIn("Replaying 3 batches", said)

    def test_state_keeps_its_types_through_json(self):
        state = {
            "nested": {1: (2, [3.5, None]), "__type__": {b"bytes"}},
            "array": np.arange(6, dtype=np.int32).reshape(2, 3),
            "scalar": np.float32(0.5),
            "tensor": torch.ones(2, dtype=torch.bfloat16),
            "time": datetime.datetime(2020, 1, 2, 3),
        }
        folder, loaded = self.get_auto_remove_tmp_dir(), []

        class Keeps(PlainStream):
            def state_dict(self):
                return state

            def load_state_dict(self, state):
                loaded.append(state)

        train(folder, Keeps(), max_steps=1)
        resume_and_listen(folder, Keeps(), 1, max_steps=2)
        self.assertEqual(repr(loaded), repr([state]))
