from unittest.mock import patch

from parameterized import parameterized

from transformers import TrainerCallback, is_torch_available
from transformers.testing_utils import require_torch


if is_torch_available():
    import torch

    from tests.trainer.resume_state_helper import WORSENING, RecordedResumeCase, TinyRun, tiny_trainer
    from transformers import Trainer


def by_metric(kind="reduce_lr_on_plateau", **more):
    """The rate is halved after steps 3, 5 and 7."""
    return WORSENING | {"lr_scheduler_type": kind, "lr_scheduler_kwargs": {"patience": 1, "factor": 0.5}} | more


@require_torch
class ResumeOptimizerTest(RecordedResumeCase):
    @parameterized.expand([(False,), (True,)])
    def test_new_settings_are_used_from_the_first_step_and_named_once(self, older):
        self.first()
        new = {"learning_rate": 0.02, "weight_decay": 0.3, "adam_beta2": 0.95, "adam_epsilon": 1e-5}
        resumed = self.resume(older=older, **new)
        group = resumed.groups[5]
        self.assertEqual((group["weight_decay"], group["betas"], group["eps"]), (0.3, (0.9, 0.95), 1e-5))
        self.assertEqual(resumed.rates, [0.02 * left / 8 for left in (4, 3, 2, 1)])
        self.assertEqual(resumed.trainer.optimizer.param_groups[1]["weight_decay"], 0)
        self.assertEqual({int(each["step"]) for each in resumed.trainer.optimizer.state.values()}, {8})
        for words in [("learning_rate", 0.1, 0.02), ("weight_decay", 0.0, 0.3), (0.999, 0.95), (1e-8, 1e-5)]:
            self.assertEqual(len(resumed.naming(*words)), 1, words)

    @parameterized.expand([(kind, older) for kind in ("reduce_lr_on_plateau", "greedy") for older in (False, True)])
    def test_a_rate_that_the_run_lowered_carries_over_unless_another_is_given(self, kind, older):
        options = by_metric(kind, logging_steps=1)
        self.first(**options)
        self.assertEqual(self.resume(older=older, **options).rates, [0.05, 0.025, 0.025, 0.0125])
        self.assertEqual(self.resume(**options | {"learning_rate": 0.2}).rates, [0.2, 0.1, 0.1, 0.05])

    def test_where_an_older_checkpoint_cannot_tell_its_rate_is_kept_and_that_is_said(self):
        self.first(**by_metric())
        resumed = self.resume(older=True, **by_metric(learning_rate=0.2))
        self.assertEqual((resumed.rates[0], len(resumed.naming(0.05, 0.2))), (0.05, 1))

    def test_what_a_callback_set_carries_over_beside_a_new_setting(self):
        class Decays(TrainerCallback):
            def on_step_end(self, args, state, control, optimizer, **kwargs):
                if state.global_step == 2:
                    optimizer.param_groups[0]["weight_decay"] = 0.7

        self.first(callbacks=[Decays()])
        group = self.resume(learning_rate=0.02).groups[5]
        self.assertEqual((group["lr"], group["weight_decay"]), (0.01, 0.7))

    @parameterized.expand([(wrap, older) for wrap in (float, "tensor") for older in (False, True)])
    def test_the_users_own_optimizer(self, wrap, older):
        wrap = torch.tensor if wrap == "tensor" else wrap

        def given(rate, momentum):
            def make(params):
                optimizer = torch.optim.SGD(params, wrap(rate), momentum)
                return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

            return {"optimizers": make}

        unbroken = self.first(**given(0.25, 0.9))
        same = self.resume(older=older, **given(0.25, 0.9))
        self.assertEqual((same.weights, same.naming("is now")), (unbroken.weights, []))
        resumed = self.resume(**given(1.0, 0.5))
        self.assertEqual((resumed.rates[:2], resumed.groups[5]["momentum"]), ([1 / 16, 1 / 32], 0.5))
        self.assertEqual(len(resumed.naming(0.25, 1.0)), 1)

    def test_an_argument_that_the_users_optimizer_does_not_take_is_not_said_to_act(self):
        own = {"optimizers": lambda params: (torch.optim.SGD(params, 0.1), None)}
        unbroken = self.first(**own)
        resumed = self.resume(learning_rate=0.5, **own)
        self.assertEqual((resumed.weights, len(resumed.naming(0.5, "no effect"))), (unbroken.weights, 1))

    @parameterized.expand([(optim, older) for optim in ("sgd", "adafactor", "rmsprop") for older in (False, True)])
    def test_another_optimizer_starts_without_state_at_the_schedules_step(self, optim, older):
        self.first()
        resumed = self.resume(older=older, optim=optim)
        self.assertEqual(resumed.rates, [0.1 * left / 8 for left in (4, 3, 2, 1)])
        self.assertLessEqual({int(each["step"]) for each in resumed.trainer.optimizer.state.values()}, {4})
        self.assertEqual(len(resumed.naming("is now")), 1)

    def test_another_kernel_keeps_the_state(self):
        unbroken = self.first(optim="adamw_torch")
        resumed = self.resume(optim="adamw_torch_fused")
        self.assertTrue(resumed.groups[5]["fused"])
        torch.testing.assert_close(resumed.weights, unbroken.weights, atol=1e-5, rtol=0)

    def test_a_setting_that_needs_more_state(self):
        self.first(optimizers=lambda params: (torch.optim.Adam(params), None))
        resumed = self.resume(optimizers=lambda params: (torch.optim.Adam(params, amsgrad=True), None))
        self.assertEqual((resumed.steps, resumed.groups[5]["amsgrad"]), ([5, 6, 7, 8], True))

    def test_the_same_trainer_again(self):
        trainer = tiny_trainer(self.folder / "first", **by_metric())
        unbroken = TinyRun(trainer)
        again = TinyRun(trainer, self.checkpoint(4))
        self.assertEqual((again.rates, again.naming("is now")), (unbroken.rates[4:], []))
        trainer.args.learning_rate = 0.2
        self.assertEqual(TinyRun(trainer, self.checkpoint(4)).rates[0], 0.2)

    def test_a_subclass_that_sets_its_own_rate_after_loading_keeps_it(self):
        class SetsRate(Trainer):
            def _load_optimizer_and_scheduler(self, checkpoint):
                super()._load_optimizer_and_scheduler(checkpoint)
                self.lr_scheduler.base_lrs = [0.5, 0.5]
                for group in self.optimizer.param_groups:
                    group["lr"] = group["initial_lr"] = 0.5

        self.first(lr_scheduler_type="constant")
        for older in (False, True):
            resumed = self.resume(older=older, lr_scheduler_type="constant", kind=SetsRate)
            self.assertEqual(resumed.rates, [0.5] * 4)

    def test_a_checkpoint_of_the_model_alone_starts_both_afresh(self):
        self.first(save_only_model=True)
        self.assertEqual(self.resume(learning_rate=0.2).rates[0], 0.2)
        self.assertEqual(self.resume(older=True, learning_rate=0.2).rates[0], 0.2)

    def test_deepspeed_is_left_to_itself_and_that_is_said(self):
        class LooksLikeDeepSpeed(Trainer):
            def _prepare_for_training(self, *args):
                engine = {
                    "deepspeed_init": lambda *_, **__: (None, None),
                    "deepspeed_load_checkpoint": lambda *_, **__: 0,
                }
                with (
                    patch.multiple(
                        "transformers.trainer", create=True, DeepSpeedSchedulerWrapper=type(None), **engine
                    ),
                    patch.object(self, "is_deepspeed_enabled", True),
                ):
                    return super()._prepare_for_training(*args)

        self.first()
        resumed = self.resume(learning_rate=0.2, warmup_steps=1, kind=LooksLikeDeepSpeed)
        self.assertEqual(resumed.trainer.lr_scheduler.base_lrs, [0.1, 0.1])
        self.assertEqual([len(resumed.naming(name, "DeepSpeed")) for name in ("learning_rate", "warmup")], [1, 1])
