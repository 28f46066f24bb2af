from parameterized import parameterized

from transformers import is_torch_available
from transformers.testing_utils import require_torch


if is_torch_available():
    from tests.trainer.resume_state_helper import TornCheckpointCase


@require_torch
class WholeCheckpointsTest(TornCheckpointCase):
    @parameterized.expand(["model.safetensors", "optimizer.pt", "scheduler.pt", "rng_state.pth", "trainer_state.json"])
    def test_file_cut_short(self, name):
        content = (self.newest / name).read_bytes()
        for size in (0, 1, 20, len(content) - 3):
            (self.newest / name).write_bytes(content[:size])
            self.assertEqual(self.last(), "checkpoint-2")
        resumed = self.go_on()
        self.assertEqual((resumed.weights, len(resumed.naming("checkpoint-3", name))), (self.expected, 1))

    @parameterized.expand([("optimizer.pt", bytes(5000)), ("tokenizer.json", b'{"version": "1'), ("config.json", b"")])
    def test_other_damage(self, name, content):
        (self.newest / name).write_bytes(content)
        self.assertEqual(self.last(), "checkpoint-2")

    def test_mark_of_a_checkpoint_on_a_signal(self):
        (self.newest / "checkpoint-is-incomplete.txt").touch()
        self.assertEqual(self.last(), "checkpoint-2")

    def test_torn_checkpoint_given_by_name(self):
        (self.newest / "trainer_state.json").unlink()
        with self.assertRaisesRegex(ValueError, "no trainer_state.json. The newest whole one is .*checkpoint-2"):
            self.go_on(str(self.newest))

    def test_no_whole_checkpoint(self):
        for file in self.folder.glob("*/trainer_state.json"):
            file.unlink()
        with self.assertRaisesRegex(ValueError, "There is no whole one"):
            self.go_on()
