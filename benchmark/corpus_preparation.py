"""
Time and memory of preparing and of streaming a corpus, beside `datasets.map` and the bare tokenizer on the same text.

    python benchmark/corpus_preparation.py wikitext-2/test.txt wikitext-2/valid.txt

The corpora are made by drawing lines from the given files. Each figure comes from a process of its own.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
from common import hardware


LENGTH = 568
BATCH = 1000
TASKS = {
    "backend": "Rust `encode_batch_fast` alone",
    "map": "`load_dataset` and `map` with the tokenizer",
    "prepare": "Read, tokenize, pack and cache",
    "stream": "Stream one epoch",
    "one-line": "Stream one epoch, no line breaks",
}


def write_corpus(lines: list[str], path: Path, megabytes: float, separator: str) -> None:
    rng = random.Random(0)
    with path.open("wb") as file:
        while file.tell() < megabytes * 1e6:
            file.write((rng.choice(lines) + separator).encode())


def watch_memory(peaks: list[int]) -> None:
    """Cache files that are mapped do not count, since the system takes their pages back when it needs them."""
    while True:
        memory = psutil.Process().memory_info()
        peaks[0] = max(peaks[0], memory.rss - getattr(memory, "shared", 0))
        time.sleep(0.05)


def measure(task: str, path: Path, tokenizer_name: str) -> dict[str, float]:
    from datasets import load_dataset

    from transformers import AutoTokenizer, CorpusArguments, load_text_corpus, pack_corpus

    tokenizer, peaks = AutoTokenizer.from_pretrained(tokenizer_name), [0]
    threading.Thread(target=watch_memory, args=[peaks], daemon=True).start()
    if task == "backend":
        # It gets its text in memory, and keeps nothing.
        lines = path.read_text(encoding="utf-8").splitlines()
        start = time.perf_counter()
        for index in range(0, len(lines), BATCH):
            tokenizer.backend_tokenizer.encode_batch_fast(lines[index : index + BATCH])
    elif task == "map":
        start = time.perf_counter()
        texts = load_dataset("text", data_files=str(path), cache_dir=str(path.parent), split="train")
        options = {"return_attention_mask": False, "verbose": False}
        texts.map(lambda rows: tokenizer(rows["text"], **options), batched=True, remove_columns=["text"])
    else:
        start = time.perf_counter()
        streaming = task != "prepare"
        args = CorpusArguments(train_file=[str(path)], streaming=streaming, max_eval_samples=64 if streaming else None)
        packed = pack_corpus(load_text_corpus(args, cache_dir=str(path.parent)), tokenizer, LENGTH, args)
        if streaming:
            for _ in packed.train:
                pass
    return {"seconds": time.perf_counter() - start, "peak_megabytes": peaks[0] / 1e6}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--tokenizer", default="google-t5/t5-small")
    parser.add_argument("--megabytes", nargs="+", type=float, default=[10, 100])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(measure(args.tasks[0], args.files[0], args.tokenizer)))
        return

    texts = [file.read_text(encoding="utf-8") for file in args.files]
    lines = [line.strip() for text in texts for line in text.splitlines() if line.strip()]
    print("| Task | MB | Seconds | MB/s | Peak memory, MB |\n|---|---|---|---|---|")
    for task in args.tasks:
        for megabytes in args.megabytes:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "corpus.txt")
                write_corpus(lines, path, megabytes, " " if task == "one-line" else "\n")
                command = [
                    sys.executable,
                    __file__,
                    str(path),
                    "--child",
                    "--tasks",
                    task,
                    "--tokenizer",
                    args.tokenizer,
                ]
                child = subprocess.run(command, capture_output=True, text=True)
            if child.returncode:
                raise SystemExit(child.stderr)
            seconds, peak = json.loads(child.stdout.splitlines()[-1]).values()
            print(
                f"| {TASKS[task]} | {megabytes:g} | {seconds:.1f} | {megabytes / seconds:.2f} | {peak:.0f} |",
                flush=True,
            )
    print(hardware())


if __name__ == "__main__":
    main()
