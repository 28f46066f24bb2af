"""
Adapts Google's t5-small to Hungarian in several ways, each for the same time, and scores each on named entities.

    python benchmark/new_language.py path/to/data --output_dir runs

First a few steps of each way are timed, which needs an idle machine. Whatever --output_dir already holds is not repeated.
"""

import argparse
import contextlib
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import hardware
from datasets import Dataset
from task_suite import T5_SMALL, entity_f1, task_rows

from transformers import AutoModelForSeq2SeqLM, TrainerCallback, finetune, measure_tokenizer_fit, pretrain


PIECES, MORE_PIECES, TIMED_STEPS = 8000, 4000, 8
SCORED_ROWS = 500
FINE_TUNING: dict[str, Any] = {"learning_rate": 0.003, "max_steps": 250}


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.times.append(time.perf_counter())


def pretrained(args: argparse.Namespace, name: str, flags: dict[str, Any], **more: Any) -> Any:
    folder = args.data / "nerkor-hu-text"
    return pretrain(
        train_file=folder / "train.parquet",
        validation_file=folder / "validation.parquet",
        max_seq_length=64,
        per_device_train_batch_size=16,
        save_strategy="no",
        disable_tqdm=True,
        output_dir=args.output_dir / name.replace(",", "").replace(" ", "-"),
        **flags | more,
    )


def with_random_embeddings(args: argparse.Namespace) -> str:
    """A folder with the replaced tokenizer, and t5-small with embeddings of the old ones' mean and spread."""
    if not (folder := args.output_dir / "random-start").exists():
        flags = {"model_name_or_path": T5_SMALL, "replace_tokenizer": PIECES}
        tokenizer = pretrained(args, "tokenizer", flags, prepare_only=True).tokenizer
        model = AutoModelForSeq2SeqLM.from_pretrained(T5_SMALL)
        old = model.shared.weight.detach().clone()
        new = model.resize_token_embeddings(len(tokenizer)).weight.data
        new.copy_(old.mean(0) + old.std(0) * torch.randn(new.shape, generator=torch.Generator().manual_seed(0)))
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return str(folder)


def ways(args: argparse.Namespace) -> dict[str, dict[str, Any]]:
    random = with_random_embeddings(args)
    return {
        "replaced": {"model_name_or_path": T5_SMALL, "replace_tokenizer": PIECES},
        "replaced, random embeddings": {"model_name_or_path": random, "learning_rate": 0.01},
        "extended": {"model_name_or_path": T5_SMALL, "extend_tokenizer": MORE_PIECES},
        "from scratch": {"config_name": T5_SMALL, "tokenizer_name": random},
        "from scratch, tiny": {"recipe": "small", "objective": "span", "tokenizer_name": random},
    }


def step_seconds(args: argparse.Namespace, name: str, flags: dict[str, Any]) -> float:
    if not (note := args.output_dir / f"{name}.json").exists():
        watch = Stopwatch()
        options = {"max_steps": TIMED_STEPS, "max_eval_samples": 2, "overwrite_output_dir": True}
        pretrained(args, "timed", flags, callbacks=[watch], **options)
        note.write_text(json.dumps(statistics.median(np.diff(watch.times[1:]))), encoding="utf-8")
    return json.loads(note.read_bytes())


def row(args: argparse.Namespace, name: str, flags: dict[str, Any], steps: int) -> str:
    run, rows = (
        pretrained(args, name, flags, max_steps=steps, max_eval_samples=512),
        task_rows(args.data / "nerkor-hu"),
    )
    held_out = Dataset.from_parquet(str(args.data / "nerkor-hu-text/validation.parquet"))
    tuned = finetune(
        run.output_dir,
        rows["train"],
        rows["validation"][:50],
        rows["test"][:SCORED_ROWS],
        metric=entity_f1,
        disable_tqdm=True,
        output_dir=f"{run.output_dir}-entities",
        # The tiny model is fast enough for `finetune`'s own choices.
        **{} if "recipe" in flags else FINE_TUNING,
    )
    words = measure_tokenizer_fit(run.tokenizer, held_out).tokens_per_word
    figures = f"{run.metrics['eval_bits_per_byte']:.2f} | {words:.2f} | {tuned.metrics['test_score']:.1f}"
    return f"| {name} | {steps:,} | {figures} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="The folder that holds nerkor-hu and nerkor-hu-text.")
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=480, help="Of each pretraining.")
    args = parser.parse_args()
    with contextlib.redirect_stdout(sys.stderr):
        chosen = ways(args)
        steps = {name: round(args.seconds / step_seconds(args, name, flags)) for name, flags in chosen.items()}
    print("| Way | Steps | Bits per byte | Tokens a word | Entity F1 |\n|---|---|---|---|---|", flush=True)
    for name, flags in chosen.items():
        with contextlib.redirect_stdout(sys.stderr):
            line = row(args, name, flags, steps[name])
        print(line, flush=True)
    print(hardware())


if __name__ == "__main__":
    main()
