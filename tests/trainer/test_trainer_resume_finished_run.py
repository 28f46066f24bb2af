from transformers import is_torch_available
from transformers.testing_utils import require_torch


if is_torch_available():
    from tests.trainer.resume_state_helper import ResumeCase


@require_torch
class ResumeFinishedRunTest(ResumeCase):
    def test_a_finished_run_takes_no_step(self):
        unbroken, resumed = self.first(), self.resume(8)
        self.assertEqual((resumed.steps, resumed.weights), ([], unbroken.weights))

    def test_a_run_that_is_shorter_than_its_checkpoint_takes_no_step(self):
        self.first()
        self.assertEqual(self.resume(max_steps=3).steps, [])

    def test_a_longer_run_goes_on(self):
        self.first()
        self.assertEqual(self.resume(8, max_steps=9).steps, [9])
