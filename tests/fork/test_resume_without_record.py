"""The fixes that stand alone upstream also hold here for a checkpoint without a record, which takes another path."""

from tests.trainer import test_trainer_resume_best_metric as best_metric
from tests.trainer import test_trainer_resume_eval_on_start as eval_on_start
from tests.trainer import test_trainer_resume_intervals as intervals
from tests.trainer.resume_state_helper import RecordedResumeCase


class WithoutRecord(RecordedResumeCase):
    def resume(self, step=4, **options):
        return super().resume(step, older=True, **options)


class BestMetricTest(WithoutRecord, best_metric.ResumeBestMetricTest):
    pass


class EvalOnStartTest(WithoutRecord, eval_on_start.ResumeEvalOnStartTest):
    pass


class IntervalsTest(WithoutRecord, intervals.ResumeIntervalsTest):
    pass
