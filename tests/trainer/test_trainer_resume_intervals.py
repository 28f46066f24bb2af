from parameterized import parameterized

from transformers import TrainerCallback, is_torch_available
from transformers.testing_utils import require_torch


if is_torch_available():
    from tests.trainer.resume_state_helper import ResumeCase


@require_torch
class ResumeIntervalsTest(ResumeCase):
    @parameterized.expand([(False,), (True,)])
    def test_new_intervals_are_used(self, older):
        self.first(logging_steps=4, eval_strategy="steps", eval_steps=4)
        resumed = self.resume(older=older, logging_steps=1, eval_strategy="steps", eval_steps=2, save_steps=7)
        self.assertEqual(resumed.steps_with("loss"), [4, 5, 6, 7, 8])
        self.assertEqual(resumed.steps_with("eval_loss"), [4, 6, 8])
        self.assertEqual({path.name for path in (self.folder / "second").iterdir()}, {"checkpoint-7", "checkpoint-8"})

    @parameterized.expand([(False,), (True,)])
    def test_a_share_is_no_change_until_the_length_changes(self, older):
        shares = {"logging_steps": 0.25, "save_steps": 0.5}
        self.first(**shares)
        same = self.resume(older=older, **shares)
        self.assertEqual((same.steps_with("loss"), same.naming("logging_steps")), ([2, 4, 6, 8], []))
        self.assertEqual(self.resume(max_steps=12, **shares).steps_with("loss"), [2, 4, 6, 9, 12])

    def test_an_interval_that_a_callback_set_carries_over(self):
        class LogsLess(TrainerCallback):
            def on_step_end(self, args, state, control, **kwargs):
                if state.global_step == 2:
                    state.logging_steps = 3

        unbroken = self.first(logging_steps=1, callbacks=[LogsLess()])
        resumed = self.resume(logging_steps=1, callbacks=[LogsLess()])
        self.assertEqual(
            (resumed.steps_with("loss"), resumed.naming("logging_steps")), (unbroken.steps_with("loss"), [])
        )
