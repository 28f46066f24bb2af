from transformers import is_torch_available
from transformers.testing_utils import require_torch


if is_torch_available():
    from tests.trainer.resume_state_helper import ResumeCase, steps_with


@require_torch
class ResumeEvalOnStartTest(ResumeCase):
    def test_it_is_not_repeated(self):
        self.first(eval_on_start=True)
        self.assertEqual(steps_with("eval_loss", self.resume(eval_on_start=True)), [0])

    def test_it_runs_when_it_is_turned_on(self):
        self.first()
        self.assertEqual(steps_with("eval_loss", self.resume(eval_on_start=True)), [4])
