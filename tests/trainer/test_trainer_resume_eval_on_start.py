from parameterized import parameterized

from transformers import is_torch_available
from transformers.testing_utils import require_torch


if is_torch_available():
    from tests.trainer.resume_state_helper import ResumeCase


@require_torch
class ResumeEvalOnStartTest(ResumeCase):
    @parameterized.expand([(False,), (True,)])
    def test_it_is_not_repeated(self, older):
        self.first(eval_on_start=True)
        self.assertEqual(self.resume(older=older, eval_on_start=True).steps_with("eval_loss"), [0])

    @parameterized.expand([(False,), (True,)])
    def test_it_runs_when_it_is_turned_on(self, older):
        self.first()
        self.assertEqual(self.resume(older=older, eval_on_start=True).steps_with("eval_loss"), [4])
