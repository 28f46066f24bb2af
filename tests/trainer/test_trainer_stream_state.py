import json
import random
from types import SimpleNamespace
from unittest.mock import patch

import datasets
import pytest

from tests.trainer.resume_streams_helper import random_stream
from transformers.testing_utils import TestCasePlus, require_torch, slow
from transformers.trainer_resume.adapters.datasets_steps import check_datasets, resumable_copy
from transformers.trainer_resume.data.randomness import Noise
from transformers.trainer_resume.data.serialization import decode, encode


@require_torch
class StreamStateTest(TestCasePlus):
    def check_random_rows(self, seed, stream=None):
        rng = random.Random(seed)
        epoch, worker = rng.randrange(2), rng.choice([None, *(SimpleNamespace(id=id, num_workers=2) for id in (0, 1))])
        stream = random_stream(seed, noisy=True) if stream is None else stream
        stream.set_epoch(epoch)
        check_datasets(stream)

        def read(state):
            exact, rows, states = resumable_copy(stream, Noise(stream, 0), epoch, 0), [], []
            if state is not None:
                exact.load_state_dict(json.loads(json.dumps(encode(state)), object_hook=decode))
            for row in exact:
                rows.append([int(number) for number in row["input_ids"]])
                states.append(exact.state_dict())
            return rows, states

        with patch("torch.utils.data.get_worker_info", lambda: worker):
            rows, states = read(None)
            for _ in range(2):  # The second time, from the states of a resumed pass.
                for stop in rng.sample(range(len(rows)), min(3, len(rows))):
                    rest, later_states = read(states[stop])
                    self.assertEqual(rest, rows[stop + 1 :])
                if rows:
                    rows, states = rest, later_states

    def test_random_rows(self):
        for seed in range(100, 105):
            with self.subTest(seed=seed):
                self.check_random_rows(seed)

    def test_tables_that_are_mapped_and_then_shuffled(self):
        rows = datasets.Dataset.from_dict({"input_ids": [[index] for index in range(40)]})
        stream = rows.to_iterable_dataset(num_shards=2).with_format("arrow")
        stream = stream.map(lambda table: table, batched=True, batch_size=3).shuffle(seed=0, buffer_size=8)
        for seed in range(3):
            self.check_random_rows(seed, stream.with_format("numpy"))

    @slow
    @pytest.mark.sweep
    def test_many_random_rows(self):
        for seed in range(12, 500):
            with self.subTest(seed=seed):
                self.check_random_rows(seed)

    def test_copy_has_the_streams_rows(self):
        for seed in range(100, 104):
            stream = random_stream(seed, noisy=False)
            self.assertEqual(repr(list(resumable_copy(stream, Noise(stream, 0), 0, 0))), repr(list(stream)))
