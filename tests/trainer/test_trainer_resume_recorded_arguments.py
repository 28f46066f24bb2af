from transformers import TrainerCallback, is_torch_available
from transformers.testing_utils import require_torch


if is_torch_available():
    from tests.trainer.resume_state_helper import WORSENING, ResumeCase, TinyRun, steps_with, tiny_trainer


@require_torch
class ResumeRecordedArgumentsTest(ResumeCase):
    def test_an_interval_that_a_callback_set_carries_over(self):
        class LogsLess(TrainerCallback):
            def on_step_end(self, args, state, control, **kwargs):
                if state.global_step == 2:
                    state.logging_steps = 3

        unbroken = self.first(logging_steps=1, callbacks=[LogsLess()])
        resumed = self.resume(logging_steps=1, callbacks=[LogsLess()])
        self.assertEqual(
            (steps_with("loss", resumed), resumed.naming("logging_steps")), (steps_with("loss", unbroken), [])
        )

    def test_eval_on_start_that_a_resume_turned_on_is_not_repeated(self):
        self.first()
        self.resume(eval_on_start=True, save_steps=2)
        third = TinyRun(tiny_trainer(self.folder / "third", eval_on_start=True), self.checkpoint(6, "second"))
        self.assertEqual(steps_with("eval_loss", third), [4])

    def test_a_new_direction_shows_after_one_evaluation(self):
        options = WORSENING | {"eval_steps": 4}
        self.first(greater_is_better=True, **options)
        self.assertEqual(self.resume(**options).trainer.state.best_global_step, 8)
