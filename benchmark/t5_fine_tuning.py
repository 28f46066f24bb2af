"""
What each recipe's pretraining is worth on a task: naming the intent of a question in BANKING77.

    python benchmark/t5_fine_tuning.py path/to/novels path/to/banking77 --output_dir runs

Pretraining is that of t5_time_to_loss.py, whose runs in --output_dir are used, and 0 steps means none. Fine-tuning is
not timed, so --jobs run at once. Each contender takes the rate that does best on a tenth of train.csv, which is held
out, with the first seed. test.csv decides nothing.
"""

import argparse
import contextlib
import json
import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import load_dataset
from t5_time_to_loss import RECIPES, make_parser, measure, run_folder

from transformers import (
    AutoConfig,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    set_seed,
)
from transformers.pretraining.tuned_init import tune_initial_values


@dataclass(frozen=True)
class Start:
    """The weights in `folder`, or new ones of that model if `init` says which."""

    folder: Path
    init: str | None = None

    def load(self, seed: int) -> Any:
        if not self.init:
            return AutoModelForSeq2SeqLM.from_pretrained(self.folder)
        model = AutoModelForSeq2SeqLM.from_config(AutoConfig.from_pretrained(self.folder))
        if self.init == "tuned":
            tune_initial_values(model, seed)
        return model


def accuracy(trainer: Seq2SeqTrainer, tokenizer: Any, rows: Any) -> float:
    """The share of `rows` for which the model writes exactly the intent's name."""
    guesses = trainer.predict(rows, max_length=32).predictions
    names = tokenizer.batch_decode(np.maximum(guesses, 0), skip_special_tokens=True)
    return statistics.fmean(name == intent for name, intent in zip(names, rows["intent"], strict=True))


def few_of_each(rows: Any, count: int, seed: int) -> Any:
    rows = rows.shuffle(seed)
    return rows.select(rows.to_pandas().groupby("intent").head(count).index)


def load_questions(folder: Path) -> Any:
    rows = load_dataset("csv", data_files={name: f"{folder}/{name}.csv" for name in ("train", "test")})
    rows["train"], rows["held_out"] = rows["train"].train_test_split(0.1, seed=0).values()
    return rows.map(lambda row: {"intent": row["category"].replace("_", " ")})


def pretrain_on_questions(args: argparse.Namespace) -> None:
    """Puts the training questions, without their intents, in the place of the novels."""
    rows, args.novels, args.text = load_questions(args.banking77), args.output_dir, "questions"
    args.output_dir.mkdir(parents=True, exist_ok=True)
    for name, part in {"train": "train", "valid": "held_out"}.items():
        rows[part].select_columns("text").to_parquet(args.output_dir / f"questions-{name}.parquet")


def fine_tune(args: argparse.Namespace, start: Start, rate: float, seed: int) -> dict[str, float]:
    setting = f"{args.examples or 'all'}-{start.init or 'pretrained'}-{args.epochs}-{rate}-{seed}"
    folder = start.folder / f"banking77-{setting}"
    if not (result := folder / "accuracy.json").exists():
        torch.set_num_threads(1)
        set_seed(seed)
        model, tokenizer = start.load(seed), AutoTokenizer.from_pretrained(start.folder)
        rows = load_questions(args.banking77)
        rows = rows.map(lambda batch: tokenizer(batch["text"], text_target=batch["intent"]), batched=True)
        train = few_of_each(rows["train"], args.examples, seed) if args.examples else rows["train"]
        settings = Seq2SeqTrainingArguments(
            str(folder),
            optim="adamw_rms",
            learning_rate=rate,
            warmup_steps=0.05,
            num_train_epochs=args.epochs,
            per_device_train_batch_size=32,
            per_device_eval_batch_size=128,
            predict_with_generate=True,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=not torch.accelerator.is_available(),
            seed=seed,
        )
        trainer = Seq2SeqTrainer(model, settings, DataCollatorForSeq2Seq(tokenizer, model=model), train)
        with contextlib.redirect_stdout(sys.stderr):
            trainer.train()
            scores = {name: accuracy(trainer, tokenizer, rows[name]) for name in ("held_out", "test")}
            result.write_text(json.dumps(scores))
    return json.loads(result.read_bytes())


def main() -> None:
    parser = make_parser(__doc__, ["untuned:0:3", "untuned:550:3", "default:550:3", "untuned:3000:3"])
    parser.add_argument("banking77", type=Path, help="The folder of train.csv and test.csv.")
    parser.add_argument("--on_questions", action="store_true", help="Pretrain on those of train.csv, not on novels.")
    parser.add_argument("--rates", type=float, nargs="+", default=[0.01, 0.03])
    parser.add_argument("--examples", type=int, help="To train on, of each intent. By default, all.")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--seeds", type=int, default=3, help="Of fine-tuning. They take the pretrained ones in turn.")
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    if args.on_questions:
        pretrain_on_questions(args)
    contenders = [(name, int(steps), int(seeds)) for name, steps, seeds in (c.split(":") for c in args.contenders)]
    longest = max(contenders, key=lambda contender: contender[1])
    starts, seconds = {}, {}
    for contender in contenders:
        recipe, steps, seeds = contender
        if steps:
            curves = [measure(args, recipe, steps, seed) for seed in range(seeds)]
            seconds[contender] = statistics.fmean(curve[-1]["seconds"] for curve in curves)
            starts[contender] = [Start(run_folder(args, recipe, steps, seed)) for seed in range(seeds)]
        else:
            starts[contender] = [Start(run_folder(args, *longest[:2], 0), RECIPES[recipe][1].get("init", "tuned"))]

    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        tried = {c: {rate: pool.submit(fine_tune, args, starts[c][0], rate, 0) for rate in args.rates} for c in starts}
        best = {c: max(args.rates, key=lambda rate: tried[c][rate].result()["held_out"]) for c in starts}
        runs = {
            c: [pool.submit(fine_tune, args, own[seed % len(own)], best[c], seed) for seed in range(args.seeds)]
            for c, own in starts.items()
        }
        print("| Recipe | Steps | Seconds | Rate | Accuracy, by seed | Mean |\n" + "|---" * 6 + "|")
        for contender, results in runs.items():
            scores = [100 * result.result()["test"] for result in results]
            cells = [RECIPES[contender[0]][0], f"{contender[1]:,}", f"{seconds.get(contender, 0):.0f}"]
            cells += [str(best[contender]), ", ".join(f"{score:.1f}" for score in scores)]
            print("|", " | ".join(cells), f"| {statistics.fmean(scores):.1f} |", flush=True)


if __name__ == "__main__":
    main()
