import json
import os
import shutil
import subprocess
import sys
import threading
import unittest
from pathlib import Path
from unittest.mock import patch

from parameterized import parameterized

from transformers import TrainingArguments, is_torch_available
from transformers.testing_utils import require_torch
from transformers.trainer_resume.saving.safe_saves import clear_aside, missing_share, move_aside
from transformers.trainer_utils import rotate_checkpoints


if is_torch_available():
    from tests.trainer import killed_saves_helper
    from tests.trainer.resume_state_helper import TornCheckpointCase, tiny_trainer


@require_torch
class SafeSavesTest(TornCheckpointCase):
    @unittest.skipUnless(hasattr(os, "fork"), "needs fork")
    def test_kill_at_every_moment_of_a_save(self):
        kills = Path(self.get_auto_remove_tmp_dir())
        command = [sys.executable, killed_saves_helper.__file__, str(kills), "--save_twice"]
        subprocess.run(command, env=self.get_env(), check=True, capture_output=True)
        self.assertGreater(len(os.listdir(kills)), 30)
        make, weights_after = killed_saves_helper.make_trainer, killed_saves_helper.weights_after
        expected = weights_after(make(self.folder / "unbroken"))
        for folder in kills.iterdir():
            self.assertEqual(weights_after(make(folder, save_total_limit=1), True), expected, folder)
            self.assertEqual(os.listdir(folder), ["checkpoint-4"])

    def test_another_process_had_not_finished(self):
        for step, ranks in [(2, [0, 1]), (3, [0])]:
            for rank in ranks:
                shutil.copy(self.newest / "rng_state.pth", self.folder / f"checkpoint-{step}/rng_state_{rank}.pth")
        self.assertEqual(self.last(), "checkpoint-2")
        rotate_checkpoints(self.folder, save_total_limit=1)
        self.assertEqual(sorted(os.listdir(self.folder)), ["checkpoint-2", "checkpoint-3"])

    @parameterized.expand([({}, 3), ({"processes": 2}, 3), ({"processes": 4}, 2), ({"the number of processes": 4}, 2)])
    def test_fewer_processes_than_in_the_save_before(self, recorded, expected):
        for step, ranks in [(2, range(4)), (3, range(2))]:
            for rank in ranks:
                shutil.copy(self.newest / "rng_state.pth", self.folder / f"checkpoint-{step}/rng_state_{rank}.pth")
        position = {"settings": recorded}
        (self.newest / "data_state_0.json").write_text(json.dumps(position), encoding="utf-8")
        for now in ({}, {"WORLD_SIZE": "2"}, {"WORLD_SIZE": "4"}):
            with patch.dict(os.environ, now):
                self.assertEqual(self.last(), f"checkpoint-{expected}")

    def test_rotation_leaves_something_to_resume_from_beside_a_marked_checkpoint(self):
        (self.newest / "checkpoint-is-incomplete.txt").touch()
        rotate_checkpoints(self.folder, save_total_limit=1)
        self.assertEqual(self.go_on().weights, self.expected)

    def test_rotation_spares_the_last_whole_checkpoint(self):
        for name in ("checkpoint-2", "checkpoint-3"):
            (self.folder / name / "trainer_state.json").unlink()
        rotate_checkpoints(self.folder, save_total_limit=1)
        self.assertEqual(sorted(os.listdir(self.folder)), ["checkpoint-1", "checkpoint-3"])

    @parameterized.expand([([2], [2, 3]), ([2, 3], [1, 2, 3])])
    def test_rotation_takes_no_folder_before_its_turn(self, slimmed, kept):
        for step in slimmed:
            (self.folder / f"checkpoint-{step}/trainer_state.json").unlink()
        rotate_checkpoints(self.folder, save_total_limit=2)
        self.assertEqual(sorted(os.listdir(self.folder)), [f"checkpoint-{step}" for step in kept])

    def test_saving_a_step_again_keeps_other_files(self):
        (self.folder / "checkpoint-2" / "notes.txt").write_text("mine", encoding="utf-8")
        self.go_on(None, callbacks=[killed_saves_helper.SavesEpochsLastStepTwice()])
        self.assertEqual((self.folder / "checkpoint-2" / "notes.txt").read_text(encoding="utf-8"), "mine")
        self.assertEqual(sorted(os.listdir(self.folder)), [f"checkpoint-{step}" for step in (1, 2, 3, 4)])

    def test_saving_a_step_again_keeps_other_files_in_its_folders(self):
        (self.newest / "adapter").mkdir()
        (self.newest / "adapter" / "notes.txt").touch()
        move_aside(self.newest)
        shutil.copytree(self.folder / "checkpoint-2", self.newest, dirs_exist_ok=True)
        (self.newest / "adapter").mkdir()
        clear_aside(self.newest, 1)
        self.assertEqual(os.listdir(self.newest / "adapter"), ["notes.txt"])

    def test_a_file_that_another_process_has_just_begun_does_not_undo_the_save(self):
        state = (self.newest / "rng_state.pth").read_bytes()
        for rank in range(2):
            (self.newest / f"rng_state_{rank}.pth").write_bytes(state)
        move_aside(self.newest)
        shutil.copytree(self.folder / "checkpoint-2", self.newest, dirs_exist_ok=True)
        (self.newest / "rng_state_0.pth").write_bytes(state)
        late, expected = self.newest / "rng_state_1.pth", (self.newest / "model.safetensors").read_bytes()

        def begin_file(checkpoint):
            late.touch()
            return missing_share(checkpoint)

        with (
            patch("transformers.trainer_resume.saving.safe_saves.missing_share", begin_file),
            patch("time.sleep", lambda _: late.write_bytes(state)),
        ):
            clear_aside(self.newest, 2)
        self.assertEqual((self.newest / "model.safetensors").read_bytes(), expected)

    def test_another_process_does_not_write_into_the_save_that_is_moved_aside(self):
        trainer = tiny_trainer(self.folder)
        trainer.state.global_step = 3

        def write_share(folder, **_):
            Path(folder).mkdir(exist_ok=True)
            Path(folder, "share.txt").touch()

        first = threading.Timer(0.3, move_aside, [self.newest])
        first.start()
        with (
            patch.object(TrainingArguments, "should_save", False),
            patch.object(trainer, "save_model", write_share),
            patch.object(trainer, "_save_optimizer_and_scheduler"),
        ):
            trainer._save_checkpoint(trainer.model, None)
        first.join()
        self.assertTrue((self.newest / "share.txt").exists())
