"""Adafactor under `Trainer` takes the steps of optax, and of the optimizer used alone."""

import json
from pathlib import Path

import numpy as np
from parameterized import parameterized

from tests.fork import record_optax_adafactor as recording
from transformers import Trainer, TrainingArguments, is_torch_available
from transformers.testing_utils import TestCasePlus, require_torch


if is_torch_available():
    import torch

    from transformers import Adafactor

    class Quadratic(torch.nn.Module):
        def __init__(self):
            super().__init__()
            tensors = {name: torch.from_numpy(pair) for name, pair in recording.problem().items()}
            self.weights = torch.nn.ParameterDict({name: pair[0].clone() for name, pair in tensors.items()})
            self.targets = {name: pair[1] for name, pair in tensors.items()}

        def forward(self, x):
            return {"loss": sum((self.weights[name] - t).square().sum() for name, t in self.targets.items()) / 2}


@require_torch
class AdafactorReferencesTest(TestCasePlus):
    def arguments(self, optim_args, **kwargs):
        return TrainingArguments(
            self.get_auto_remove_tmp_dir(),
            optim="adafactor",
            optim_args=optim_args,
            learning_rate=recording.LEARNING_RATE,
            max_steps=recording.STEPS,
            max_grad_norm=0.0,
            use_cpu=True,
            disable_tqdm=True,
            **kwargs,
        )

    def trainer(self, optim_args, **kwargs):
        return Trainer(Quadratic(), self.arguments(optim_args, **kwargs), train_dataset=[{"x": 0.0}] * 8)

    def test_scaled_steps_agree_with_optax(self):
        recorded = json.loads((Path(__file__).parents[1] / "fixtures/optax_adafactor.json").read_text("utf-8"))[
            "final"
        ]
        trainer = self.trainer("scale_parameter=True")
        trainer.train()
        for name, weight in trainer.model.weights.items():
            expected = np.array(recorded[name])
            tolerance = 1e-5 * max(recording.TENSORS[name][1], 1e-3)
            np.testing.assert_allclose(recording.sample(weight.detach().numpy()), expected, rtol=0, atol=tolerance)

    @parameterized.expand([(False, 1e-2), (True, 30e-6)])
    def test_relative_step_trains_logs_its_rate_and_resumes(self, warmup_init, last_rate):
        optim_args = f"relative_step=True,scale_parameter=True,warmup_init={warmup_init}"
        with self.assertLogs("transformers.trainer_optim_args", "WARNING") as logs:
            trainer = self.trainer(optim_args, logging_steps=30, save_steps=20)
            trainer.train()
        self.assertIn("`learning_rate`", logs.output[0])
        self.assertAlmostEqual(trainer.state.log_history[0]["learning_rate"], last_rate)

        resumed = self.trainer(optim_args)
        resumed.train(resume_from_checkpoint=f"{trainer.args.output_dir}/checkpoint-20")
        torch.testing.assert_close(resumed.model.state_dict(), trainer.model.state_dict(), rtol=0, atol=0)

        model = Quadratic()
        optimizer = Adafactor(model.parameters(), warmup_init=warmup_init)
        for _ in range(recording.STEPS):
            model(None)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(trainer.model.state_dict(), model.state_dict())
