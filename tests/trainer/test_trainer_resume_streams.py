import json
import os
import random
import tempfile
from decimal import Decimal
from pathlib import Path
from unittest.mock import patch

import datasets
import pytest
import torch
from parameterized import parameterized
from torch.utils.data import DataLoader, IterableDataset

from tests.trainer.resume_helper import (
    PERSISTENT,
    WORKERS,
    OwnGenerators,
    Rows,
    assert_resumes,
    checkpoint,
    noisy_stack,
    resume_and_listen,
    stack,
    train,
    warnings_logged,
)
from tests.trainer.resume_streams_helper import FEATURES, add_noise, generated, pack, random_stream, tabled
from transformers import TrainerCallback
from transformers.testing_utils import TestCasePlus, require_torch, require_torch_gpu, slow
from transformers.trainer_resume.adapters.datasets_self_test import release_is_known


class SizedDatasetsStream(datasets.IterableDataset):
    def __len__(self):
        return 36


class SizedWrapper(IterableDataset):
    def __init__(self, stream):
        self.stream = stream

    def __len__(self):
        return 36

    def __iter__(self):
        yield from self.stream

    def set_epoch(self, epoch):
        self.stream.set_epoch(epoch)

    def state_dict(self):
        return self.stream.state_dict()

    def load_state_dict(self, state):
        self.stream.load_state_dict(state)


def packed_and_shuffled():
    stream = generated(shards=4).map(pack, batched=True, batch_size=4, fn_kwargs={"noisy": True})
    return {"dataset": stream.shuffle(seed=1, buffer_size=16), "collator": noisy_stack}


@require_torch
class StreamResumeTest(TestCasePlus):
    def setUp(self):
        super().setUp()
        self.folder = self.get_auto_remove_tmp_dir()

    def check_random_pipeline(self, seed):
        rng = random.Random(seed)
        workers = rng.choice([0, 0, 0, 2])
        args = {
            "max_steps": 16,
            "per_device_train_batch_size": rng.randint(2, 5),
            "gradient_accumulation_steps": rng.choice([1, 1, 2]),
            "dataloader_num_workers": workers,
            "dataloader_persistent_workers": workers > 0 and rng.random() < 0.5,
        }

        def make():
            return {"dataset": random_stream(seed, noisy=True), "collator": noisy_stack}

        with tempfile.TemporaryDirectory() as folder:
            assert_resumes(folder, make, rng.sample(range(1, 16), 3), **args)

        # Without noise, the batches are those of a plain data loader.
        stream, expected = random_stream(seed, noisy=False), []
        for epoch in range(2):
            stream.set_epoch(epoch)
            expected += [
                batch["input_ids"].tolist() for batch in DataLoader(stream, 4, num_workers=workers, collate_fn=stack)
            ]
        args = {"max_steps": len(expected), "per_device_train_batch_size": 4, "dataloader_num_workers": workers}
        run = train(self.folder, random_stream(seed, noisy=False), save_strategy="no", **args)
        self.assertEqual(run.batches, expected)

    @parameterized.expand([(seed,) for seed in range(6)])
    def test_random_pipeline(self, seed):
        self.check_random_pipeline(seed)

    @slow
    @pytest.mark.sweep
    def test_many_random_pipelines(self):
        for seed in range(6, 500):
            with self.subTest(seed=seed):
                self.check_random_pipeline(seed)

    def test_every_step_of_a_shuffle_buffer(self):
        run = assert_resumes(self.folder, lambda: tabled().shuffle(seed=0, buffer_size=16), max_steps=15)
        self.assertEqual(sorted(run.rows[:36]), list(range(36)))

    @parameterized.expand([({},), (WORKERS,), (PERSISTENT,)])
    def test_resume_of_a_resume(self, args):
        unbroken = train(f"{self.folder}/0", **packed_and_shuffled(), max_steps=30, **args)
        for index, step in enumerate([5, 6, 24, 27]):
            path = checkpoint(f"{self.folder}/{index}", step)
            resumed = train(f"{self.folder}/{index + 1}", **packed_and_shuffled(), resume=path, max_steps=30, **args)
            self.assertEqual(resumed.batches, unbroken.after(step))
            self.assertEqual(resumed.weights, unbroken.weights)

    def test_spawned_workers(self):
        args = {"dataloader_num_workers": 1, "max_steps": 9}
        unbroken = train(self.folder, **packed_and_shuffled(), **args)
        spawned = {**args, "dataloader_multiprocessing_context": "spawn", "dataloader_persistent_workers": True}
        with warnings_logged() as said:
            resumed = train(self.folder, **packed_and_shuffled(), resume=checkpoint(self.folder, 5), **spawned)
        self.assertEqual((resumed.batches, resumed.weights, said), (unbroken.after(5), unbroken.weights, []))

    def test_with_a_length(self):
        def make():
            stream = tabled().shuffle(seed=0, buffer_size=8).map(add_noise)
            stream.__class__ = SizedDatasetsStream
            return stream

        assert_resumes(self.folder, make, [5, 12, 17], num_train_epochs=2)

    def test_wrapper_that_passes_on_the_streams_state(self):
        def make():
            return SizedWrapper(tabled().map(add_noise).shuffle(seed=0, buffer_size=8))

        assert_resumes(self.folder, make, [5, 12, 17], num_train_epochs=2)

    @require_torch_gpu
    def test_pinned_batches_on_a_gpu(self):
        args = {"use_cpu": False, "dataloader_pin_memory": True, "max_steps": 25, **WORKERS}
        for make in (packed_and_shuffled, lambda: {"dataset": Rows(noisy=True), "collator": noisy_stack}):
            unbroken = train(self.folder, **make(), **args)
            with warnings_logged() as said:
                resumed = train(self.folder, **make(), resume=checkpoint(self.folder, 21), **args)
            self.assertEqual(resumed.batches, unbroken.after(21))
            self.assertNotIn("have changed", "".join(said))
            torch.testing.assert_close(resumed.weights, unbroken.weights, rtol=0, atol=1e-4)

    def test_function_with_its_own_generator(self):
        def make():
            return (
                generated().map(OwnGenerators().transform, batched=True, batch_size=5).shuffle(seed=0, buffer_size=8)
            )

        assert_resumes(self.folder, make, [5, 14], max_steps=16)

    def test_noise_differs_between_epochs_workers_and_repeats(self):
        short, long = (tabled(2, size).map(add_noise, features=FEATURES) for size in (2, 9))
        stream = datasets.interleave_datasets([short.repeat(2), long], stopping_strategy="all_exhausted")
        run = train(self.folder, stream, max_steps=30, save_strategy="no", **WORKERS)
        noise = [row[1] for batch in run.batches for row in batch]
        self.assertEqual(len(set(noise)), len(noise))

    @parameterized.expand([("shuffle_first", 10), ("map_first", 10 + 8)])
    def test_transform_calls_do_not_grow_with_the_step(self, order, in_flight):
        calls = []

        def make():
            def counted(stream):
                return stream.map(lambda rows: calls.extend(rows["input_ids"]) or rows, batched=True, batch_size=10)

            if order == "map_first":
                return counted(tabled(1, 2000)).shuffle(seed=0, buffer_size=16)
            return counted(tabled(4, 500).shuffle(seed=0, buffer_size=16))

        train(self.folder, make(), max_steps=301, save_steps=75)
        for step in (75, 300):
            calls.clear()
            train(self.folder, make(), resume=checkpoint(self.folder, step), max_steps=step + 1, save_strategy="no")
            # The new batch and the one read ahead may start another map batch and another half buffer.
            self.assertLessEqual(len(calls), in_flight + 10)

    @parameterized.expand([(None, {}), (FEATURES, {}), (None, {"dataloader_num_workers": 1})])
    def test_rows_in_the_shuffle_buffer_are_not_mapped_again(self, features, args):
        log = Path(self.folder, "mapped")

        def noted(row):
            with log.open("a", encoding="utf-8") as file:
                file.write(".")
            return row

        def make():
            return generated(1, 400).map(noted, features=features).shuffle(seed=0, buffer_size=60)

        unbroken = train(self.folder, make(), max_steps=24, **args)
        # The buffer is filled again after step 20.
        for step in (13, 20):
            log.write_text("", encoding="utf-8")
            more = {"resume": checkpoint(self.folder, step), "max_steps": step + 1, "save_strategy": "no"}
            self.assertEqual(train(self.folder, make(), **more, **args).batches, unbroken.after(step)[:1])
            self.assertEqual(log.read_text(encoding="utf-8"), "")

    @parameterized.expand(["_Root._init_state_dict", "_seed_map", "_seed_generator", "describe", "publish_state"])
    def test_private_part_that_has_changed_stops_no_run(self, name):
        def make():
            return generated().map(dict).shuffle(seed=0, buffer_size=8)

        self.addCleanup(release_is_known.cache_clear)
        release_is_known.cache_clear()
        with patch(f"transformers.trainer_resume.adapters.datasets_steps.{name}", side_effect=RuntimeError):
            assert_resumes(self.folder, make, [3], replays=True, max_steps=5)

    def test_raw_rows_stay_out_of_the_checkpoint(self):
        rows = datasets.Dataset.from_dict({"text": ["confidential"] * 50, "input_ids": [[1]] * 50})
        train(self.folder, rows.to_iterable_dataset().shuffle(seed=0, buffer_size=8).map(dict), max_steps=5)
        state = Path(checkpoint(self.folder, 5), "data_state_0.json").read_text(encoding="utf-8")
        self.assertEqual(json.loads(state)["version"], 4)
        self.assertNotIn("confidential", state)

    def test_the_streams_own_state_dict_stays_current(self):
        def make():
            return tabled(1, 50).shuffle(seed=0, buffer_size=4).map(dict)

        stream, plain, states = make(), make(), []

        class Saves(TrainerCallback):
            def on_step_end(self, *args, **kwargs):
                states.append(stream.state_dict())

        train(self.folder, stream, callbacks=[Saves()], max_steps=4)
        list(zip(range(15), plain))
        self.assertEqual(states[-1], plain.state_dict())

    def resume_with_messages(self, stream):
        return resume_and_listen(self.folder, stream, 5, max_steps=8)

    def test_changed_stream_is_named(self):
        train(self.folder, tabled().shuffle(seed=0, buffer_size=8), max_steps=5)
        for changed in (tabled().shuffle(seed=1, buffer_size=8), tabled(4).shuffle(seed=0, buffer_size=8), tabled()):
            self.assertIn("the dataset was a stream of 3 shards", self.resume_with_messages(changed)[1])
        self.assertIn("have changed", self.resume_with_messages(tabled(first=7).shuffle(seed=0, buffer_size=8))[1])
        with self.assertRaisesRegex(ValueError, "fewer rows than when the checkpoint was saved"):
            self.resume_with_messages(tabled(size=2).shuffle(seed=0, buffer_size=8))

    def test_buffer_of_objects_is_replayed(self):
        def make():
            return tabled().map(lambda row: {"price": Decimal(1), **add_noise(row)}).shuffle(seed=0, buffer_size=8)

        unbroken = train(self.folder, make(), max_steps=8)
        resumed, said = self.resume_with_messages(make())
        self.assertRegex(said, "^Replaying 5 batches.*`Decimal`.*$")
        self.assertEqual(resumed.weights, unbroken.weights)

    def test_release_that_shuffles_otherwise_is_replayed(self):
        def backwards(step):
            return iter(list(step.ex_iterable)[::-1])

        self.addCleanup(release_is_known.cache_clear)
        release_is_known.cache_clear()
        with patch("datasets.iterable_dataset.BufferShuffledExamplesIterable.__iter__", backwards):
            unbroken = train(self.folder, generated(1, 40).shuffle(seed=0), max_steps=8)
            resumed, said = self.resume_with_messages(generated(1, 40).shuffle(seed=0))
        self.assertEqual(unbroken.rows[:3], [39, 38, 37])
        self.assertIn("because this release of `datasets` shuffles", said)
        self.assertEqual(resumed.weights, unbroken.weights)

    def test_text_files(self):
        files = [os.path.join(self.folder, f"{index}.txt") for index in range(3)]
        for index, file in enumerate(files):
            Path(file).write_text("".join(f"{20 * index + line}\n" for line in range(20)), encoding="utf-8")

        def make():
            lines = datasets.IterableDataset.from_text(files).shuffle(seed=0, buffer_size=10)
            return lines.map(lambda row: add_noise({"input_ids": [row["text"], 0]}))

        assert_resumes(self.folder, make, [7, 23], max_steps=25, **WORKERS)
