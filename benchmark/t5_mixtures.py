"""
What `--sampling_alpha` does for a small language, and what a lossless tokenizer does for code.

    python benchmark/t5_mixtures.py novels --output_dir mixtures

The folder has `{en,de,hu}-{train,valid}.parquet`, with paragraphs in the column `text`. The code is Python's own library.
Runs that are already in the output folder are not repeated, and an interrupted one is resumed.
"""

import argparse
import contextlib
import sys
import sysconfig
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from common import hardware

from transformers import pretrain
from transformers.pretraining.fill import fill


LANGUAGES = ("en", "de", "hu")
FLAGS: dict[str, Any] = {"max_steps": 2000, "per_device_train_batch_size": 16, "disable_tqdm": True, "eval_steps": 500}
BLANKS = (
    "class Stack:\n    def __init__(self, items):<extra_id_0>items = items\n",
    "def first(items):\n    if not items:<extra_id_0> None\n    return items[0]\n",
    "try:\n    import zlib\nexcept ImportError:<extra_id_0>lib = None\n",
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
                **FLAGS, **files, sampling_alpha=alpha, max_eval_samples=1500, output_dir=output / f"alpha-{alpha}"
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
        run = pretrain(**FLAGS, **code, max_eval_samples=500, output_dir=output / "code")
    print(
        f"Code: {run.metrics['eval_bits_per_byte']:.3f} bits per byte, context gain {run.metrics['eval_context_gain']:.2f}"
    )
    for text in BLANKS:
        print(fill(run.output_dir, text))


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
