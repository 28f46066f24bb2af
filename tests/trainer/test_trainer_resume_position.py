import json
import unittest
from importlib.util import find_spec
from pathlib import Path

from parameterized import parameterized

from tests.trainer.resume_helper import (
    PlainStream,
    Rows,
    StatefulStream,
    assert_resumes,
    checkpoint,
    resume_and_listen,
    train,
)
from transformers import Trainer
from transformers.testing_utils import TestCasePlus, require_torch


class OverridesHook(Trainer):
    asked = []

    def get_resumed_dataloader(self, dataloader, num_batches):
        self.asked.append(num_batches)
        return super().get_resumed_dataloader(dataloader, num_batches)


@require_torch
class ResumePositionTest(TestCasePlus):
    def setUp(self):
        super().setUp()
        self.folder = self.get_auto_remove_tmp_dir()

    def test_stream_resumes_in_its_epoch_and_reads_no_earlier_one(self):
        assert_resumes(self.folder, PlainStream, [8], replays=True, max_steps=12)
        stream = PlainStream()
        run, said = resume_and_listen(f"{self.folder}/unbroken", stream, 11, max_steps=12)
        self.assertEqual((run.rows, stream.rows.calls), ([14, 15, 16], 15))
        self.assertIn("Replaying 3 batches", said)

    def test_get_resumed_dataloader_is_still_the_hook(self):
        assert_resumes(self.folder, Rows, [11], trainer_class=OverridesHook, max_steps=12)
        self.assertEqual(OverridesHook.asked, [3])

    @parameterized.expand(
        [
            ({"per_device_train_batch_size": 2}, "the batch size was 3 and is now 2"),
            ({"gradient_accumulation_steps": 2}, "`gradient_accumulation_steps` was 1 and is now 2"),
            ({"data_seed": 1}, "the data seed was 42 and is now 1"),
            ({"train_sampling_strategy": "sequential"}, "`train_sampling_strategy` was random and is now sequential"),
            ({"dataloader_num_workers": 2, "dataloader_in_order": False}, "`dataloader_in_order=False`"),
        ]
    )
    def test_changed_setting(self, args, message):
        train(self.folder, Rows(), max_steps=3)
        self.assertIn(message, resume_and_listen(self.folder, Rows(), 3, **args)[1])

    def test_ignore_data_skip_starts_the_epoch_again(self):
        for make, first in [(Rows, 8), (StatefulStream, 0)]:
            unbroken = train(self.folder, make(), max_steps=14)
            run, said = resume_and_listen(self.folder, make(), 11, ignore_data_skip=True)
            self.assertEqual((run.batches, said), (unbroken.batches[first : first + 3], ""))

    @parameterized.expand(
        [
            ("missing", lambda text: None, "has no data_state_0.json"),
            ("cut_short", lambda text: text[:99], "cannot be read"),
            ("newer", lambda text: json.dumps({**json.loads(text), "version": 99}), "has format 99"),
            ("stale", lambda text: json.dumps({**json.loads(text), "step": 2}), "belongs to step 2"),
            ("hostile", lambda text: '{"__type__": "os.system", "fields": ["true"]}', "cannot be read"),
        ]
    )
    def test_unusable_data_state(self, _, spoil, reason):
        for make, start in [(PlainStream, "Replaying 3 batches"), (Rows, "The position in the data is taken")]:
            unbroken = train(self.folder, make(), max_steps=14, save_steps=11)
            file = Path(checkpoint(self.folder, 11), "data_state_0.json")
            text = spoil(file.read_text(encoding="utf-8"))
            file.unlink() if text is None else file.write_text(text, encoding="utf-8")
            run, said = resume_and_listen(self.folder, make(), 11, save_steps=11)
            self.assertRegex(said, f"^{start}.* because .*{reason}")
            self.assertEqual(run.weights, unbroken.weights)

    def test_finished_run_trains_no_further(self):
        folder = self.get_auto_remove_tmp_dir()
        unbroken = train(folder, Rows(), max_steps=3)
        resumed = train(folder, Rows(), resume=True, max_steps=3)
        self.assertEqual((resumed.batches, resumed.weights), ([], unbroken.weights))

    @unittest.skipUnless(find_spec("torchdata"), "needs torchdata")
    def test_stateful_data_loader(self):
        from torchdata.stateful_dataloader import StatefulDataLoader

        class OwnLoader(Trainer):
            def get_train_dataloader(self):
                return StatefulDataLoader(self.train_dataset, 3, collate_fn=self.data_collator)

        for make in (StatefulStream, Rows):
            data = lambda: {"dataset": make(), "trainer_class": OwnLoader}  # noqa: B023, E731
            assert_resumes(self.get_auto_remove_tmp_dir(), data, [3, 11], max_steps=14)
