"""
Reuse t5-small's tokenizer or train one, and must fine-tuning keep it? Small runs of the example, in bits per byte.

    python benchmark/t5_tokenizer_choice.py wikitext-2/test.txt wikitext-2/valid.txt --output_dir tokenizer-choice

Runs that are already in the output folder are not repeated, and an interrupted one is resumed.
"""

import argparse
import contextlib
import json
import runpy
import sys
from pathlib import Path

from common import ROOT, hardware

from transformers import AutoTokenizer, CorpusArguments, load_text_corpus, measure_tokenizer_fit, train_t5_tokenizer


T5_SMALL = "google-t5/t5-small"
# Name: (weights to start from, tokenizer, corpus, steps). Weights of `None` are those of a new tiny T5.
RUNS = {
    "reused": (None, T5_SMALL, "wikitext", 300),
    "trained-7000": (None, "wikitext-7000", "wikitext", 300),
    "trained-2000": (None, "wikitext-2000", "wikitext", 300),
    "kept": ("trained-2000", "wikitext-2000", "python", 50),
    "swapped": ("trained-2000", "python-2000", "python", 50),
    "from-scratch": (None, "python-2000", "python", 50),
    "t5-small-kept": (T5_SMALL, T5_SMALL, "wikitext", 0),
    "t5-small-swapped": (T5_SMALL, "wikitext-7000", "wikitext", 0),
    "t5-small-kept-tuned": (T5_SMALL, T5_SMALL, "wikitext", 20),
    "t5-small-swapped-tuned": (T5_SMALL, "wikitext-7000", "wikitext", 20),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train_file")
    parser.add_argument("validation_file")
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    args = parser.parse_args()
    corpora = {
        "wikitext": {"train_file": args.train_file, "validation_file": args.validation_file},
        "python": {"validation_split_percentage": 20, "hold_out": "head", "demonstration": "reference"},
    }

    def locate(name: str) -> str:
        return name if name == T5_SMALL else str(args.output_dir / name)

    print(
        "| Run | Tokenizer | Tokens per word | Unknown | Loss per token | Bits per byte |\n|---|---|---|---|---|---|"
    )
    for name in args.runs:
        weights, tokenizer, source, steps = RUNS[name]
        corpus = load_text_corpus(CorpusArguments(**corpora[source]))
        if tokenizer != T5_SMALL and not Path(locate(tokenizer)).exists():
            train_t5_tokenizer(corpus.train, int(tokenizer.split("-")[1])).save_pretrained(locate(tokenizer))

        results = args.output_dir / name / "eval_results.json"
        if not results.exists():
            flags = {
                **corpora[source],
                **({"model_name_or_path": locate(weights)} if weights else {}),
                **({"do_train": True, "max_steps": steps} if steps else {}),
                "do_eval": True,
                "init": "stock",
                "tokenizer_name": locate(tokenizer),
                "output_dir": locate(name),
                "max_seq_length": 64,
                "max_eval_samples": 512,
                "per_device_train_batch_size": 16,
                "per_device_eval_batch_size": 32,
                "save_steps": 50,
                "save_total_limit": 1,
            }
            if weights == T5_SMALL:
                flags |= {"max_eval_samples": 64, "per_device_train_batch_size": 8, "learning_rate": 0.005}
            sys.argv[1:] = [f"--{flag}={value}" for flag, value in flags.items()]
            with contextlib.redirect_stdout(sys.stderr):
                runpy.run_path(str(ROOT / "examples" / "pytorch" / "run_t5_mlm.py"), run_name="__main__")

        metrics = json.loads(results.read_text(encoding="utf-8"))
        fit = measure_tokenizer_fit(AutoTokenizer.from_pretrained(locate(tokenizer)), corpus.validation)
        print(
            f"| {name} | {tokenizer} | {fit.tokens_per_word:.2f} | {fit.unknown_share:.2%} | {metrics['eval_loss']:.2f} "
            f"| {metrics['eval_bits_per_byte']:.2f} |",
            flush=True,
        )
    print(hardware())


if __name__ == "__main__":
    main()
