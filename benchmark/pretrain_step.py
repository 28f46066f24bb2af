"""
The training step of `run_t5_mlm.py`, against that of another checkout, which must have been installed once.

The model is the tiny T5, whose step is short enough to show any overhead. The two sides take turns.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from common import ROOT, hardware


def measure(checkout: Path, steps: int) -> tuple[float, bytes]:
    """Milliseconds a step, and the weights that the run ends on."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, str(checkout / "examples/pytorch/run_t5_mlm.py"), "--output_dir", folder]
        command += ["--max_steps", str(steps), "--save_strategy", "no", "--disable_tqdm", "true"]
        environment = os.environ | {"PYTHONPATH": str(checkout / ".composed/site")}
        subprocess.run(command, env=environment, check=True, capture_output=True)
        seconds = json.loads(Path(folder, "train_results.json").read_bytes())["train_runtime"]
        return 1000 * seconds / steps, Path(folder, "model.safetensors").read_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", type=Path, help="the other checkout")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()
    sides = {"Baseline": args.baseline.resolve(), "This checkout": ROOT}
    runs = [{name: measure(checkout, args.steps) for name, checkout in sides.items()} for _ in range(args.turns)]
    print("| | Median step | Range |\n|---|---|---|")
    for name in sides:
        times = [run[name][0] for run in runs]
        print(f"| {name} | {statistics.median(times):.1f} ms | {min(times):.1f} to {max(times):.1f} ms |")
    print(f"Different sets of final weights: {len({weights for run in runs for _, weights in run.values()})}")
    print(hardware())


if __name__ == "__main__":
    main()
