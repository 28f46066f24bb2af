"""
Times one T5 training step in stock transformers (eager and compiled), in Flax and in this fork.

Each contender has its own process. They take turns, so that a machine whose speed drifts treats them alike. All use the
same model, dropout, precision, batch and optimizer. Results and commands are in benchmark/README.md.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
from common import hardware, stock_env
from torch.nn import functional as F

from transformers import T5Config, T5ForConditionalGeneration
from transformers.loss.loss_chunked import chunked_cross_entropy
from transformers.pretraining.model.operations import Operations, peak_of
from transformers.utils import onednn


V1_0 = {"vocab_size": 32128, "d_kv": 64, "feed_forward_proj": "relu", "tie_word_embeddings": True}
V1_1 = {**V1_0, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
MODELS: dict[str, dict[str, Any]] = {
    "tiny": {**V1_1, "vocab_size": 512, "d_model": 64, "d_ff": 128, "num_heads": 2, "num_layers": 1},
    "t5-small": {**V1_0, "d_model": 512, "d_ff": 2048, "num_heads": 8, "num_layers": 6},
    "t5-v1.1-small": {**V1_1, "d_model": 512, "d_ff": 1024, "num_heads": 6, "num_layers": 8},
    "t5-v1.1-base": {**V1_1, "d_model": 768, "d_ff": 2048, "num_heads": 12, "num_layers": 12},
}
# What span corruption gives at density 0.15 and mean span 3.
LABEL_LENGTHS = {128: 29, 512: 114, 1024: 229}
CONTENDERS = {"eager": "stock, eager", "compiled": "stock, compiled", "flax": "Flax, jitted", "ours": "this fork"}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--model", choices=MODELS, default="t5-small", help="the sizes of a randomly initialised model")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu", help="where")
    add("--batch_size", type=int, default=4, help="sequences per forward pass")
    add("--accumulation", type=int, default=1, help="forward passes per step")
    add("--input_length", type=int, choices=LABEL_LENGTHS, default=512, help="tokens per input")
    add("--dropout", type=float, nargs="+", default=[0.1], help="one table is printed for each rate")
    add("--bf16", action="store_true", help="mixed precision, with float32 weights")
    add("--optimizer", choices=["adafactor", "adamw"], default="adafactor", help="adafactor is the Flax recipe's")
    add("--contenders", nargs="+", choices=CONTENDERS, help="all by default, flax only with --flax_python")
    add("--flax_python", help="an interpreter that has transformers 4.57.6, jax, flax and optax")
    add("--rounds", type=int, default=3, help="turns per contender")
    add("--steps", type=int, default=3, help="timed steps per turn")
    add("--wait", action="store_true", help="compile, and time nothing until standard input is closed")
    add("--loss_memory", action="store_true", help="measure the memory of the output projection and loss instead")
    args = parser.parse_args()
    args.contenders = args.contenders or [name for name in CONTENDERS if name != "flax" or args.flax_python]
    if ("flax" in args.contenders) != bool(args.flax_python):
        parser.error("the contender flax and --flax_python need each other")
    if min(args.batch_size, args.accumulation, args.rounds, args.steps) < 1:
        parser.error("--batch_size, --accumulation, --rounds and --steps must be at least 1")
    return args


class Worker:
    """A running `t5_step_worker.py`."""

    def __init__(self, name: str, dropout: float, args: argparse.Namespace) -> None:
        self.name, self.dropout = name, dropout
        self.steps: list[dict[str, float]] = []
        self.peak_bytes = 0
        settings = {
            **vars(args),
            "name": name,
            "lengths": [args.input_length, LABEL_LENGTHS[args.input_length]],
            "config": {**MODELS[args.model], "dropout_rate": dropout, "decoder_start_token_id": 0},
        }
        env = stock_env() if name in ("eager", "compiled") else dict(os.environ)
        if name == "flax":
            env.update(PYTHONPATH="", XLA_PYTHON_CLIENT_PREALLOCATE="false")
        python = args.flax_python if name == "flax" else sys.executable
        command = [python, str(Path(__file__).with_name("t5_step_worker.py")), json.dumps(settings)]
        self.process: Any = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env
        )

    def start(self, steps: int) -> None:
        print(steps, file=self.process.stdin, flush=True)

    def wait(self) -> dict[str, Any]:
        answer = self.process.stdout.readline()
        if not answer:
            raise SystemExit(f"The contender {self.name} failed; see above. Leave it out with --contenders.")
        return json.loads(answer)

    def take_turn(self, steps: int) -> None:
        # The first step after a pause is not timed: it wakes the threads, or takes the GPU's memory back.
        self.start(1 + steps)
        answer = self.wait()
        self.steps += answer["steps"][1:]
        self.peak_bytes = max(self.peak_bytes, answer["peak_bytes"] or 0)


def step_flops(args: argparse.Namespace) -> int:
    """The matrix products that the model defines, forward and backward. What a contender recomputes does not count."""
    with torch.device("meta"):
        operations = Operations.of(T5ForConditionalGeneration(T5Config(**MODELS[args.model])))
    return operations.of_batch(
        args.batch_size * args.accumulation, args.input_length, LABEL_LENGTHS[args.input_length]
    )


def measure_peaks(args: argparse.Namespace) -> dict[str, float]:
    """The best rate, in FLOP/s, at which each library multiplies large square matrices."""
    size = 8192 if args.device == "cuda" else 2048
    matrix = torch.randn(size, size, device=args.device, dtype=torch.bfloat16 if args.bf16 else torch.float32)
    libraries: dict[str, Callable] = {"torch.mm": torch.mm}
    if onednn.suits_onednn(matrix, size**3):
        libraries["oneDNN"] = onednn.matmul

    def seconds(multiply: Callable) -> float:
        start = time.perf_counter()
        multiply(matrix, matrix.T)[0, 0].item()
        return time.perf_counter() - start

    return {name: 2 * size**3 / min(seconds(multiply) for _ in range(5)) for name, multiply in libraries.items()}


def print_table(workers: list[Worker], flops: int, peak: float) -> None:
    medians = {worker.name: median(step["seconds"] for step in worker.steps) for worker in workers}
    reference = "ours" if "ours" in medians else workers[0].name
    print(f"\nDropout {workers[0].dropout}\n")
    print("| Contender | Median step, s | Range | Without optimizer | Ratio | Share of peak | Peak GB | Last loss |")
    print("|---" * 8 + "|")
    for worker in workers:
        seconds, times = medians[worker.name], [step["seconds"] for step in worker.steps]
        model_times = [step["model_seconds"] for step in worker.steps if "model_seconds" in step]
        cells = [
            CONTENDERS[worker.name],
            f"{seconds:.3f}",
            f"{min(times):.3f} to {max(times):.3f}",
            f"{median(model_times):.3f}" if model_times else "",
            f"{seconds / medians[reference]:.2f}",
            f"{flops / seconds / peak:.0%}",
            f"{worker.peak_bytes / 1e9:.1f}" if worker.peak_bytes else "",
            f"{worker.steps[-1]['loss']:.2f}",
        ]
        print(f"| {' | '.join(cells)} |")


def compare_steps(args: argparse.Namespace) -> None:
    workers = [Worker(name, dropout, args) for dropout in args.dropout for name in args.contenders]
    peaks = []
    try:
        # Those that compile do so side by side. Eager stock needs the most memory, so it warms up alone.
        for batch in [[w for w in workers if w.name != "eager"], *([w] for w in workers if w.name == "eager")]:
            for worker in batch:
                worker.start(1)
            for worker in batch:
                print(f"{worker.name}: first step {worker.wait()['steps'][0]['seconds']:.0f} s", file=sys.stderr)
        if args.wait:
            sys.stdin.read()
        for _ in range(args.rounds):
            for worker in workers:
                worker.take_turn(args.steps)
            peaks.append(measure_peaks(args))
    finally:
        for worker in workers:
            worker.process.kill()
            worker.process.communicate()

    best = {name: max(peak[name] for peak in peaks) for name in peaks[0]}
    if args.device == "cuda" and args.bf16 and (stated := peak_of(torch.cuda.get_device_name())):
        best["the maker's"] = stated
    rates = ", ".join(f"{name} {rate / 1e9:,.0f}" for name, rate in best.items())
    print(f"{step_flops(args) / 1e9:,.0f} GFLOP a step. Peak GFLOP/s: {rates}. Shares are of the highest.")
    for _, group in itertools.groupby(workers, key=lambda worker: worker.dropout):
        print_table(list(group), step_flops(args), max(best.values()))


def compare_loss_memory(args: argparse.Namespace) -> None:
    """Prints the most that the head and the loss allocate, forward and backward, their gradients included."""
    model, count = MODELS[args.model], args.batch_size * LABEL_LENGTHS[args.input_length]
    with torch.device(args.device):
        hidden, weight = (
            torch.randn(rows, model["d_model"]).requires_grad_() for rows in (count, model["vocab_size"])
        )
        labels = torch.randint(model["vocab_size"], (count,))
    losses = {
        "full logits": lambda: F.cross_entropy(F.linear(hidden, weight), labels),
        "chunked": lambda: chunked_cross_entropy(hidden, weight, labels),
    }
    for name, compute in losses.items():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            with torch.autocast(args.device, torch.bfloat16, enabled=args.bf16):
                loss = compute()
            torch.autograd.grad(loss, (hidden, weight))
        events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())  # type: ignore
        peak = max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
        print(f"{name}: {peak / 1e6:.0f} MB")
    print(f"The head's own gradient takes {weight.nbytes / 1e6:.0f} MB.")


def main() -> None:
    args = parse_arguments()
    print(f"{hardware()}\n{args.model}, {args.accumulation} x {args.batch_size} sequences of {args.input_length}")
    print(f"{args.device}, {'bf16' if args.bf16 else 'float32'}, {args.optimizer}", flush=True)
    (compare_loss_memory if args.loss_memory else compare_steps)(args)


if __name__ == "__main__":
    main()
