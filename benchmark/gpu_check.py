"""
Runs the benchmarks and the tests that need a GPU, in under ten minutes and with no network.

Each writes a file of its own as it goes, and is stopped when its time is up. What one leaves of its time goes to the next.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from common import ROOT, hardware
from t5_step import MODELS


def commands(model: str, rows: int, passes: int, folder: str) -> dict[str, list[str]]:
    """Each job's arguments to Python."""
    # The model's vocabulary is at most that size: it is the tokenizer's, which is trained here.
    sizes = MODELS[model] | {"num_decoder_layers": MODELS[model]["num_layers"]}
    overrides = ",".join(f"{name}={value}" for name, value in sizes.items())
    step = f"--model {model} --bf16 --batch_size {rows} --accumulation {passes} --dropout 0 --optimizer adamw --wait"
    run = f"--config_overrides {overrides} --max_seq_length 512 --max_steps 60 --logging_steps 10 --save_strategy no"
    run += f" --per_device_train_batch_size {rows} --total_batch_size {passes * rows} --disable_tqdm=true"
    workers = str(min(max((os.cpu_count() or 1) - 4, 1), 12))
    return {
        "step": ["benchmark/t5_step.py", *step.split()],
        "tests": ["-m", "pytest", "-v", "--tb=short", "-n", workers, "--dist", "worksteal", "-k", "gpu or cuda"],
        "pretrain": ["examples/pytorch/run_t5_mlm.py", *run.split(), "--output_dir", f"{folder}/pretrain"],
        "tasks": [
            "benchmark/task_suite.py",
            "--contenders",
            "small",
            "--jobs",
            "8",
            "--output_dir",
            f"{folder}/tasks",
        ],
    }


class Job:
    began = time.monotonic()

    def __init__(self, log: Path, arguments: list[str]) -> None:
        self.log, command = log, [sys.executable, "-u", *arguments]
        with log.open("w") as file:
            self.process = subprocess.Popen(
                command, cwd=ROOT, stdin=subprocess.PIPE, stdout=file, stderr=file, start_new_session=True
            )

    def passes_by(self, second: int) -> bool:
        try:
            self.process.communicate(timeout=self.began + second - time.monotonic())
            outcome = "failed" if self.process.returncode else "passed"
        except subprocess.TimeoutExpired:
            outcome = "ran out of time"
        finally:
            self.stop()
        print(f"{self.log.stem} {outcome} at {time.monotonic() - self.began:.0f} s: {self.log}", flush=True)
        return outcome == "passed"

    def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path, help="The folder to write to.")
    parser.add_argument(
        "--data", type=Path, help="task_suite.py's folder, to pretrain on its text and score on tasks."
    )
    parser.add_argument("--rehearse", action="store_true", help="Use a tiny model, and allow a CPU.")
    args = parser.parse_args()
    if not (args.rehearse or torch.cuda.is_available()):
        raise SystemExit("torch sees no GPU. To try this script on the CPU, pass --rehearse.")
    # Trainer would spread a batch over all that it sees.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    args.results.mkdir(parents=True, exist_ok=True)
    print(hardware(), flush=True)
    # Eager stock has to fit.
    rows = 1 if args.rehearse else 64 if torch.cuda.get_device_properties(0).total_memory > 70e9 else 32
    model, passes = ("tiny", 2) if args.rehearse else ("t5-v1.1-base", 128 // rows)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as jobs:

        def start(name: str, *more: str) -> Job:
            job = Job(args.results / f"{name}.txt", [*commands(model, rows, passes, folder)[name], *more])
            jobs.callback(job.stop)
            return job

        # It compiles beside the tests, and is timed once they have ended.
        step = start("step")
        passed = [start("tests").passes_by(240), step.passes_by(290), start("pretrain").passes_by(360)]
        if args.data:
            passed.append(start("tasks", str(args.data.resolve())).passes_by(585))
        else:
            print("No model is scored on tasks, since no --data is given.")
    raise SystemExit(not all(passed))


if __name__ == "__main__":
    main()
