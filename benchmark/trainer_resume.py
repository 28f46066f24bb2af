"""
Stock beside the fork: the time from `train(resume_from_checkpoint=...)` to the end of the first new step, and the
speed of ordinary training. Each side is one process, so neither time includes Python's imports.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from common import hardware, stock_env


BATCH_SIZE = 10


def train(model: Any, dataset: Any, collator: Any = None, resume: str | None = None, **args: Any) -> list[float]:
    """The seconds from the call of `train` to the end of each step. Stops after one step if it resumes."""
    from transformers import Trainer, TrainerCallback, TrainingArguments

    ends, saves = [], args.pop("save_at", ())

    class Clock(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            ends.append(time.perf_counter() - start)
            control.should_save = state.global_step in saves
            control.should_training_stop |= resume is not None

    quiet: dict[str, Any] = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "logging_strategy": "no"}
    trainer = Trainer(model, TrainingArguments(**quiet, **args), collator, dataset, callbacks=[Clock()])
    start = time.perf_counter()
    trainer.train(resume_from_checkpoint=resume)
    return ends


def time_resumes(folder: str, stops: list[int], map_first: bool, repeats: int) -> dict[int, float]:
    import torch
    from datasets import IterableDataset

    class Bag(torch.nn.EmbeddingBag):
        def forward(self, input_ids: torch.Tensor) -> Any:  # type: ignore[override]
            return {"loss": super().forward(input_ids).square().mean()}

    def stream(delay: float) -> Any:
        def transform(row: dict[str, str]) -> dict[str, list[int]]:
            if delay:
                time.sleep(delay)
            return {"input_ids": list(row["text"].encode())}

        rows = IterableDataset.from_text(files)
        return rows.map(transform).shuffle(seed=0) if map_first else rows.shuffle(seed=0).map(transform)

    files = [str(Path(folder, f"{shard}.txt")) for shard in range(8)]
    for shard, file in enumerate(files):
        Path(file).write_text("".join(f"shard {shard} row {row:052}\n" for row in range(15_000)))
    steps = {rows: rows // BATCH_SIZE for rows in stops}
    args: dict[str, Any] = {
        "output_dir": folder,
        "per_device_train_batch_size": BATCH_SIZE,
        "max_steps": max(steps.values()) + 1,
    }
    train(Bag(256, 8), stream(0), save_at=steps.values(), **args)
    return {
        rows: statistics.median(
            train(Bag(256, 8), stream(0.005), resume=f"{folder}/checkpoint-{step}", **args)[0] for _ in range(repeats)
        )
        for rows, step in steps.items()
    }


def time_steps(folder: str, streaming: bool, steps: int) -> list[float]:
    """Seconds for each step of a two-layer BERT, which is small enough to show any overhead."""
    from datasets import Dataset

    from transformers import BertConfig, BertForMaskedLM, BertTokenizer, DataCollatorForLanguageModeling

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *map(str, range(995))]
    collator = DataCollatorForLanguageModeling(BertTokenizer(vocab={word: i for i, word in enumerate(words)}))
    rows = Dataset.from_dict({"input_ids": [[5 + (row + i) % 995 for i in range(64)] for row in range(2000)]})
    if streaming:
        rows = rows.to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=200).map(dict)
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = BertForMaskedLM(BertConfig(vocab_size=len(words), **sizes))
    ends = train(model, rows, collator, output_dir=folder, per_device_train_batch_size=16, max_steps=steps + 1)
    return [later - earlier for earlier, later in zip(ends, ends[1:])]


def serve() -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        task, arguments = json.loads(line)
        with tempfile.TemporaryDirectory() as folder:
            result = {"resumes": time_resumes, "steps": time_steps}[task](folder, *arguments)  # type: ignore[operator]
        print(json.dumps(result), file=answers, flush=True)


class Side:
    def __init__(self, env: dict[str, str] | None) -> None:
        command = [sys.executable, __file__, "--serve"]
        self.process = subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def ask(self, task: str, *arguments: Any) -> Any:
        assert self.process.stdin and self.process.stdout
        print(json.dumps([task, arguments]), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="*", default=[1_000, 10_000, 100_000], help="where runs stop")
    parser.add_argument("--stock_up_to", type=int, default=10_000, help="stock is left out of later stops")
    parser.add_argument("--rounds", type=int, default=12, help="turns that each side takes at ordinary training")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve()

    sides = {"stock": Side(stock_env()), "fork": Side(None)}
    print(hardware())
    if early := [rows for rows in args.rows if rows <= args.stock_up_to]:
        columns = [
            sides["stock"].ask("resumes", early, False, 1),
            sides["fork"].ask("resumes", args.rows, False, 3),
            sides["fork"].ask("resumes", args.rows, True, 3),
        ]
        print("| Rows trained | Stock | Fork | Fork, `map` before `shuffle` |\n|---|---|---|---|")
        for rows in args.rows:
            cells = (f"{column[str(rows)]:.2f} s" if str(rows) in column else "" for column in columns)
            print(f"| {rows:,} | {' | '.join(cells)} |", flush=True)
    print("\n| Median step | Stock | Fork | Change |\n|---|---|---|---|")
    for name, streaming in [("Map-style", False), ("Stream", True)]:
        steps: dict[str, list[float]] = {side: [] for side in sides}
        for turn in range(args.rounds):
            for side in sorted(sides, reverse=turn % 2 == 1):
                steps[side] += sides[side].ask("steps", streaming, 15)
        stock, fork = (1000 * statistics.median(steps[side]) for side in sides)
        print(f"| {name} | {stock:.1f} ms | {fork:.1f} ms | {fork / stock - 1:+.1%} |", flush=True)
    for each in sides.values():
        each.process.communicate()


if __name__ == "__main__":
    main()
