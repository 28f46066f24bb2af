from parameterized import parameterized

from transformers import Trainer, TrainingArguments, is_torch_available
from transformers.testing_utils import TestCasePlus, require_torch


if is_torch_available():
    import torch


@require_torch
class AdafactorOptimArgsTest(TestCasePlus):
    def trainer(self, optim_args):
        folder = self.get_auto_remove_tmp_dir()
        args = TrainingArguments(folder, optim="adafactor", optim_args=optim_args, learning_rate=0.5)
        return Trainer(torch.nn.Linear(2, 2), args)

    def test_default_is_unscaled(self):
        group = self.trainer(None).create_optimizer().param_groups[0]
        self.assertEqual((group["lr"], group["scale_parameter"], group["relative_step"]), (0.5, False, False))

    @parameterized.expand(
        [
            ("scale_parameter=true", {"scale_parameter": True, "relative_step": False}),
            ("scale_parameter=False", {"scale_parameter": False}),
            ("clip_threshold=2, decay_rate=-0.5", {"clip_threshold": 2.0, "decay_rate": -0.5}),
            ("beta1=0.9", {"beta1": 0.9}),
            ("beta1=None", {"beta1": None}),
            ("eps1=1e-20", {"eps": (1e-20, 1e-3)}),
            ("eps2=0.1", {"eps": (1e-30, 0.1)}),
        ]
    )
    def test_arguments_reach_the_optimizer(self, optim_args, expected):
        group = self.trainer(optim_args).create_optimizer().param_groups[0]
        self.assertEqual({name: group[name] for name in expected}, expected)

    @parameterized.expand(
        [
            ("scale_parameters=True", "does not take. Use: scale_parameter,"),
            ("scale_parameter=maybe", "True or False"),
            ("scale_parameter", "name=value"),
            ("eps=(1e-30,1e-3)", "cannot contain a comma"),
            ("eps=1e-30", "eps1, eps2"),
            ("decay_rate=0.8", "negative"),
            ("clip_threshold=nan", "positive"),
            ("beta1=1", "not including, 1"),
            ("weight_decay=0.1", "--weight_decay"),
            ("lr=0.1", "--learning_rate"),
        ]
    )
    def test_bad_arguments_name_the_fix(self, optim_args, message):
        with self.assertRaisesRegex(ValueError, message):
            self.trainer(optim_args).create_optimizer()

    @parameterized.expand([(False, 1e-2), (True, 1e-6)])
    def test_relative_step_replaces_the_schedule(self, warmup_init, rate):
        trainer = self.trainer(f"relative_step=True,warmup_init={warmup_init}")
        trainer.create_optimizer_and_scheduler(num_training_steps=10)
        self.assertAlmostEqual(trainer.lr_scheduler.get_last_lr()[0], rate)
