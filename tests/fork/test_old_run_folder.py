import shutil
from pathlib import Path

from transformers import TrainingArguments, is_torch_available
from transformers.testing_utils import TestCasePlus, require_torch
from transformers.trainer_run_folder import FLAGS_NAME, RunFolder


if is_torch_available():
    from transformers import T5Config, T5ForConditionalGeneration, Trainer

FLAGS = {"max_steps": 2, "token": "secret"}


@require_torch
class RunFolderTest(TestCasePlus):
    def setUp(self):
        super().setUp()
        self.folder = Path(self.get_auto_remove_tmp_dir()).resolve() / "run"
        self.choose().claim()
        config = T5Config(vocab_size=8, d_model=4, d_kv=2, d_ff=4, num_layers=1, decoder_start_token_id=0)
        args = TrainingArguments(str(self.folder), max_steps=2, save_steps=1, use_cpu=True)
        Trainer(T5ForConditionalGeneration(config), args, train_dataset=[{"input_ids": [2], "labels": [3]}]).train()
        self.newest = str(self.folder / "checkpoint-2")

    def choose(self, flags=FLAGS, resume=None, overwrite=False):
        return RunFolder.choose(str(self.folder), flags, resume, overwrite)

    def test_an_interrupted_run_is_resumed_only_by_the_same_flags(self):
        self.assertEqual(self.choose(), RunFolder(self.folder, self.newest, FLAGS))
        self.assertEqual(self.choose({}), RunFolder(self.folder.with_name("run-2"), None, {}))
        self.assertNotIn("secret", (self.folder / FLAGS_NAME).read_text(encoding="utf-8"))

    def test_finished_runs_are_left_alone(self):
        (self.folder / "train_results.json").touch()
        shutil.copytree(self.folder, self.folder.with_name("run-2"))
        self.assertEqual(self.choose().path.name, "run-3")

    def test_overwriting_deletes_only_checkpoints_and_only_when_claimed(self):
        (self.folder / "config.json").touch()
        (self.folder / "checkpoint-notes").mkdir()
        run = self.choose(overwrite=True)
        self.assertTrue(Path(self.newest).exists())
        run.claim()
        self.assertEqual(
            {path.name for path in self.folder.iterdir()}, {"config.json", "checkpoint-notes", FLAGS_NAME}
        )

    def test_overwriting_spares_the_weights_that_the_run_starts_from(self):
        with self.assertRaisesRegex(ValueError, "would delete --model_name_or_path"):
            self.choose({"model_name_or_path": self.newest}, overwrite=True)

    def test_ways_to_name_a_checkpoint(self):
        for resume in ("True", str(self.folder), self.newest):
            run = self.choose(resume=resume, overwrite=True)
            run.claim()
            self.assertEqual(run.checkpoint, self.newest)
            self.assertTrue(Path(self.newest).exists())
        self.assertRaisesRegex(ValueError, "holds no checkpoint", self.choose, resume=str(self.folder / "absent"))
