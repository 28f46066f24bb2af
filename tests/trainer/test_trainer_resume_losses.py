import json
from pathlib import Path
from statistics import fmean

from parameterized import parameterized

from transformers import is_torch_available
from transformers.testing_utils import require_torch


if is_torch_available():
    from tests.trainer.resume_state_helper import RecordedResumeCase, TinyRun, comparable, tiny_trainer
    from transformers import Trainer


@require_torch
class ResumeLossesTest(RecordedResumeCase):
    @parameterized.expand([({"logging_steps": 3},), ({"logging_strategy": "no"},), ({"logging_strategy": "epoch"},)])
    def test_the_log_is_the_unbroken_runs(self, args):
        args = args | {"save_steps": 1, "include_num_input_tokens_seen": "all"}
        unbroken = self.first(**args)
        for step in (1, 3, 5, 7):
            resumed = self.resume(step, **args)
            self.assertEqual(comparable(resumed.trainer.state), comparable(unbroken.trainer.state))

    def test_a_resume_of_a_resume(self):
        unbroken = self.first(save_steps=2, logging_steps=7)
        self.resume(2, save_steps=2, logging_steps=7)
        third = TinyRun(tiny_trainer(self.folder, save_steps=2, logging_steps=7), self.checkpoint(4, "second"))
        self.assertEqual(comparable(third.trainer.state), comparable(unbroken.trainer.state))

    def test_a_step_that_is_saved_half_way_counts_once(self):
        class SavesHalfWay(Trainer):
            def _clip_grad_norm(self, model):
                if self.state.global_step == 2:
                    self._save_checkpoint(model, None)
                return super()._clip_grad_norm(model)

        args = {"gradient_accumulation_steps": 2, "logging_steps": 5, "include_num_input_tokens_seen": "all"}
        unbroken = self.first(kind=SavesHalfWay, **args)
        self.assertEqual(comparable(self.resume(2, **args).trainer.state), comparable(unbroken.trainer.state))

    def test_an_older_checkpoint_counts_the_steps_that_it_logged(self):
        losses = [entry["loss"] for entry in self.first(logging_steps=1).trainer.state.log_history[:8]]
        self.first(logging_steps=3)
        self.assertAlmostEqual(self.resume(older=True, logging_steps=3).loss, fmean(losses[:3] + losses[4:]), 6)

    def test_the_sums_of_another_number_of_processes_are_averaged(self):
        unbroken = self.first()
        content = json.loads(Path(self.checkpoint(4), "loss_state_0.json").read_bytes())
        for rank, share in enumerate([0.5, 1.5]):
            own = content | {"rank": rank, "sums": content["sums"] | {"unlogged": content["sums"]["unlogged"] * share}}
            Path(self.checkpoint(4), f"loss_state_{rank}.json").write_text(json.dumps(own), encoding="utf-8")
        self.assertAlmostEqual(self.resume().loss, unbroken.loss, 6)

    def test_a_damaged_file_is_named_and_passed_over(self):
        unbroken = self.first(logging_steps=2)
        Path(self.checkpoint(4), "loss_state_0.json").write_text("{", encoding="utf-8")
        resumed = self.resume(logging_steps=2)
        self.assertAlmostEqual(resumed.loss, unbroken.loss, 6)
        self.assertEqual(len(resumed.naming("loss_state_0.json")), 1)
