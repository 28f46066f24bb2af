from parameterized import parameterized

from transformers import SchedulerType, TrainerCallback, is_torch_available
from transformers.testing_utils import require_torch


if is_torch_available():
    import torch
    from safetensors.torch import load_file
    from torch.optim import lr_scheduler

    from tests.trainer.resume_state_helper import WORSENING, RecordedResumeCase
    from transformers import Trainer


SCHEDULE_KWARGS = {
    "cosine_with_min_lr": {"min_lr": 0.01},
    "cosine_warmup_with_min_lr": {"min_lr": 0.01},
    "warmup_stable_decay": {"num_decay_steps": 4},
    "reduce_lr_on_plateau": {"patience": 1, "factor": 0.5},
    "greedy": {"patience": 1, "factor": 0.5, "smooth": True, "window_size": 2},
}
BY_METRIC = ("reduce_lr_on_plateau", "greedy")
BY_STEP = [kind.value for kind in SchedulerType if kind.value not in BY_METRIC]


def scheduled(kind, **kwargs):
    args = {
        "lr_scheduler_type": kind,
        "lr_scheduler_kwargs": SCHEDULE_KWARGS.get(kind, {}) | kwargs,
        "warmup_steps": 0.25,
    }
    args["logging_steps"] = 2
    return args | (WORSENING if kind in BY_METRIC else {})


def own_scheduler(make):
    return lambda params: (optimizer := torch.optim.SGD(params, 0.1, momentum=0.9), make(optimizer))


class HalvesBaseRate(TrainerCallback):
    def on_step_end(self, args, state, control, lr_scheduler, **kwargs):
        if state.global_step in (2, 4):
            lr_scheduler.base_lrs = [rate / 2 for rate in lr_scheduler.base_lrs]


@require_torch
class ResumeScheduleTest(RecordedResumeCase):
    def assert_follows(self, before, after, older=False):
        """The steps after the checkpoint have the rates of a run that had `after` from its start."""
        expected = self.first(**after).rates[4:]
        self.first(**before)
        resumed = self.resume(older=older, **after)
        self.assertEqual(resumed.rates, expected)
        return resumed

    @parameterized.expand([*BY_STEP, *BY_METRIC])
    def test_a_longer_run_follows_its_schedule_and_the_same_is_left_alone(self, kind):
        self.assert_follows(scheduled(kind), scheduled(kind) | {"max_steps": 12})
        resumed = self.resume(older=True, **scheduled(kind))
        weights = load_file(f"{self.checkpoint(8)}/model.safetensors")
        torch.testing.assert_close(resumed.trainer.model.state_dict(), weights, rtol=0, atol=0)
        self.assertEqual(resumed.naming("rate"), [])

    @parameterized.expand([(False,), (True,)])
    def test_a_finished_run_goes_on_at_the_new_schedules_rate(self, older):
        resumed = self.assert_follows({"max_steps": 4}, {"max_steps": 8}, older)
        self.assertEqual(len(resumed.naming("step 5", 0.05)), 1)

    @parameterized.expand([(kind, older) for kind in ("cosine", *BY_METRIC) for older in (False, True)])
    def test_to_a_schedule_by_steps(self, kind, older):
        self.assert_follows(scheduled(kind), scheduled("linear") | {"warmup_steps": 6}, older)

    @parameterized.expand([("linear", "greedy"), ("linear", BY_METRIC[0]), BY_METRIC, BY_METRIC[::-1]])
    def test_to_a_schedule_by_metric(self, old, new):
        self.first(**scheduled(old) | WORSENING)
        for older in (False, True):
            self.assertEqual(self.resume(older=older, **scheduled(new)).rates, [0.1, 0.1, 0.1, 0.05])

    @parameterized.expand([(kind, older) for kind in BY_METRIC for older in (False, True)])
    def test_a_new_factor_keeps_the_rate_and_the_count_of_bad_evaluations(self, kind, older):
        self.first(**scheduled(kind))
        resumed = self.resume(older=older, **scheduled(kind, factor=0.25))
        self.assertEqual(resumed.rates, [0.05, 0.0125, 0.0125, 0.003125])
        self.assertEqual(len(resumed.naming("factor", 0.5, 0.25)), 1)

    def test_a_plateau_of_another_metric_is_looked_for_anew(self):
        self.first(**scheduled(BY_METRIC[0]))
        other = scheduled(BY_METRIC[0]) | {"metric_for_best_model": "gain", "greater_is_better": False}
        self.assertEqual(self.resume(**other).rates, [0.05, 0.05, 0.05, 0.025])

    @parameterized.expand(
        [
            ("lambda", lambda optimizer, size: lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / size)),
            ("cosine", lambda optimizer, size: lr_scheduler.CosineAnnealingLR(optimizer, size)),
            ("one_cycle", lambda optimizer, size: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=size)),
            (
                "sequence",
                lambda optimizer, size: lr_scheduler.SequentialLR(
                    optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, size)], [2]
                ),
            ),
        ]
    )
    def test_the_users_own_scheduler(self, _, make):
        short, long = (
            {"optimizers": own_scheduler(lambda optimizer, size=size: make(optimizer, size))} for size in (9, 20)
        )
        longer, unbroken = self.first(**long), self.first(**short)
        for older in (False, True):
            self.assertEqual(self.resume(older=older, **long).rates, longer.rates[4:])
            same = self.resume(**short)
            self.assertEqual((same.weights, same.naming("is now")), (unbroken.weights, []))

    def test_what_a_callback_did_to_the_base_rate_carries_over(self):
        lowered = {"callbacks": [HalvesBaseRate()]}
        self.assert_follows(lowered, lowered)
        self.assertEqual(self.resume(max_steps=16, **lowered).rates[0], 0.025 * 12 / 16)

    def test_a_scheduler_without_a_state_can_train(self):
        self.assertEqual(
            self.first(
                optimizers=own_scheduler(lambda each: lr_scheduler.LambdaLR(each, abs)), save_strategy="no"
            ).rates[:2],
            [0, 0.1],
        )

    def test_a_subclass_that_loads_nothing_still_starts_its_schedule_again(self):
        class LoadsNothing(Trainer):
            def _load_optimizer_and_scheduler(self, checkpoint):
                pass

        self.first()
        self.assertEqual(self.resume(max_steps=10, kind=LoadsNothing).rates[:2], [0.1, 0.1 * 0.9])
