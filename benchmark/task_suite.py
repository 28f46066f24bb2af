"""
What each way to pretrain is worth on tasks, beside no pretraining and Google's t5-small.

    python benchmark/task_suite.py path/to/data --output_dir runs

The models are pretrained one at a time, and then fine-tuned by `finetune` with its defaults, --jobs at once. Whatever
--output_dir already holds is not repeated. To tune a recipe, pass --split validation, which reads no test row.
"""

import argparse
import contextlib
import multiprocessing
import statistics
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from common import hardware
from datasets import Dataset

from transformers import compare, finetune, pretrain


def entity_f1(answers: list[str], targets: list[str]) -> float:
    """Each text lists its entities as `type: words`, with semicolons between them."""
    found, wanted = (
        Counter((row, each.strip()) for row, text in enumerate(texts) for each in text.split(";") if ":" in each)
        for texts in (answers, targets)
    )
    return 200 * (found & wanted).total() / max(found.total() + wanted.total(), 1)


# The training rows, and the metric.
TASKS: dict[str, tuple[int, Any]] = {
    "disfl-qa": (1000, "exact_match"),
    "ewt-pos": (500, "word_accuracy"),
    "movie-sentiment": (4000, "exact_match"),
    "banking77": (770, "exact_match"),
    "nerkor-hu": (2000, entity_f1),
}
SUITE = list(TASKS)[:4]
SCORED_ROWS, VALIDATION_ROWS, ARTICLES = 1000, 500, 800
# Each tag is spelled as a common word, so that it is one token under every tokenizer.
TAGS = dict(
    zip(
        "NOUN VERB ADJ ADV PRON DET ADP AUX CCONJ SCONJ NUM PART PROPN PUNCT SYM INTJ X".split(),
        "name do new very he the of was and that two to city end sign no other".split(),
    )
)
CONTROL, T5_SMALL = "untrained", "google-t5/t5-small"
# What each changes in `--recipe small`. A recipe with slower steps gets fewer of them.
RECIPES: dict[str, dict[str, Any]] = {
    "small": {"max_steps": 3000},
    "steady": {"lr_scheduler_type": "warmup_stable_decay", "max_steps": 3000},
    "longer": {"max_steps": 7000},
    "default": {"objective": "span", "max_steps": 3600},
    "stock": {"objective": "span", "init": "stock", "max_steps": 3600},
    "vocabulary-2000": {"vocab_size": 2000, "max_steps": 3400},
    "vocabulary-8000": {"vocab_size": 8000, "max_steps": 2400},
    "t5-tokenizer": {"tokenizer_name": T5_SMALL, "max_steps": 1000},
}
# Of about that size. It only classifies, so name it first, which gives it its own control, and name its tasks.
RECIPES["bert"] = {"objective": "mlm", "max_steps": 5000, "max_seq_length": 64, "per_device_train_batch_size": 16}


def banking_rows(folder: Path) -> dict[str, list[dict[str, str]]]:
    """Ten questions of each intent to train on. It has no validation split, so others of train.csv serve."""
    rows = {}
    for split in ("train", "test"):
        table = Dataset.from_csv(str(folder / f"{split}.csv")).shuffle(0).to_pandas()
        names = table["category"].str.replace("_", " ").str.lower().str.rstrip("?")
        rows[split] = table.assign(input=table["text"], target=names)[["input", "target"]]
    is_trained = rows["train"].groupby("target").cumcount() < 10
    rows |= {"train": rows["train"][is_trained], "validation": rows["train"][~is_trained]}
    return {split: table.to_dict("records") for split, table in rows.items()}


def task_rows(folder: Path) -> dict[str, list[dict[str, str]]]:
    if folder.name == "banking77":
        rows = banking_rows(folder)
    else:
        tables = {
            split: Dataset.from_json(str(folder / f"{split}.jsonl")) for split in ("train", "validation", "test")
        }
        rows = {split: list(table if split == "train" else table.shuffle(0)) for split, table in tables.items()}
    if folder.name == "ewt-pos":
        for row in (row for split in rows.values() for row in split):
            row["target"] = " ".join(TAGS[tag] for tag in row["target"].split())
    sizes = {"train": TASKS[folder.name][0], "validation": VALIDATION_ROWS, "test": SCORED_ROWS}
    return {split: rows[split][:size] for split, size in sizes.items()}


def pretrained(args: argparse.Namespace, recipe: str, language: str) -> str:
    folder = args.data / ("nerkor-hu-text" if language == "hu" else "wikipedia-en")
    flags = RECIPES[recipe] | ({"max_steps": args.max_steps} if args.max_steps else {})
    if recipe == "bert":
        sizes = {"hidden_size": args.width, "num_attention_heads": args.width // 32, "vocab_size": 4000}
        sizes |= {"intermediate_size": 4 * args.width, "num_hidden_layers": 4}
    else:
        if recipe != "small" and not flags.keys() & {"vocab_size", "tokenizer_name"}:
            flags["tokenizer_name"] = pretrained(args, "small", language)
        sizes = {"d_model": args.width, "num_heads": args.width // 32, "d_ff": 3 * args.width}
        sizes |= {"vocab_size": flags.pop("vocab_size")} if "vocab_size" in flags else {}
        flags["recipe"] = "small"
    with contextlib.redirect_stdout(sys.stderr):
        return pretrain(
            train_dataset=Dataset.from_parquet(str(folder / "train.parquet")).to_dict()["text"][:ARTICLES],
            validation_file=folder / "validation.parquet",
            max_eval_samples=256,
            save_strategy="no",
            disable_tqdm=True,
            config_overrides=",".join(f"{name}={size}" for name, size in sizes.items()),
            output_dir=args.output_dir / f"{language}-{recipe}",
            **flags,
        ).output_dir


def finetuned(args: argparse.Namespace, task: str, name: str, model: str) -> str:
    torch.set_num_threads(max(multiprocessing.cpu_count() // args.jobs, 1))
    rows = task_rows(args.data / task)
    with contextlib.redirect_stdout(sys.stderr):
        return finetune(
            model,
            rows["train"],
            rows["validation"],
            rows["test"] if args.split == "test" else None,
            metric=TASKS[task][1],
            untrained=name == CONTROL,
            seeds=args.seeds,
            learning_rate=args.learning_rate,
            disable_tqdm=True,
            output_dir=args.output_dir / task / name.rpartition("/")[2],
        ).output_dir


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="The folder that holds each task's and each corpus's.")
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument(
        "--contenders",
        nargs="+",
        choices=[*RECIPES, T5_SMALL],
        default=["small", "longer", "default", "stock", T5_SMALL],
    )
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=SUITE)
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    parser.add_argument("--width", type=int, default=128, help="The hidden size. Give each its own --output_dir.")
    parser.add_argument("--max_steps", type=int, help="Of every pretraining, in place of each contender's own.")
    parser.add_argument("--learning_rate", type=float, help="Of every fine-tuning, in place of the search.")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()

    models = {}
    for language in dict.fromkeys("hu" if task.endswith("-hu") else "en" for task in args.tasks):
        own = {name: pretrained(args, name, language) if name in RECIPES else name for name in args.contenders}
        # The control has the first contender's architecture and tokenizer.
        models[language] = {CONTROL: own[args.contenders[0]], **own}
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        runs = {
            task: [
                pool.submit(finetuned, args, task, *each)
                for each in models["hu" if task.endswith("-hu") else "en"].items()
            ]
            for task in args.tasks
        }
    names = [CONTROL, *args.contenders]
    with contextlib.redirect_stdout(sys.stderr):
        columns = [
            compare([run.result() for run in runs[task]], names=names, output=args.output_dir / f"{task}.png").rows
            for task in args.tasks
        ]
    print("| Start |", " | ".join(args.tasks), "| Mean |\n" + "|---" * (len(args.tasks) + 2) + "|")
    for name, rows in zip(names, zip(*columns)):
        cells = [f"{row.mean:.1f} ± {row.spread or 0:.1f}" for row in rows]
        cells = [f"**{cell}**" if row.beyond_noise else cell for cell, row in zip(cells, rows)]
        print(f"| {name} |", " | ".join(cells), f"| {statistics.fmean(row.mean for row in rows):.1f} |")
    print(hardware())


if __name__ == "__main__":
    main()
