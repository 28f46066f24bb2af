"""
What `--sampling_alpha` does for a small language, and what a lossless tokenizer does for code.

    python benchmark/t5_mixtures.py novels --output_dir mixtures

The folder has `{en,de,hu}-{train,valid}.parquet`, with paragraphs in the column `text`. The code is Python's own library.
Runs that are already in the output folder are not repeated, and an interrupted one is resumed.
"""

import argparse
import contextlib
import re
import sys
import sysconfig
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from common import hardware

from transformers import CorpusArguments, DataCollatorForT5MLM, load_text_corpus, pack_corpus, pretrain
from transformers.pretraining.fill import fill


RAW_LENGTH = 70
LANGUAGES = ("en", "de", "hu")
FLAGS: dict[str, Any] = {"init": "stock", "per_device_train_batch_size": 16, "disable_tqdm": True, "eval_steps": 500}
BLANKS = (
    "class Box:\n    def __init__(self, name, size):\n        self.name = name<extra_id_0>size = size\n",
    "class Box:\n    def size(self):\n        return self._size\n\n    def name(self<extra_id_0> self._name\n",
    "def check(value):\n    if value is None:<extra_id_0> ValueError(value)\n    return value\n",
)


def compare_languages(novels: Path, output: Path) -> None:
    hungarian = pq.read_table(novels / "hu-train.parquet")
    pq.write_table(hungarian.take(list(range(0, len(hungarian), 10))), output / "hu-tenth.parquet")
    train = [novels / "en-train.parquet", novels / "de-train.parquet", output / "hu-tenth.parquet"]
    files: dict[str, Any] = {
        "train_file": train,
        "validation_file": [novels / f"{each}-valid.parquet" for each in LANGUAGES],
    }
    print(f"| Bits per byte | {' | '.join(LANGUAGES)} |\n|---|---|---|---|")
    for alpha in (None, 0.3):
        with contextlib.redirect_stdout(sys.stderr):
            run = pretrain(
                **FLAGS,
                **files,
                max_steps=2000,
                sampling_alpha=alpha,
                max_eval_samples=1500,
                output_dir=output / f"alpha-{alpha}",
            )
        bits = [f"{run.metrics[f'eval_{each}-valid_bits_per_byte']:.3f}" for each in LANGUAGES]
        print(f"| alpha {alpha} | {' | '.join(bits)} |", flush=True)


def learn_code(output: Path) -> None:
    code: dict[str, Any] = {
        "train_file": f"{sysconfig.get_path('stdlib')}/*.py",
        "document": "file",
        "lossless_tokenizer": True,
    }
    with contextlib.redirect_stdout(sys.stderr):
        run = pretrain(**FLAGS, **code, max_steps=5000, max_eval_samples=500, output_dir=output / "code")
    print(
        f"Code: {run.metrics['eval_bits_per_byte']:.3f} bits per byte, context gain {run.metrics['eval_context_gain']:.2f}"
    )
    args = CorpusArguments(train_file=code["train_file"], document="file", max_train_samples=1, max_eval_samples=500)
    count_indentation(run, pack_corpus(load_text_corpus(args), run.tokenizer, RAW_LENGTH, args).validation)
    for text in BLANKS:
        print(fill(run.output_dir, text))


def count_indentation(run: Any, rows: Any) -> None:
    """Of the held-out blanks that hide the start of an indented line, those whose guess has that indentation."""
    batch, kept = DataCollatorForT5MLM(run.tokenizer, seed=0)(list(rows)), []
    generated = run.model.generate(batch["input_ids"], max_new_tokens=batch["labels"].shape[1], do_sample=False)
    for ids in zip(generated, batch["labels"]):
        guesses, answers = (re.split(r"<extra_id_\d+>", run.tokenizer.decode(each))[1:] for each in ids)
        for guess, answer in zip(guesses + [""] * len(answers), answers):
            if indentation := re.findall(r"\n +", answer):
                kept.append(re.findall(r"\n +", guess) == indentation)
    print(f"{sum(kept)} of {len(kept)} held-out blanks get their indentation back")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("novels", type=Path)
    parser.add_argument("--output_dir", type=Path, required=True)
    args = parser.parse_args()
    args.output_dir.mkdir(parents=True, exist_ok=True)
    compare_languages(args.novels, args.output_dir)
    learn_code(args.output_dir)
    print(hardware())


if __name__ == "__main__":
    main()
