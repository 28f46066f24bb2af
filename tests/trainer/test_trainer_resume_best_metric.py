from transformers import is_torch_available
from transformers.testing_utils import require_torch


if is_torch_available():
    from tests.trainer.resume_state_helper import WORSENING, ResumeCase, ScoredTrainer


@require_torch
class ResumeBestMetricTest(ResumeCase):
    def best(self, run):
        return run.trainer.state.best_global_step, run.trainer.state.best_metric

    def test_another_metric_starts_the_choice_again(self):
        self.first(**WORSENING)
        resumed = self.resume(**WORSENING | {"metric_for_best_model": "gain", "greater_is_better": False})
        self.assertEqual(self.best(resumed), (5, 105))
        self.assertEqual(len(resumed.naming("metric_for_best_model", "loss", "gain")), 1)

    def test_so_does_the_other_direction(self):
        class Peaks(ScoredTrainer):
            def score(self, step):
                return -abs(step - 4.0) * (9 if step > 4 else 1)

        peak = WORSENING | {"kind": Peaks}
        self.first(**peak)
        self.assertEqual(self.best(self.resume(greater_is_better=True, **peak)), (5, -9))

    def test_another_spelling_keeps_the_best(self):
        self.first(**WORSENING)
        resumed = self.resume(**WORSENING | {"metric_for_best_model": "eval_loss"})
        self.assertEqual((self.best(resumed), resumed.naming("metric_for_best_model")), ((1, 1), []))
