from transformers import is_torch_available
from transformers.testing_utils import require_torch


if is_torch_available():
    from tests.trainer.resume_state_helper import ResumeCase, steps_with


@require_torch
class ResumeIntervalsTest(ResumeCase):
    def test_new_intervals_are_used(self):
        self.first(logging_steps=4, eval_strategy="steps", eval_steps=4)
        resumed = self.resume(logging_steps=1, eval_strategy="steps", eval_steps=2, save_steps=7)
        self.assertEqual(steps_with("loss", resumed), [4, 5, 6, 7, 8])
        self.assertEqual(steps_with("eval_loss", resumed), [4, 6, 8])
        self.assertEqual({path.name for path in (self.folder / "second").iterdir()}, {"checkpoint-7", "checkpoint-8"})

    def test_a_share_is_no_change_until_the_length_changes(self):
        shares = {"logging_steps": 0.25, "save_steps": 0.5}
        self.first(**shares)
        same = self.resume(**shares)
        self.assertEqual((steps_with("loss", same), same.naming("logging_steps")), ([2, 4, 6, 8], []))
        self.assertEqual(steps_with("loss", self.resume(max_steps=12, **shares)), [2, 4, 6, 9, 12])
