"""A tiny run without randomness, to compare what a resume keeps and what it changes."""

import dataclasses
import os
import shutil
from pathlib import Path
from unittest.mock import patch

import torch

from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments
from transformers.testing_utils import CaptureLogger, LoggingLevel, TestCasePlus
from transformers.trainer_utils import get_last_checkpoint
from transformers.utils import logging


class TinyNet(torch.nn.Module):
    main_input_name = "input_ids"

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(3, 3), torch.nn.Linear(3, 1))

    def forward(self, input_ids, labels):
        return {"loss": (self.layers(input_ids).squeeze(1) - labels).square().mean()}

    def num_parameters(self, exclude_embeddings=False):
        return 25


class ScoredTrainer(Trainer):
    """Gives `eval_loss` from the step, and `eval_gain` is that plus 100."""

    score = float

    def evaluation_loop(self, *args, **kwargs):
        output, loss = super().evaluation_loop(*args, **kwargs), self.score(self.state.global_step)
        output.metrics.update(eval_loss=loss, eval_gain=loss + 100)
        return output


# The loss of each evaluation is the number of its step, so the first is the best.
WORSENING = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss", "kind": ScoredTrainer}


def tiny_trainer(folder, callbacks=(), optimizers=None, kind=Trainer, **args):
    """An epoch has six steps. `optimizers` makes the pair from the model's parameters."""
    rows = [{"input_ids": [index / 20, index % 5 / 4], "labels": index % 3 / 2} for index in range(24)]
    usual = {"max_steps": 8, "save_steps": 4, "learning_rate": 0.1, "per_device_train_batch_size": 4}
    quiet = {"use_cpu": True, "disable_tqdm": True, "dataloader_pin_memory": False, "report_to": []}
    args, model = TrainingArguments(str(folder), **usual | quiet | args), TinyNet()
    pair = optimizers(model.parameters()) if optimizers else (None, None)
    trainer = kind(model, args, None, rows, rows[:4], callbacks=list(callbacks), optimizers=pair)
    trainer.remove_callback(PrinterCallback)
    return trainer


class TinyRun(TrainerCallback):
    """Trains, and notes the warnings, the last weights, and the optimizer's first group as each step finds it."""

    def __init__(self, trainer, *args, **kwargs):
        self.trainer, self.groups = trainer, {}
        trainer.add_callback(self)
        # Trainer collects garbage before it starts, which takes far longer than these runs.
        with patch("gc.collect"), LoggingLevel(logging.WARNING), CaptureLogger(logging.get_logger()) as log:
            self.loss = trainer.train(*args, **kwargs).training_loss
        trainer.remove_callback(self)
        self.said, self.steps = log.out.splitlines(), list(self.groups)
        self.rates = [group["lr"] for group in self.groups.values()]
        self.weights = [each.tolist() for each in trainer.model.parameters()]

    def on_pre_optimizer_step(self, args, state, control, optimizer, **kwargs):
        group = optimizer.param_groups[0]
        self.groups[state.global_step + 1] = {**group, "lr": float(group["lr"])}

    def naming(self, *words):
        return [line for line in self.said if all(str(word) in line for word in words)]


def steps_with(name, run):
    return [entry["step"] for entry in run.trainer.state.log_history if name in entry]


def comparable(state):
    """All of `state`, without its times, and without the folder that the run was in."""
    whole = dataclasses.asdict(state)
    timed = ("_runtime", "_per_second", "_time")
    whole["log_history"] = [
        {name: value for name, value in entry.items() if not name.endswith(timed)} for entry in state.log_history
    ]
    return whole | {"best_model_checkpoint": os.path.basename(state.best_model_checkpoint or "")}


class ResumeCase(TestCasePlus):
    def setUp(self):
        super().setUp()
        self.folder = Path(self.get_auto_remove_tmp_dir())

    def checkpoint(self, step, run="first"):
        return str(self.folder / run / f"checkpoint-{step}")

    def first(self, **options):
        return TinyRun(tiny_trainer(self.folder / "first", **options))

    def resume(self, step=4, **options):
        return TinyRun(tiny_trainer(self.folder / "second", **options), self.checkpoint(step))


class RecordedResumeCase(ResumeCase):
    def resume(self, step=4, older=False, **options):
        """`older` takes out the files that earlier releases did not write."""
        for pattern in ("run_settings.json", "loss_state_*.json") if older else ():
            for path in Path(self.checkpoint(step)).glob(pattern):
                path.unlink()
        return super().resume(step, **options)


class TornCheckpointCase(ResumeCase):
    def setUp(self):
        super().setUp()
        self.expected, self.newest = self.go_on(None).weights, self.folder / "checkpoint-3"
        shutil.rmtree(self.folder / "checkpoint-4")

    def go_on(self, checkpoint=True, **options):
        return TinyRun(tiny_trainer(self.folder, max_steps=4, save_steps=1, **options), checkpoint)

    def last(self):
        return Path(get_last_checkpoint(self.folder)).name
