from pathlib import Path
from unittest.mock import patch

from parameterized import parameterized

from transformers import TrainerCallback, TrainerControl, TrainerState, is_torch_available
from transformers.testing_utils import TestCasePlus, require_torch, require_torch_gpu


if is_torch_available():
    import torch

    from transformers import NonFiniteLossCallback, NonFiniteLossError, Trainer, TrainingArguments

    class Faulty(torch.nn.Linear):
        """Has a bad loss in the forward calls that `bad_calls` numbers from 1."""

        def __init__(self, bad_calls=(), bad_value=float("nan"), bad_gradient=True):
            super().__init__(1, 1)
            self.calls, self.bad_calls, self.bad_value, self.bad_gradient = 0, bad_calls, bad_value, bad_gradient

        def forward(self, x, labels):
            self.calls += self.training
            loss = (super().forward(x) - labels).square().mean()
            if self.training and self.calls in self.bad_calls:
                loss = loss * self.bad_value if self.bad_gradient else loss + self.bad_value
            return {"loss": loss}


class RuinWeights(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_optimizer_step(self, args, state, control, model, **kwargs):
        if state.global_step + 1 == self.step:
            model.bias.data.fill_(float("inf"))


def guarded_trainer(output_dir, model, *callbacks, guard=None, **arguments):
    defaults = {"max_steps": 12, "save_steps": 3, "save_total_limit": 1, "per_device_train_batch_size": 1}
    args = TrainingArguments(output_dir, **defaults | {"use_cpu": True, "disable_tqdm": True} | arguments)
    rows = [{"x": [1.0], "labels": [1.0]}] * 40
    callbacks = [NonFiniteLossCallback(**guard or {}), *callbacks]
    return Trainer(model, args, train_dataset=rows, eval_dataset=rows[:1], callbacks=callbacks)


@require_torch
class NonFiniteLossTest(TestCasePlus):
    def setUp(self):
        super().setUp()
        self.output_dir = self.get_auto_remove_tmp_dir()

    def trainer(self, *args, **kwargs):
        return guarded_trainer(self.output_dir, *args, **kwargs)

    def assert_stops(self, trainer, message, checkpoints, **kwargs):
        with self.assertRaisesRegex(NonFiniteLossError, message):
            trainer.train(**kwargs)
        self.assertEqual([path.name for path in Path(self.output_dir).glob("checkpoint-*")], checkpoints)

    def with_scaler(self, trainer):
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
        return trainer

    def test_healthy_run_is_unchanged(self):
        guarded, plain = self.trainer(Faulty()), self.trainer(Faulty())
        plain.remove_callback(NonFiniteLossCallback)
        plain.model.load_state_dict(guarded.model.state_dict())
        self.assertEqual(guarded.train().training_loss, plain.train().training_loss)
        torch.testing.assert_close(guarded.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)

    @parameterized.expand([(float("nan"), True), (float("inf"), False)])
    def test_stops_at_once_and_can_be_resumed(self, value, bad_gradient):
        trainer = self.trainer(Faulty([5], value, bad_gradient))
        message = "loss was not finite at step 5.*last good checkpoint is .*checkpoint-3.*lower `learning_rate`"
        self.assert_stops(trainer, message, ["checkpoint-3"])
        self.assertEqual(trainer.state.global_step, 5)

        self.assert_stops(
            self.trainer(Faulty([1])), "step 4.*checkpoint-3", ["checkpoint-3"], resume_from_checkpoint=True
        )
        trainer.model.bad_calls = ()
        self.assertEqual(trainer.train(resume_from_checkpoint=True).global_step, 12)
        self.assertTrue(trainer.model.weight.isfinite().all())

    @parameterized.expand([(4,), (5,), (6,)])
    def test_any_batch_of_an_accumulated_step(self, call):
        trainer = self.trainer(Faulty([call], bad_gradient=False), gradient_accumulation_steps=3)
        self.assert_stops(trainer, "at step 2.*no checkpoint yet", [])

    @parameterized.expand([({"logging_steps": 7}, 100, 7), ({}, 8, 8), ({"save_steps": 6}, 100, 6), ({}, 100, 12)])
    def test_late_check_names_the_first_bad_step(self, arguments, check_steps, stopped_at):
        trainer = self.trainer(Faulty([2, 4]), guard={"check_steps": check_steps}, **{"save_steps": 50} | arguments)
        self.assert_stops(trainer, "at step 2\\.", [])
        self.assertEqual(trainer.state.global_step, stopped_at)

    @parameterized.expand(
        [
            (6, {}, ["checkpoint-3"]),
            (12, {}, ["checkpoint-9"]),
            (12, {"save_strategy": "no"}, []),
            (12, {"save_strategy": "epoch"}, []),
            (
                6,
                {"save_strategy": "best", "eval_strategy": "steps", "eval_steps": 3, "metric_for_best_model": "loss"},
                ["checkpoint-3"],
            ),
        ]
    )
    def test_update_that_ruins_the_weights(self, step, arguments, checkpoints):
        trainer = self.trainer(Faulty(), RuinWeights(step), **arguments)
        self.assert_stops(trainer, f"weights are not finite after step {step}\\.", checkpoints)

    def test_save_that_a_later_callback_asks_for(self):
        class SaveAtFive(TrainerCallback):
            def on_step_end(self, args, state, control, **kwargs):
                control.should_save |= state.global_step == 5

        self.assert_stops(self.trainer(Faulty(), RuinWeights(5), SaveAtFive()), "after step 5", ["checkpoint-3"])

    @parameterized.expand(["adamw_torch", "adamw_torch_fused"])
    def test_steps_that_the_scaler_skips_are_no_failures(self, optim):
        model = Faulty([2, 3, 5, 6, 12])
        trainer = self.with_scaler(self.trainer(model, guard={"max_skipped_steps": 2}, optim=optim, max_grad_norm=0))
        self.assertEqual(trainer.train().global_step, 12)
        self.assertEqual(trainer.accelerator.scaler.get_scale(), 2 ** (16 - 5))

    def test_scaler_that_skips_every_step(self):
        trainer = self.with_scaler(self.trainer(Faulty(range(4, 99)), guard={"max_skipped_steps": 2}))
        self.assert_stops(trainer, "at step 4 and in the 2 steps after it", ["checkpoint-3"])

    def run_steps(self, device, count=49):
        """Sends a callback the events of `count` steps on `device`, and returns a function that sends one more."""
        args, state, callback = TrainingArguments(self.output_dir), TrainerState(), NonFiniteLossCallback()
        patcher = patch.object(TrainingArguments, "device", torch.device(device))
        patcher.start()
        self.addCleanup(patcher.stop)
        event, loss = (args, state, TrainerControl()), torch.full((), float("nan"), device=device)
        callback.on_train_begin(*event, optimizer=None)

        def step():
            callback.on_substep_end(*event, loss=loss)
            callback.on_optimizer_step(*event, loss=loss)
            state.global_step += 1
            callback.on_step_end(*event, model=None)

        for _ in range(count):
            step()
        return step

    def test_steps_between_checks_never_read_the_device(self):
        # Any attempt to read a meta tensor raises.
        step = self.run_steps("meta")
        with self.assertRaisesRegex(NotImplementedError, "meta tensor"):
            step()

    @require_torch_gpu
    def test_steps_between_checks_do_not_wait_for_the_gpu(self):
        torch.cuda.set_sync_debug_mode("error")
        try:
            step = self.run_steps("cuda:0")
        finally:
            torch.cuda.set_sync_debug_mode("default")
        with self.assertRaisesRegex(NonFiniteLossError, "at step 1\\."):
            step()

    @require_torch_gpu
    def test_mixed_precision_on_a_gpu(self):
        self.assert_stops(self.trainer(Faulty([5]), use_cpu=False, bf16=True), "at step 5", ["checkpoint-3"])
        self.assertEqual(self.trainer(Faulty([5]), use_cpu=False, fp16=True).train().global_step, 12)

    def test_bad_settings(self):
        for name, value in [("check_steps", 0), ("max_skipped_steps", -1)]:
            with self.assertRaisesRegex(ValueError, name):
                NonFiniteLossCallback(**{name: value})
