"""A tiny run without randomness, to compare what a resume keeps and what it changes."""

import dataclasses
import logging
import os
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch

from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.testing_utils import TestCasePlus
from transformers.trainer_callback import PrinterCallback


# Six batches of four to an epoch.
ROWS = [{"input_ids": [index / 20, index % 5 / 4], "labels": index % 3 / 2} for index in range(24)]
# The loss of each evaluation is the number of its step, so the first is the best.
WORSENING = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss", "score": float}


class Net(torch.nn.Module):
    main_input_name = "input_ids"

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(3, 3), torch.nn.Linear(3, 1))

    def forward(self, input_ids, labels):
        return {"loss": (self.layers(input_ids).squeeze(1) - labels).square().mean()}

    def num_parameters(self, exclude_embeddings=False):
        return 25


class Scored(Trainer):
    """If `score` is set, it gives `eval_loss` from the step, and `eval_gain` is that plus 100."""

    score = None

    def evaluation_loop(self, *args, **kwargs):
        output = super().evaluation_loop(*args, **kwargs)
        if self.score is not None:
            loss = self.score(self.state.global_step)
            output.metrics.update(eval_loss=loss, eval_gain=loss + 100)
        return output


class Watcher(TrainerCallback):
    """Notes the first group of the optimizer as each step finds it."""

    def __init__(self):
        self.groups = {}

    def on_pre_optimizer_step(self, args, state, control, optimizer, **kwargs):
        group = optimizer.param_groups[0]
        self.groups[state.global_step + 1] = {**group, "lr": float(group["lr"])}


@contextmanager
def lines_logged():
    lines = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: lines.append(record.getMessage())
    library = logging.getLogger("transformers")
    library.addHandler(handler)
    try:
        yield lines
    finally:
        library.removeHandler(handler)


@dataclasses.dataclass
class Result:
    trainer: Trainer
    loss: float
    groups: dict
    said: list

    @property
    def steps(self):
        return list(self.groups)

    @property
    def rates(self):
        return [group["lr"] for group in self.groups.values()]

    @property
    def weights(self):
        return [each.tolist() for each in self.trainer.model.parameters()]

    def steps_with(self, name):
        return [entry["step"] for entry in self.trainer.state.log_history if name in entry]

    def naming(self, *words):
        """The lines that have all these words."""
        return [line for line in self.said if all(str(word) in line for word in words)]


def comparable(state):
    """All of `state`, without its times, and without the folder that the run was in."""
    whole = dataclasses.asdict(state)
    timed = ("_runtime", "_per_second", "_time")
    whole["log_history"] = [
        {name: value for name, value in entry.items() if not name.endswith(timed)} for entry in state.log_history
    ]
    return whole | {"best_model_checkpoint": os.path.basename(state.best_model_checkpoint or "")}


def make_trainer(folder, callbacks=(), optimizers=None, score=None, trainer_class=Scored, **args):
    """`optimizers` makes the pair from the model's parameters."""
    usual = {"max_steps": 8, "save_steps": 4, "learning_rate": 0.1, "per_device_train_batch_size": 4}
    quiet = {"use_cpu": True, "disable_tqdm": True, "dataloader_pin_memory": False, "report_to": []}
    args, model = TrainingArguments(str(folder), **usual | quiet | args), Net()
    pair = optimizers(model.parameters()) if optimizers else (None, None)
    trainer = trainer_class(model, args, None, ROWS, ROWS[:4], callbacks=list(callbacks), optimizers=pair)
    trainer.score = score
    trainer.remove_callback(PrinterCallback)
    return trainer


def run_trainer(trainer, *args, **kwargs):
    trainer.add_callback(watcher := Watcher())
    # Trainer collects garbage before it starts, which takes far longer than these runs.
    with patch("gc.collect"), lines_logged() as said:
        loss = trainer.train(*args, **kwargs).training_loss
    trainer.remove_callback(watcher)
    return Result(trainer, loss, watcher.groups, said)


def make_older(checkpoint):
    """Takes out the files that earlier releases did not write."""
    for path in [*Path(checkpoint).glob("run_settings.json"), *Path(checkpoint).glob("loss_state_*.json")]:
        path.unlink()


class ResumeCase(TestCasePlus):
    def setUp(self):
        super().setUp()
        self.folder = Path(self.get_auto_remove_tmp_dir())

    def checkpoint(self, step, run="first"):
        return str(self.folder / run / f"checkpoint-{step}")

    def first(self, **options):
        return run_trainer(make_trainer(self.folder / "first", **options))

    def resume(self, step=4, older=False, **options):
        """Goes on from a checkpoint of `first`, in the folder `second`."""
        if older:
            make_older(self.checkpoint(step))
        return run_trainer(make_trainer(self.folder / "second", **options), self.checkpoint(step))
