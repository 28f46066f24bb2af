import json
import os
import shutil
import subprocess
import sys
import unittest
from pathlib import Path
from unittest.mock import patch

from parameterized import parameterized

from transformers import is_torch_available
from transformers.testing_utils import CaptureLogger, TestCasePlus, require_torch
from transformers.trainer_utils import get_last_checkpoint, rotate_checkpoints
from transformers.utils import logging


if is_torch_available():
    from tests.trainer import killed_saves_helper
    from tests.trainer.killed_saves_helper import SavesEpochsLastStepTwice, make_trainer, weights_after


@require_torch
class WholeCheckpointsTest(TestCasePlus):
    def setUp(self):
        super().setUp()
        self.folder = Path(self.get_auto_remove_tmp_dir())
        self.expected = weights_after(make_trainer(self.folder))
        shutil.rmtree(self.folder / "checkpoint-4")
        self.newest = self.folder / "checkpoint-3"

    def last(self):
        return Path(get_last_checkpoint(self.folder)).name

    @unittest.skipUnless(hasattr(os, "fork"), "needs fork")
    def test_kill_at_every_moment_of_a_save(self):
        kills = Path(self.get_auto_remove_tmp_dir())
        command = [sys.executable, killed_saves_helper.__file__, str(kills), "--save_twice"]
        subprocess.run(command, env=self.get_env(), check=True, capture_output=True)
        self.assertGreater(len(os.listdir(kills)), 30)
        for folder in kills.iterdir():
            self.assertEqual(weights_after(make_trainer(folder, save_total_limit=1), True), self.expected, folder)
            self.assertEqual(os.listdir(folder), ["checkpoint-4"])

    @parameterized.expand(["model.safetensors", "optimizer.pt", "scheduler.pt", "rng_state.pth", "trainer_state.json"])
    def test_file_cut_short(self, name):
        content = (self.newest / name).read_bytes()
        for size in (0, 1, 20, len(content) - 3):
            (self.newest / name).write_bytes(content[:size])
            self.assertEqual(self.last(), "checkpoint-2")
        with CaptureLogger(logging.get_logger("transformers")) as log:
            self.assertEqual(weights_after(make_trainer(self.folder), True), self.expected)
        self.assertRegex(log.out, f"Passing over .*checkpoint-3.*{name} is cut short")

    @parameterized.expand([("optimizer.pt", bytes(5000)), ("tokenizer.json", b'{"version": "1'), ("config.json", b"")])
    def test_damage_that_shows_without_checksums(self, name, content):
        (self.newest / name).write_bytes(content)
        self.assertEqual(self.last(), "checkpoint-2")

    def test_damage_that_only_checksums_show(self):
        make_trainer(self.folder, save_checksums=True).train()
        weights = self.folder / "checkpoint-4/model.safetensors"
        weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
        with self.assertRaisesRegex(ValueError, "model.safetensors.*checkpoint-3"):
            make_trainer(self.folder).train(str(weights.parent))
        self.assertEqual(weights_after(make_trainer(self.folder), True), self.expected)
        self.assertEqual(self.last(), "checkpoint-4", "saved again without checksums, it does not keep the old ones")

    def test_another_process_had_not_finished(self):
        for step, ranks in [(2, [0, 1]), (3, [0])]:
            for rank in ranks:
                shutil.copy(self.newest / "rng_state.pth", self.folder / f"checkpoint-{step}/rng_state_{rank}.pth")
        self.assertEqual(self.last(), "checkpoint-2")
        rotate_checkpoints(self.folder, save_total_limit=1)
        self.assertEqual(sorted(os.listdir(self.folder)), ["checkpoint-2", "checkpoint-3"])

    @parameterized.expand([(None, "checkpoint-3"), (2, "checkpoint-3"), (4, "checkpoint-2")])
    def test_fewer_processes_than_in_the_save_before(self, recorded, expected):
        for step, ranks in [(2, range(4)), (3, range(2))]:
            for rank in ranks:
                shutil.copy(self.newest / "rng_state.pth", self.folder / f"checkpoint-{step}/rng_state_{rank}.pth")
        position = {"settings": {"the number of processes": recorded} if recorded else {}}
        (self.newest / "data_state_0.json").write_text(json.dumps(position), encoding="utf-8")
        for now in ({}, {"WORLD_SIZE": "2"}, {"WORLD_SIZE": "4"}):
            with patch.dict(os.environ, now):
                self.assertEqual(self.last(), expected)

    def test_mark_of_a_checkpoint_on_a_signal(self):
        (self.newest / "checkpoint-is-incomplete.txt").touch()
        self.assertEqual(self.last(), "checkpoint-2")
        rotate_checkpoints(self.folder, save_total_limit=1)
        self.assertEqual(weights_after(make_trainer(self.folder), True), self.expected)

    def test_rotation_takes_torn_checkpoints_first(self):
        for name in ("checkpoint-2", "checkpoint-3"):
            (self.folder / name / "trainer_state.json").unlink()
        rotate_checkpoints(self.folder, save_total_limit=1)
        self.assertEqual(sorted(os.listdir(self.folder)), ["checkpoint-1", "checkpoint-3"])

    def test_torn_checkpoint_given_by_name(self):
        (self.newest / "trainer_state.json").unlink()
        with self.assertRaisesRegex(ValueError, "no trainer_state.json. The newest whole one is .*checkpoint-2"):
            make_trainer(self.folder).train(str(self.newest))

    def test_no_whole_checkpoint(self):
        for file in self.folder.glob("*/trainer_state.json"):
            file.unlink()
        with self.assertRaisesRegex(ValueError, "There is no whole one"):
            make_trainer(self.folder).train(True)

    def test_saving_a_step_again_keeps_other_files(self):
        (self.folder / "checkpoint-2" / "notes.txt").write_text("mine", encoding="utf-8")
        make_trainer(self.folder, SavesEpochsLastStepTwice()).train()
        self.assertEqual((self.folder / "checkpoint-2" / "notes.txt").read_text(encoding="utf-8"), "mine")
        self.assertEqual(sorted(os.listdir(self.folder)), [f"checkpoint-{step}" for step in (1, 2, 3, 4)])
