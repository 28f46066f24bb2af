from parameterized import parameterized

from transformers import is_torch_available
from transformers.testing_utils import require_torch


if is_torch_available():
    from tests.trainer.resume_state_helper import ResumeCase


@require_torch
class ResumeTrainLossTest(ResumeCase):
    @parameterized.expand([(4,), (12,)])
    def test_it_is_the_unbroken_runs(self, step):
        # The logged losses stand for 1, 3 and 4 steps.
        options = {"max_steps": 12, "logging_steps": 4, "logging_first_step": True}
        self.assertAlmostEqual(self.first(**options).loss, self.resume(step, **options).loss, 6)
