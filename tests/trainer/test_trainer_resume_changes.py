import json
from pathlib import Path

from parameterized import parameterized

from transformers import TrainerCallback, is_torch_available
from transformers.testing_utils import require_torch


if is_torch_available():
    from tests.trainer.resume_state_helper import RecordedResumeCase, TinyRun, tiny_trainer


@require_torch
class ResumeChangesTest(RecordedResumeCase):
    def changes(self, run):
        return run.naming("in the checkpoint and is now")

    def test_each_change_has_one_line_with_both_values(self):
        self.first()
        resumed = self.resume(max_steps=12, max_grad_norm=0.25, logging_strategy="epoch")
        self.assertEqual(len(self.changes(resumed)), 3)
        for words in [("max_steps", 8, 12), ("max_grad_norm", 1.0, 0.25), ("logging_strategy", "steps", "epoch")]:
            self.assertEqual(len(resumed.naming(*words)), 1, words)

    def test_a_length_in_epochs_is_told_in_steps_also_without_a_record(self):
        self.first(max_steps=-1, num_train_epochs=1)
        self.assertEqual(len(self.resume(older=True, max_steps=-1, num_train_epochs=2).naming("max_steps", 6, 12)), 1)

    def test_what_a_callback_did_to_the_arguments_is_no_change(self):
        class Clips(TrainerCallback):
            def on_step_end(self, args, state, control, **kwargs):
                args.max_grad_norm = 0.5

        self.first(callbacks=[Clips()])
        self.assertEqual(self.changes(self.resume(callbacks=[Clips()])), [])

    def test_a_change_is_named_only_until_the_next_checkpoint(self):
        self.first()
        self.resume(max_steps=12, max_grad_norm=0.25)
        third = tiny_trainer(self.folder / "third", max_steps=12, max_grad_norm=0.25)
        self.assertEqual(self.changes(TinyRun(third, self.checkpoint(8, "second"))), [])

    @parameterized.expand([("{",), ("[]",), (json.dumps({"version": 99, "step": 4}),), ('{"version": 1, "step": 3}',)])
    def test_a_record_that_cannot_be_used_is_named_and_passed_over(self, text):
        unbroken = self.first()
        Path(self.checkpoint(4), "run_settings.json").write_text(text, encoding="utf-8")
        resumed = self.resume()
        self.assertEqual((resumed.weights, len(resumed.naming("run_settings.json"))), (unbroken.weights, 1))
