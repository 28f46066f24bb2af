"""A resumed run ends in the unbroken run's whole state. As a script, this is each of two processes, or stock's side."""

import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.trainer.resume_helper import Rows, StatefulStream, checkpoint, noisy_stack, train
from tests.trainer.resume_state_helper import WORSENING, TinyRun, comparable, tiny_trainer
from transformers import EarlyStoppingCallback, SchedulerType, Trainer
from transformers.testing_utils import CaptureLogger, get_torch_dist_unique_port, slow
from transformers.utils import logging


SCHEDULE_KWARGS = {
    "cosine_with_min_lr": {"min_lr": 0.01},
    "cosine_warmup_with_min_lr": {"min_lr": 0.01},
    "warmup_stable_decay": {"num_decay_steps": 3},
    "reduce_lr_on_plateau": {"patience": 0, "factor": 0.5},
    "greedy": {"patience": 0, "factor": 0.5},
}
RELATIVE = {"optim": "adafactor", "optim_args": "relative_step=True,scale_parameter=True,warmup_init=True"}
OPTIMIZERS = [{}, {"optim": "sgd"}, {"optim": "adafactor"}, {"optim": "adamw_rms"}]


class Measured(Trainer):
    """Gives `Toy` a count of operations, and an evaluation loss that goes up and down with its weights."""

    def floating_point_ops(self, inputs):
        return inputs["input_ids"].numel()

    def evaluation_loop(self, *args, **kwargs):
        output = super().evaluation_loop(*args, **kwargs)
        output.metrics["eval_loss"] = self.model.head.weight.sum().item() * 1000 % 1
        return output


def drawn_arguments(rng):
    schedule = rng.choice([*(kind.value for kind in SchedulerType), *["reduce_lr_on_plateau", "greedy"] * 2])
    saves = rng.choice(["steps", "steps", "epoch", "best"])
    return rng.choice(OPTIMIZERS) | {
        "max_steps": rng.randrange(6, 11),
        "gradient_accumulation_steps": rng.choice([1, 1, 2]),
        "lr_scheduler_type": schedule,
        "lr_scheduler_kwargs": SCHEDULE_KWARGS.get(schedule, {}),
        "warmup_steps": rng.choice([0, 2, 0.3]),
        "weight_decay": rng.choice([0, 0.1]),
        "logging_strategy": rng.choice(["steps", "steps", "epoch", "no"]),
        "logging_steps": rng.choice([1, 3, 0.4]),
        "eval_strategy": rng.choice(["steps", "epoch"]),
        "eval_steps": rng.choice([1, 2, 0.25]),
        "eval_on_start": rng.random() < 0.3,
        "save_strategy": saves,
        "save_steps": rng.choice([1, 2, 0.3]),
        "metric_for_best_model": "loss",
        "include_num_input_tokens_seen": rng.choice(["no", "all"]),
    }


def check_seed(folder, seed, most_stops=None):
    rng = random.Random(seed)
    args, patience, is_stream = drawn_arguments(rng), rng.choice([2, 3, 99]), rng.random() < 0.3

    def run(resume=None):
        rows = StatefulStream(12, noisy=True) if is_stream else Rows(12, noisy=True)
        stopper = EarlyStoppingCallback(patience)
        with CaptureLogger(logging.get_logger()) as log:
            done = train(folder, rows, noisy_stack, resume, Measured, [stopper], Rows(4), **args)
        assert not any(words in log.out for words in ("is now", "do not match", "new settings")), log.out
        if not done.trainer.args.should_save:
            done.trainer.state.stateful_callbacks = {}  # Only the process that saves keeps them up to date.
        return comparable(done.trainer.state), done.weights, vars(stopper)

    unbroken = run()
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    stops = sorted(int(name.split("-")[1]) for name in os.listdir(folder))
    # From the last back, since each resume saves the later ones again.
    for step in sorted({stops[-1], *rng.sample(stops, min(len(stops), most_stops or len(stops)))}, reverse=True):
        assert run(checkpoint(folder, step)) == unbroken, f"seed {seed}, from step {step}, with {args}"
        if torch.distributed.is_initialized():
            torch.distributed.barrier()


@pytest.mark.parametrize("seed", range(8))
def test_state_log_and_weights_are_the_unbroken_runs(tmp_path, seed):
    check_seed(tmp_path, seed, most_stops=2)


@slow
@pytest.mark.parametrize("seed", range(8, 50))
def test_from_every_checkpoint_of_many_runs(tmp_path, seed):
    check_seed(tmp_path, seed)


@pytest.mark.parametrize(
    "before, after, expected",
    [
        ({"optim": "adamw_rms"}, {"learning_rate": 0.02, "adam_beta1": 0.5}, {"lr": 0.01, "betas": (0.5, 0.999)}),
        ({"optim": "adamw_rms"}, {"optim": "adamw_torch"}, {"lr": 0.05, "amsgrad": False}),
        ({"optim": "adamw_rms"}, {"optim": "muon"}, {"lr": 0.05, "nesterov": True}),
        ({"optim": "muon"}, {"optim_args": "momentum=0.5", "learning_rate": 0.02}, {"lr": 0.01, "momentum": 0.5}),
        (RELATIVE, {"weight_decay": 0.1, "learning_rate": 0.02}, {"lr": pytest.approx(5e-6), "weight_decay": 0.1}),
        (RELATIVE, {"optim_args": None}, {"lr": 0.05, "relative_step": False}),
        ({"optim": "adafactor"}, RELATIVE, {"lr": pytest.approx(5e-6), "relative_step": True}),
    ],
)
def test_our_optimizers_take_new_settings(tmp_path, before, after, expected):
    TinyRun(tiny_trainer(tmp_path, **before))
    for _ in ("with a record", "without"):
        trainer = tiny_trainer(tmp_path, **before | after, save_strategy="no")
        group = TinyRun(trainer, checkpoint(tmp_path, 4)).groups[5]
        assert {name: group[name] for name in expected} == expected
        Path(checkpoint(tmp_path, 4), "run_settings.json").unlink(missing_ok=True)


def test_a_run_that_finished_within_an_epoch_keeps_its_loss(tmp_path):
    unbroken = TinyRun(tiny_trainer(tmp_path, logging_steps=4))
    resumed = TinyRun(tiny_trainer(tmp_path, logging_steps=4), checkpoint(tmp_path, 8))
    assert (resumed.steps, resumed.loss) == ([], pytest.approx(unbroken.loss))


def stopping_run(folder, resume=None, **changes):
    stoppers = [EarlyStoppingCallback(5), EarlyStoppingCallback(9)]
    return TinyRun(tiny_trainer(folder, stoppers, **WORSENING | {"logging_steps": 2} | changes), resume)


@slow
def test_stocks_checkpoint_keeps_its_state_and_takes_new_arguments(run_stock, tmp_path):
    unbroken = stopping_run(tmp_path / "ours")
    assert run_stock(Path(__file__), "stock", tmp_path).split()[-1] == "8"
    theirs = checkpoint(tmp_path / "stock", 4)
    resumed = stopping_run(tmp_path / "same", theirs)
    assert (resumed.steps, resumed.weights, resumed.naming("is now")) == ([5, 6], unbroken.weights, [])
    assert resumed.loss == pytest.approx(unbroken.loss)
    group = stopping_run(tmp_path / "new", theirs, learning_rate=0.02, weight_decay=0.3, max_steps=16).groups[5]
    assert (group["lr"], group["weight_decay"]) == (0.015, 0.3)


@slow
def test_two_processes(tmp_path):
    launch = ["-m", "torch.distributed.run", "--nproc_per_node=2", f"--master_port={get_torch_dist_unique_port()}"]
    command = [sys.executable, *launch, "-m", "tests.fork.test_resume_whole_state", "ranks", str(tmp_path)]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr[-6000:]
    assert (result.stdout + result.stderr).count("`learning_rate` was") == 1


if __name__ == "__main__":
    side, root = sys.argv[1], Path(sys.argv[2])
    if side == "stock":
        stopping_run(root / "stock")
        print(stopping_run(root / "theirs", checkpoint(root / "ours", 4)).steps[-1])
    else:
        for each in range(6):
            check_seed(root / str(each), each, most_stops=2)
        TinyRun(tiny_trainer(root))
        torch.distributed.barrier()
        assert TinyRun(tiny_trainer(root, learning_rate=0.02), checkpoint(root, 4)).rates[0] == 0.01
        torch.distributed.destroy_process_group()
