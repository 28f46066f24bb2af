from parameterized import parameterized

from transformers import is_torch_available
from transformers.testing_utils import require_torch


if is_torch_available():
    from tests.trainer.resume_state_helper import ResumeCase


@require_torch
class ResumeLongerRunTest(ResumeCase):
    @parameterized.expand([({"max_steps": 4},), ({"max_steps": 6},), ({"warmup_steps": 6},)])
    def test_the_first_step_has_the_new_schedules_rate(self, before):
        self.first(**before)
        self.assertEqual(self.resume().rates, [0.1 * left / 8 for left in (4, 3, 2, 1)])

    @parameterized.expand(["linear", "cosine", "constant", "inverse_sqrt"])
    def test_the_same_schedule_is_left_alone(self, kind):
        options = {"lr_scheduler_type": kind, "warmup_steps": 2}
        self.assertEqual(self.first(**options).rates[4:], self.resume(**options).rates)
