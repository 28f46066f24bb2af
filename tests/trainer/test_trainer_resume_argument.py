from unittest.mock import patch

from parameterized import parameterized

from transformers import HfArgumentParser, TrainingArguments, is_torch_available
from transformers.testing_utils import require_torch


if is_torch_available():
    from tests.trainer.resume_state_helper import ResumeCase, TinyRun, tiny_trainer


@require_torch
class ResumeArgumentTest(ResumeCase):
    def trainer(self, choice, folder="first"):
        return tiny_trainer(self.folder / folder, max_steps=10, resume_from_checkpoint=choice)

    def first_step(self, trainer, *args, **kwargs):
        return TinyRun(trainer, *args, **kwargs).steps[0]

    def test_a_path_is_resumed_from(self):
        self.first()
        self.assertEqual(self.first_step(self.trainer(self.checkpoint(4), "second")), 5)
        self.assertEqual(self.first_step(self.trainer(self.folder / "first/checkpoint-8", "second")), 9)

    @parameterized.expand([("true", 9), ("True", 9), ("false", 1), ("None", 1)])
    def test_words_from_a_command_line_also_when_a_script_passes_them_on(self, word, step):
        flags = ["--output_dir", str(self.folder), "--use_cpu", "--resume_from_checkpoint", word]
        [args] = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses(flags)
        for folder, given in [("own", None), ("passed", args.resume_from_checkpoint)]:
            TinyRun(tiny_trainer(self.folder / folder))
            self.assertEqual(self.first_step(self.trainer(args.resume_from_checkpoint, folder), given), step)

    def test_the_argument_of_train_wins(self):
        self.first()
        self.assertEqual(self.first_step(self.trainer(True), self.checkpoint(4)), 5)
        self.assertEqual(self.first_step(self.trainer(True), resume_from_checkpoint=False), 1)

    @parameterized.expand([(True,), ("latest",)])
    def test_with_nothing_to_resume_or_to_lose_it_starts_and_says_so(self, choice):
        run = TinyRun(self.trainer(choice))
        self.assertEqual((run.steps[0], len(run.naming("resume_from_checkpoint"))), (1, 1))

    def test_a_mistyped_path_does_not_cost_the_checkpoints(self):
        self.first()
        self.assertRaisesRegex(ValueError, "checkpoint-5", TinyRun, self.trainer(self.checkpoint(5)))

    def test_a_second_call_resumes_only_if_the_first_did_not_finish(self):
        self.first()
        trainer = self.trainer(self.checkpoint(4), "second")
        with patch.object(trainer, "training_step", side_effect=KeyboardInterrupt):
            self.assertRaises(KeyboardInterrupt, TinyRun, trainer)
        self.assertEqual([self.first_step(trainer), self.first_step(trainer)], [5, 1])
        trainer.args.resume_from_checkpoint = self.checkpoint(8)
        self.assertEqual(self.first_step(trainer), 9)

    def test_a_trial_starts_afresh(self):
        self.first()
        trainer = self.trainer(self.checkpoint(4), "second")
        with patch("transformers.integrations.hp_params", dict):
            self.assertEqual(self.first_step(trainer, trial={"learning_rate": 0.1}), 1)
        self.assertEqual(self.first_step(trainer), 5)
