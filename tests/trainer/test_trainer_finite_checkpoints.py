import os
from pathlib import Path

from parameterized import parameterized

from transformers import is_torch_available
from transformers.testing_utils import TestCasePlus, require_torch


if is_torch_available():
    import torch
    from safetensors.torch import load_file

    from transformers import Trainer, TrainingArguments

    class DivergingLine(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": super().forward(x).square().mean(), "logits": x}


@require_torch
class FiniteCheckpointsTest(TestCasePlus):
    def setUp(self):
        super().setUp()
        self.folder = self.get_auto_remove_tmp_dir()

    def kept_after(self, steps, bad_step=3, resume=None, **arguments):
        """Trains, with a NaN in the row of `bad_step`. Returns whether each checkpoint left is finite, by its step."""
        rows = [{"x": [torch.nan if step == bad_step else 1.0], "labels": 0} for step in range(1, 9)]
        usual = {"save_steps": 1, "per_device_train_batch_size": 1, "train_sampling_strategy": "sequential"}
        args = TrainingArguments(self.folder, max_steps=steps, use_cpu=True, **usual | arguments)
        trainer = Trainer(DivergingLine(1, 1), args, train_dataset=rows, eval_dataset=rows[:1])
        trainer.compute_metrics = lambda _: {"age": trainer.state.global_step}
        trainer.train(resume and f"{self.folder}/checkpoint-{resume}")
        files = {
            int(name.split("-")[1]): f"{self.folder}/{name}/model.safetensors" for name in os.listdir(self.folder)
        }
        return {step: bool(load_file(file)["weight"].isfinite()) for step, file in files.items()}

    @parameterized.expand([(1, {2: True, 6: False}), (2, {2: True, 5: False, 6: False})])
    def test_it_is_kept_beyond_the_limit(self, limit, expected):
        self.assertEqual(self.kept_after(6, save_total_limit=limit), expected)

    def test_it_is_kept_if_the_best_checkpoint_has_diverged(self):
        best = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "age"}
        self.assertEqual(self.kept_after(4, save_total_limit=1, **best), {2: True, 4: False})

    def test_it_is_kept_among_checkpoints_of_an_earlier_release(self):
        self.kept_after(4)
        for mark in Path(self.folder).glob("*/*.txt"):
            mark.unlink()
        self.assertEqual(self.kept_after(6, resume=4, save_total_limit=1), {2: True, 6: False})

    def test_a_run_that_was_mended_returns_to_its_limit(self):
        self.kept_after(6, save_total_limit=1)
        self.assertTrue(self.kept_after(4, bad_step=None, resume=2, save_total_limit=1)[4])
        self.assertEqual(self.kept_after(6, bad_step=None, resume=4, save_total_limit=1), {6: True})
