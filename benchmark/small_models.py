"""
The speed of `pretrain` for small T5s on a CPU, beside its own ordinary step and beside an earlier commit.

Each contender is a whole run in a process of its own. They take turns of a few steps, so that a machine whose speed
drifts treats them alike. A step's time covers everything: the batch, the model, the optimizer and Trainer.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from common import ROOT, hardware


def t5(width: int, layers: int, length: int, rows: int = 16) -> dict[str, Any]:
    head = 32 if width < 256 else 64
    sizes = f"d_model={width},d_ff={4 * width},d_kv={head},num_heads={width // head}"
    overrides = f"{sizes},num_layers={layers},num_decoder_layers={layers}"
    return {"config_overrides": overrides, "max_seq_length": length, "per_device_train_batch_size": rows}


CASES = {
    "64": t5(64, 2, 64) | {"max_steps": 200},
    "no-flags": {"max_steps": 1000},
    "160": t5(160, 3, 96) | {"max_steps": 300},
    "256": t5(256, 4, 128, rows=8) | {"max_steps": 60},
    "512": t5(512, 6, 128, rows=4) | {"max_steps": 30},
}
TURN = 5


def work(flags: dict[str, Any]) -> None:
    """Trains a turn for each line on standard input, and answers with its steps' times, and at last with the loss."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    import transformers

    class Turns(transformers.TrainerCallback):
        ends: list[float] = []

        def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
            self.ends.append(time.perf_counter())
            if state.global_step % TURN == 0:
                print([end - start for start, end in zip(self.ends, self.ends[1:])], file=answers, flush=True)
                sys.stdin.readline()
                self.ends.clear()

    with tempfile.TemporaryDirectory() as folder:
        flags |= {"output_dir": folder, "use_cpu": True, "save_strategy": "no"}
        run = transformers.pretrain(callbacks=[Turns()], **flags)
    print(run.metrics["eval_loss"], file=answers, flush=True)


class Contender:
    def __init__(self, flags: dict[str, Any], library: str | None = None) -> None:
        self.log = tempfile.TemporaryFile("w+", encoding="utf-8")
        self.process: Any = subprocess.Popen(
            [sys.executable, __file__, "--work", json.dumps(flags)],
            env=os.environ | ({"PYTHONPATH": library} if library else {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            text=True,
        )

    def answer(self) -> Any:
        if line := self.process.stdout.readline():
            return json.loads(line)
        self.log.seek(0)
        raise SystemExit(self.log.read())

    def go_on(self) -> Any:
        print(file=self.process.stdin, flush=True)
        return self.answer()


def install(commit: str) -> str:
    """Where the library of that commit is. It is built once."""
    site = ROOT / ".composed" / f"commit-{commit}"
    if not site.is_dir():
        source = f"git+{Path(ROOT).as_uri()}@{commit}"
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", site, source], check=True)
    return str(site)


def compare(flags: dict[str, Any], library: str) -> str:
    contenders = [Contender(flags), Contender(flags | {"fast_training": False}), Contender(flags, library)]
    # The first turn is not timed.
    for contender in contenders:
        contender.answer()
    turns = [[median(each.go_on()) for each in contenders] for _ in range(flags["max_steps"] // TURN - 1)]
    losses = [each.go_on() for each in contenders]
    seconds = [median(column) for column in zip(*turns)]
    ratios = [median(turn[index] / turn[0] for turn in turns) for index in (1, 2)]
    cells = [f"{1000 * each:.0f}" for each in seconds] + [f"{each:.2f}" for each in ratios]
    return " | ".join([*cells, ", ".join(f"{loss:.3f}" for loss in losses)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--commit", default="23336f7", help="The earlier commit.")
    parser.add_argument("--work", type=json.loads, help="Be one contender, with these flags.")
    args = parser.parse_args()
    if args.work:
        return work(args.work)
    library = install(args.commit)
    print(hardware(), end="\n\n")
    print(
        f"| Model | Default, ms | Ordinary, ms | {args.commit}, ms | Ratio to ordinary | To {args.commit} | Losses |"
    )
    print("|---" * 7 + "|")
    for name in args.cases:
        print(f"| {name} | {compare(CASES[name], library)} |", flush=True)


if __name__ == "__main__":
    main()
