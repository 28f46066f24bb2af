from transformers import is_torch_available
from transformers.testing_utils import require_torch
from transformers.trainer_resume.saving.checksums import CHECKSUMS_NAME, find_changed_file


if is_torch_available():
    from tests.trainer.resume_state_helper import TornCheckpointCase


@require_torch
class ChecksumsTest(TornCheckpointCase):
    def test_one_changed_bit_in_any_file_is_named(self):
        self.go_on(save_checksums=True)
        checkpoint = self.folder / "checkpoint-4"
        files = [file for file in checkpoint.iterdir() if file.name != CHECKSUMS_NAME]
        self.assertGreater(len(files), 5)
        for file in files:
            content = bytearray(whole := file.read_bytes())
            content[len(content) // 2] ^= 1
            file.write_bytes(content)
            self.assertEqual(find_changed_file(checkpoint).file, file.name)
            file.unlink()
            self.assertEqual(find_changed_file(checkpoint).file, file.name)
            file.write_bytes(whole)
            self.assertIsNone(find_changed_file(checkpoint))
        (checkpoint / CHECKSUMS_NAME).write_bytes(bytes(100))
        self.assertEqual(find_changed_file(checkpoint).file, CHECKSUMS_NAME)

    def test_by_default_a_checkpoint_can_be_edited(self):
        (self.newest / "optimizer.pt").unlink()
        self.assertEqual(self.last(), "checkpoint-3")

    def test_damage_that_only_checksums_show(self):
        self.go_on(None, save_checksums=True)
        weights = self.folder / "checkpoint-4/model.safetensors"
        weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
        with self.assertRaisesRegex(ValueError, "model.safetensors.*checkpoint-3"):
            self.go_on(str(weights.parent))
        self.assertEqual(self.go_on().weights, self.expected)
        self.assertEqual(self.last(), "checkpoint-4", "saved again without checksums, it does not keep the old ones")
