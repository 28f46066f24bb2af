"""
How well a run can be planned. Each run is a command of its own, on one core, and --jobs of them go at once.

    python benchmark/budget.py dry_run path/to/data --output_dir runs
    python benchmark/budget.py auto_size path/to/data --output_dir runs
"""

import argparse
import json
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
from common import hardware
from datasets import Dataset
from task_suite import ARTICLES, TASKS, task_rows

from transformers import TrainerCallback, finetune, pretrain
from transformers.pretraining.settings.sizes import SIZES


# Each takes about a minute on one core.
DRY_RUNS: list[dict[str, Any]] = [
    {"model_type": "t5", "size": "tiny", "max_steps": 500},
    {"model_type": "bert", "size": "mini", "max_steps": 60},
    {"model_type": "t5", "size": "small", "max_steps": 8},
]
# With the rate that `finetune` finds for `--recipe small`.
SCORED_TASKS = {"disfl-qa": 0.01, "ewt-pos": 0.03}


class LastStep(TrainerCallback):
    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.at = time.monotonic()


def run(data: Path, flags: dict[str, Any]) -> dict[str, Any]:
    """The metrics of `pretrain`, with the seconds from its call to its last step, and the process's peak memory."""
    torch.set_num_threads(1)
    articles = Dataset.from_parquet(str(data / "wikipedia-en/train.parquet")).select(range(ARTICLES))
    text = {
        "train_dataset": articles,
        "validation_file": data / "wikipedia-en/validation.parquet",
    }
    last, began = LastStep(), time.monotonic()
    with redirect_stdout(sys.stderr):
        done = pretrain(**text, disable_tqdm=True, callbacks=[last], **flags)
    record = Path(done, "run_flags.json")
    plan = json.loads(record.read_bytes())["plan"] if record.exists() else {}
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if plan:
        # Each size has a tokenizer of its own.
        texts = Dataset.from_parquet(str(text["validation_file"]))["text"][:20]
        tokens = sum(map(len, done.tokenizer(texts, verbose=False).input_ids))
        done.metrics["loss_per_byte"] = done.metrics["eval_loss"] * tokens / len("".join(texts).encode())
    return done.metrics | {"seconds": getattr(last, "at", began) - began, "peak": peak, "plan": plan}


def score(data: Path, model: Path, task: str) -> float:
    torch.set_num_threads(1)
    rows, folder = task_rows(data / task), f"{model}-{task}"
    with redirect_stdout(sys.stderr):
        options = {
            "metric": TASKS[task][1],
            "learning_rate": SCORED_TASKS[task],
            "disable_tqdm": True,
            "output_dir": folder,
        }
        return finetune(model, rows["train"], rows["validation"], **options).metrics["validation_score"]


def each_alone(args: argparse.Namespace, work: Callable[..., Any], calls: list[tuple[Any, ...]]) -> list[Any]:
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        return [job.result() for job in [pool.submit(work, args.data, *call) for call in calls]]


def dry_run(args: argparse.Namespace) -> None:
    # A corpus that is prepared already, so that its tokenizer's training sets no peak.
    common = {"max_train_samples": 8000, "max_eval_samples": 16}
    runs = [
        each | common | {"output_dir": args.output_dir / "{model_type}-{size}".format(**each)} for each in DRY_RUNS
    ]
    each_alone(args, run, [(flags | {"prepare_only": True},) for flags in runs])
    told, real = (
        each_alone(args, run, [(flags | {"dry_run": is_dry},) for flags in runs]) for is_dry in (True, False)
    )
    print("| Run | Weights | Seconds told | Taken | MB told | Taken |\n" + "|---" * 6 + "|")
    for flags, dry, done in zip(DRY_RUNS, told, real):
        cells = [
            dry["weights"],
            dry["training_seconds"],
            done["train_runtime"],
            dry["peak_bytes"] / 1e6,
            done["peak"] / 1e6,
        ]
        print(
            "| {model_type}, {size}, {max_steps} steps |".format(**flags),
            " | ".join(f"{each:,.0f}" for each in cells),
            "|",
        )


def auto_size(args: argparse.Namespace) -> None:
    common: dict[str, Any] = {"max_eval_samples": 512, "model_type": "t5", "objective": "bart"}
    trials = [common | {"max_minutes": each, "output_dir": args.output_dir / f"{each:g}"} for each in args.minutes]
    names, runs = list(SIZES), []
    for flags, chosen in zip(trials, each_alone(args, chosen_size, [(flags | {"size": "auto"},) for flags in trials])):
        for size in names[max(names.index(chosen) - 1, 0) : names.index(chosen) + 2]:
            folder = args.output_dir / f"{flags['max_minutes']:g}-{size}"
            runs.append((flags | {"size": size, "output_dir": folder}, size == chosen))
    each_alone(args, run, [(flags | {"prepare_only": True},) for flags, _ in runs])
    results = each_alone(args, run, [(flags,) for flags, _ in runs])
    scores = iter(each_alone(args, score, [(flags["output_dir"], task) for flags, _ in runs for task in SCORED_TASKS]))
    print("| Minutes | Size | Steps | Seconds to the last | Loss per byte |", " | ".join(SCORED_TASKS), "|")
    print("|---" * (5 + len(SCORED_TASKS)) + "|")
    for (flags, is_chosen), done in zip(runs, results):
        size = f"**{flags['size']}**" if is_chosen else flags["size"]
        cells = [f"{done['plan']['max_steps']:,}", f"{done['seconds']:.0f}", f"{done['loss_per_byte']:.3f}"]
        cells += [f"{next(scores):.1f}" for _ in SCORED_TASKS]
        print(f"| {flags['max_minutes']:g} | {size} |", " | ".join(cells), "|")


def chosen_size(data: Path, flags: dict[str, Any]) -> str:
    return run(data, flags | {"dry_run": True})["size"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["dry_run", "auto_size"])
    parser.add_argument("data", type=Path, help="The folder that holds each task's and each corpus's.")
    parser.add_argument("--output_dir", type=Path, required=True, help="A new folder.")
    parser.add_argument("--minutes", type=float, nargs="+", default=[8, 2])
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    {"dry_run": dry_run, "auto_size": auto_size}[args.measure](args)
    print(hardware())


if __name__ == "__main__":
    main()
