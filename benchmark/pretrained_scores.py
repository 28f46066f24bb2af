"""
Real weights judge our rows: their loss under `pretrain`, beside that under stock's Trainer and collator on the same text.

    python benchmark/pretrained_scores.py path/to/data/wikipedia-en --output_dir runs

For stock, each text is tokenized, and all are joined and cut evenly. A masked row then gets CLS and SEP, unless
--bare_rows leaves it as stock's example script does.
"""

import argparse
import contextlib
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from common import hardware, stock_env
from datasets import Dataset

import transformers


# Whether each is masked, and the rows to score. Only a seventh of a masked row counts, so it needs more of them.
MODELS = {"google-bert/bert-base-uncased": (True, 512), "distilbert/distilgpt2": (False, 96)}
LENGTH, WATCHED_ROWS, STEPS = 128, 32, 10


def articles(args: argparse.Namespace, split: str) -> list[str]:
    return Dataset.from_parquet(str(args.data / f"{split}.parquet"))[:100]["text"]


def stock_loss(args: argparse.Namespace, name: str) -> float:
    is_masked, count = MODELS[name]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    ids = [each for row in tokenizer(articles(args, "validation"), verbose=False)["input_ids"] for each in row]
    head, tail = ([tokenizer.cls_token_id], [tokenizer.sep_token_id]) if is_masked and not args.bare_rows else ([], [])
    size = LENGTH - len(head + tail)
    rows: Any = [{"input_ids": head + ids[start : start + size] + tail} for start in range(0, count * size, size)]
    loader = transformers.AutoModelForMaskedLM if is_masked else transformers.AutoModelForCausalLM
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=is_masked)
    trainer = transformers.Trainer(
        loader.from_pretrained(name), transformers.TrainingArguments(args.output_dir), collator
    )
    return trainer.evaluate(rows)["eval_loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="A folder with train.parquet and validation.parquet.")
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--bare_rows", action="store_true")
    parser.add_argument("--stock", choices=MODELS, help="Print stock's loss for one model, in this process.")
    args = parser.parse_args()
    if args.stock:
        print(stock_loss(args, args.stock))
        return

    print(
        f"| Model | Rows | Stock's loss | Ours | On {WATCHED_ROWS} rows | After {STEPS} steps |\n" + "|---" * 6 + "|"
    )
    for name in args.models:
        command = [sys.executable, *sys.argv, "--stock", name]
        stock = float(subprocess.check_output(command, env=stock_env(), text=True).splitlines()[-1])
        folder, rows = args.output_dir / name.rpartition("/")[2], MODELS[name][1]
        shared: dict[str, Any] = {
            "train_dataset": articles(args, "train"),
            "eval_dataset": articles(args, "validation"),
        }
        shared |= {"max_seq_length": LENGTH, "save_strategy": "no", "disable_tqdm": True}
        with contextlib.redirect_stdout(sys.stderr):
            ours = transformers.pretrain(
                name, do_eval=True, max_eval_samples=rows, output_dir=f"{folder}-score", **shared
            )
            after = transformers.pretrain(
                name, max_steps=STEPS, max_eval_samples=WATCHED_ROWS, eval_on_start=True, output_dir=folder, **shared
            )
        before = json.loads(Path(after.output_dir, "trainer_state.json").read_bytes())["log_history"][0]
        losses = (stock, *(each["eval_loss"] for each in (ours.metrics, before, after.metrics)))
        print(f"| `{name}` | {rows} |", " | ".join(f"{each:.3f}" for each in losses), "|", flush=True)
    print(hardware())


if __name__ == "__main__":
    main()
