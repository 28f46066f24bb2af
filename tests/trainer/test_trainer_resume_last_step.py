from parameterized import parameterized

from transformers import EarlyStoppingCallback, TrainerCallback, is_torch_available
from transformers.testing_utils import require_torch


if is_torch_available():
    from tests.trainer.resume_state_helper import WORSENING, RecordedResumeCase, TinyRun, comparable, tiny_trainer


BY_EPOCH = {"logging_strategy": "epoch", "eval_strategy": "epoch", "metric_for_best_model": "loss"}


class StopsAfterStep4(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop |= state.global_step == 4


@require_torch
class ResumeLastStepTest(RecordedResumeCase):
    def assert_stays_ended(self, unbroken, resumed):
        self.assertEqual((resumed.steps, resumed.weights), ([], unbroken.weights))
        self.assertEqual(comparable(resumed.trainer.state), comparable(unbroken.trainer.state))

    @parameterized.expand([(steps, saves) for steps in (6, 8) for saves in ("steps", "epoch")])
    def test_a_finished_run_ends_its_epoch_once(self, steps, saves):
        options = BY_EPOCH | {"max_steps": steps, "save_strategy": saves}
        self.assert_stays_ended(self.first(**options), self.resume(steps, **options))

    @parameterized.expand([(None,), (True,)])
    def test_an_early_stop_holds_until_the_patience_is_raised(self, flag):
        options = WORSENING | {"logging_strategy": "epoch", "restore_callback_states_from_checkpoint": flag}
        unbroken = self.first(callbacks=[EarlyStoppingCallback(3)], **options)
        self.assert_stays_ended(unbroken, self.resume(callbacks=[EarlyStoppingCallback(3)], **options))
        self.assertEqual(self.resume(older=True, callbacks=[EarlyStoppingCallback(3)], **options).steps, [])
        self.assertEqual(self.resume(callbacks=[EarlyStoppingCallback(5)], **WORSENING).steps, [5, 6])

    def test_a_run_that_another_callback_stopped_goes_on(self):
        self.first(callbacks=[StopsAfterStep4()])
        self.assertEqual(self.resume(callbacks=[StopsAfterStep4()]).steps, [5, 6, 7, 8])

    def test_a_save_before_its_steps_log_and_evaluation(self):
        class SavesFirst(TrainerCallback):
            def on_step_end(_, args, state, control, **kwargs):
                if state.global_step == 3:
                    trainer._save_checkpoint(trainer.model, None)

        options = WORSENING | {"logging_steps": 3}
        trainer = tiny_trainer(self.folder / "first", [EarlyStoppingCallback(4), SavesFirst()], **options)
        unbroken = TinyRun(trainer)
        resumed = self.resume(3, callbacks=[EarlyStoppingCallback(4)], **options)
        self.assertEqual(comparable(resumed.trainer.state), comparable(unbroken.trainer.state))
