from pathlib import Path

from parameterized import parameterized

from transformers import BertConfig, TrainingArguments, is_torch_available
from transformers.testing_utils import CaptureLogger, LoggingLevel, TestCasePlus, require_torch
from transformers.utils import logging


if is_torch_available():
    from transformers import BertForSequenceClassification, Trainer


@require_torch
class MissingStateTest(TestCasePlus):
    def warnings_after(self, remove=None, saved_only_model=False, saves_only_model=False):
        folder = self.get_auto_remove_tmp_dir()
        config = BertConfig(vocab_size=9, hidden_size=12, intermediate_size=4, num_hidden_layers=1)

        def train(steps, only_model):
            args = TrainingArguments(folder, max_steps=steps, save_only_model=only_model, use_cpu=True)
            rows = [{"input_ids": [1, 2], "label": 0}] * 16
            Trainer(BertForSequenceClassification(config), args, train_dataset=rows).train(steps > 1)

        train(1, saved_only_model)
        if remove:
            Path(folder, "checkpoint-1", remove).unlink()
        logger = logging.get_logger("transformers.trainer_resume.state.missing_files")
        with LoggingLevel(logging.WARNING), CaptureLogger(logger) as log:
            train(2, saves_only_model)
        return log.out

    @parameterized.expand(["optimizer.pt", "scheduler.pt", "rng_state.pth"])
    def test_missing_file_is_named(self, name):
        self.assertIn(f"checkpoint-1 has no {name}, so", self.warnings_after(remove=name))

    def test_whole_checkpoint_is_quiet(self):
        self.assertEqual(self.warnings_after(), "")

    def test_it_is_the_checkpoints_save_only_model_that_counts(self):
        self.assertEqual(self.warnings_after(saved_only_model=True), "")
        self.assertIn("no optimizer.pt", self.warnings_after(remove="optimizer.pt", saves_only_model=True))
