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


def jobs(model: str, rows: int, passes: int, folder: str) -> dict[str, tuple[int, list[str]]]:
    """By name, the second at which each must have ended, and its arguments to Python."""
    sizes = {name: value for name, value in MODELS[model].items() if name != "vocab_size"}
    sizes["num_decoder_layers"] = sizes["num_layers"]
    overrides = ",".join(f"{name}={value}" for name, value in sizes.items())
    step = f"--model {model} --bf16 --batch_size {rows} --accumulation {passes} --dropout 0 --optimizer adamw"
    # The model's vocabulary is that of the tokenizer, which is trained here.
    run = (
        f"--config_overrides {overrides},vocab_size={MODELS[model]['vocab_size']} --max_seq_length 512 --max_steps 40"
    )
    run += f" --per_device_train_batch_size {rows} --total_batch_size {passes * rows} --logging_steps 10 --save_strategy no"
    return {
        "step": (280, ["benchmark/t5_step.py", *step.split()]),
        "pretrain": (
            420,
            ["examples/pytorch/run_t5_mlm.py", *run.split(), "--disable_tqdm=true", "--output_dir", folder],
        ),
        "tests": (580, ["-m", "pytest", "-v", "-n", "4", "-k", "gpu or cuda"]),
    }


def run(arguments: list[str], log: Path, seconds: float) -> str:
    with log.open("w") as file:
        command = [sys.executable, "-u", *arguments]
        process = subprocess.Popen(command, cwd=ROOT, stdout=file, stderr=subprocess.STDOUT, start_new_session=True)
    try:
        return "failed" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        return "ran out of time"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path, help="The folder to write to.")
    parser.add_argument("--rehearse", action="store_true", help="Use a tiny model, and allow a CPU.")
    args = parser.parse_args()
    if not (args.rehearse or torch.cuda.is_available()):
        raise SystemExit("torch sees no GPU. To try this script on the CPU, pass --rehearse.")
    # Trainer would spread a batch over all that it sees.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    args.results.mkdir(parents=True, exist_ok=True)
    print(hardware(), flush=True)
    outcomes = []
    # Eager stock has to fit.
    rows = 1 if args.rehearse else 64 if torch.cuda.get_device_properties(0).total_memory > 70e9 else 32
    model, passes = ("tiny", 2) if args.rehearse else ("t5-v1.1-base", 128 // rows)
    with tempfile.TemporaryDirectory() as folder:
        for name, (end, arguments) in jobs(model, rows, passes, folder).items():
            outcomes.append(run(arguments, log := args.results / f"{name}.txt", start + end - time.monotonic()))
            print(f"{name} {outcomes[-1]} at {time.monotonic() - start:.0f} s: {log}", flush=True)
    raise SystemExit(set(outcomes) != {"passed"})


if __name__ == "__main__":
    main()
