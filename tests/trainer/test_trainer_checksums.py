from pathlib import Path

from transformers import TrainingArguments, is_torch_available
from transformers.testing_utils import TestCasePlus, require_torch
from transformers.trainer_resume.checksums import CHECKSUMS_NAME, find_changed_file


if is_torch_available():
    from transformers import BertConfig, BertForMaskedLM, Trainer


@require_torch
class ChecksumsTest(TestCasePlus):
    def save(self, **arguments):
        model = BertForMaskedLM(BertConfig(vocab_size=50, hidden_size=12, intermediate_size=12, num_hidden_layers=1))
        args = TrainingArguments(self.get_auto_remove_tmp_dir(), max_steps=1, use_cpu=True, **arguments)
        Trainer(model, args, train_dataset=[{"input_ids": [5, 6], "labels": [5, 6]}]).train()
        return Path(args.output_dir, "checkpoint-1")

    def test_one_changed_bit_in_any_file_is_named(self):
        checkpoint = self.save(save_checksums=True)
        files = [file for file in checkpoint.iterdir() if file.name != CHECKSUMS_NAME]
        self.assertGreater(len(files), 5)
        for file in files:
            content = bytearray(whole := file.read_bytes())
            content[len(content) // 2] ^= 1
            file.write_bytes(content)
            self.assertIn(file.name, find_changed_file(checkpoint))
            file.unlink()
            self.assertIn(file.name, find_changed_file(checkpoint))
            file.write_bytes(whole)
            self.assertIsNone(find_changed_file(checkpoint))
        (checkpoint / CHECKSUMS_NAME).write_bytes(bytes(100))
        self.assertIn(CHECKSUMS_NAME, find_changed_file(checkpoint))

    def test_by_default_a_checkpoint_can_be_edited(self):
        checkpoint = self.save()
        (checkpoint / "optimizer.pt").unlink()
        self.assertIsNone(find_changed_file(checkpoint))
