"""
The figures of docs/source/en/pretraining_objectives.md.

    python benchmark/objectives.py collators novels
    python benchmark/objectives.py runs novels --output_dir objectives
    python benchmark/objectives.py pretrained novels --output_dir objectives

The folder has `en-{train,valid}.parquet`. Runs that are already in the output folder are not repeated.
"""

import argparse
import contextlib
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from common import hardware

from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, CorpusArguments, load_text_corpus, pack_corpus, pretrain
from transformers.pretraining.objectives.base import make_batch
from transformers.pretraining.objectives.catalog import OBJECTIVES, build_objective, noise_defaults, with_needed_tokens


T5, BART = "google-t5/t5-small", "facebook/bart-base"
BATCH, LENGTH, BATCHES, STEPS = 8, 512, 500, 3


def time_collators(args: argparse.Namespace) -> None:
    """The baseline is the forward and backward pass of t5-small's fast step on span corruption, the shortest step."""
    corpus_args = CorpusArguments(train_file=[str(args.novels / "en-valid.parquet")], max_eval_samples=1)
    corpus, model = load_text_corpus(corpus_args), AutoModelForSeq2SeqLM.from_pretrained(T5).train()
    model.enable_fast_training()
    step = 0.0
    print("| Objective | A batch | Share of a step | Padding |\n|---|---|---|---|")
    for name in OBJECTIVES:
        flags = {"objective": name, **noise_defaults(name)}
        tokenizer = with_needed_tokens(flags, AutoTokenizer.from_pretrained(T5))
        objective, generator = build_objective(flags, None, tokenizer), np.random.default_rng(0)
        rows = list(pack_corpus(corpus, tokenizer, objective.lengths(LENGTH)[0], corpus_args).train)
        start = time.perf_counter()
        batches = [make_batch(objective, rows[index % 100 :][:BATCH], generator) for index in range(BATCHES)]
        seconds = (time.perf_counter() - start) / BATCHES
        if not step:
            model(**batches[-1]).loss.backward()
            start = time.perf_counter()
            for batch in batches[:STEPS]:
                model(**batch).loss.backward()
            step = (time.perf_counter() - start) / STEPS
        padding = sum(int((b["input_ids"] == tokenizer.pad_token_id).sum() + (b["labels"] < 0).sum()) for b in batches)
        positions = sum(batch["input_ids"].numel() + batch["labels"].numel() for batch in batches)
        print(f"| `{name}` | {1000 * seconds:.2f} ms | {seconds / step:.3%} | {padding / positions:.1%} |", flush=True)
    print(f"A step takes {step:.2f} s.")


def _run(args: argparse.Namespace, folder: str, **flags: Any) -> dict[str, float]:
    files = {"train_file": args.novels / "en-train.parquet", "validation_file": args.novels / "en-valid.parquet"}
    with contextlib.redirect_stdout(sys.stderr):
        return pretrain(**files, **flags, init="stock", output_dir=args.output_dir / folder, disable_tqdm=True).metrics


def _figures(metrics: dict[str, float]) -> str:
    names = ("eval_loss", "eval_context_gain", "eval_bits_per_byte")
    return " | ".join(f"{metrics[name]:.2f}" if name in metrics else "" for name in names)


def train_each(args: argparse.Namespace) -> None:
    print("| Objective | Loss | Context gain | Bits per byte |\n|---|---|---|---|")
    for name in args.objectives:
        metrics = _run(
            args, name, objective=name, max_steps=1000, per_device_train_batch_size=16, max_eval_samples=700
        )
        print(f"| `{name}` | {_figures(metrics)} |", flush=True)
        if name == "ul2":
            print(
                {key: round(value, 2) for key, value in metrics.items() if key.startswith("eval_") and "_loss" in key}
            )


def continue_pretrained(args: argparse.Namespace) -> None:
    print("| Model | Objective | Steps | Loss | Context gain | Bits per byte |\n|---|---|---|---|---|---|")
    for model, name in ((BART, "bart"), (T5, "prefix_lm")):
        flags = {"model_name_or_path": model, "objective": name, "max_seq_length": 128, "max_eval_samples": 64}
        before = _run(args, f"{name}-before", **flags, do_eval=True)
        print(f"| {model} | `{name}` | 0 | {_figures(before)} |", flush=True)
        training = {
            "max_steps": 50,
            "max_train_samples": 2000,
            "per_device_train_batch_size": 4,
            "save_strategy": "no",
        }
        print(f"| | | 50 | {_figures(_run(args, f'{name}-after', **flags, **training))} |", flush=True)


def main() -> None:
    parts = {"collators": time_collators, "runs": train_each, "pretrained": continue_pretrained}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("novels", type=Path)
    parser.add_argument("--output_dir", type=Path, default=Path("objectives"))
    parser.add_argument("--objectives", nargs="+", choices=OBJECTIVES, default=list(OBJECTIVES))
    args = parser.parse_args()
    parts[args.part](args)
    print(hardware())


if __name__ == "__main__":
    main()
