"""
What each rank holds and does on 1, 2 and 4 ranks, and how many tokens a second one loader supplies.

    python benchmark/scale.py TRAIN_FILE VALIDATION_FILE

The text is streamed from one gzip file, which cannot be split. The baseline is `--data_order trainer`.
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from common import hardware

from transformers import Trainer, TrainerCallback, optimization_muon, pretrain
from transformers.data.corpus.tokenizing import DocumentEncoder
from transformers.pretraining.stages import Stages


STEPS, ROWS, LENGTH, RAW_LENGTH = 60, 32, 64, 70
MODEL = "vocab_size=4000,d_model=256,d_ff=512,num_layers=4,feed_forward_proj=gated-gelu,tie_word_embeddings=False"
SHARED = {"streaming": True, "use_cpu": True, "do_eval": False, "max_eval_samples": 8, "disable_tqdm": True}


def _held(tensors: Any) -> int:
    tensors = [each for each in tensors if isinstance(each, torch.Tensor)]
    return sum((each.to_local() if hasattr(each, "to_local") else each).nbytes for each in tensors)


def measure_rank(flags: dict[str, Any]) -> None:
    """Runs under torchrun, and leaves this rank's counts in the run's folder."""
    counts: Counter[str] = Counter()
    encode, orthogonalize = DocumentEncoder.__call__, optimization_muon.orthogonalize

    def counting_encode(encoder: DocumentEncoder, documents: list[str]) -> Any:
        counts["tokens"] += len(ids := encode(encoder, documents))
        return ids

    def counting_orthogonalize(matrices: torch.Tensor, steps: int) -> torch.Tensor:
        counts["matrices"] += len(matrices)
        return orthogonalize(matrices, steps)

    class Measure(TrainerCallback):
        def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
            counts.clear()

        def on_train_end(self, *args: Any, **kwargs: Any) -> None:
            counts["model"] = _held(kwargs["model"].parameters())
            counts["optimizer"] = _held(
                each for state in kwargs["optimizer"].state.values() for each in state.values()
            )

    with (
        patch.object(DocumentEncoder, "__call__", counting_encode),
        patch.object(optimization_muon, "orthogonalize", counting_orthogonalize),
    ):
        run = pretrain(**flags, callbacks=[Measure()])
    Path(run.output_dir, f"counts_{os.environ['RANK']}.json").write_text(json.dumps(counts))


def measure_ranks(flags: dict[str, Any]) -> None:
    print("| Ranks | Mode | Rows tokenized | Model, MB | Optimizer, MB | Matrices a step |\n|---|---|---|---|---|---|")
    modes: dict[str, Any] = {
        "DDP, `--data_order trainer`": {"data_order": "trainer"},
        "DDP": {},
        "FSDP2": {"fsdp": True},
    }
    flags = flags | {"config_overrides": MODEL, "max_seq_length": LENGTH, "max_steps": STEPS, "total_batch_size": ROWS}
    for ranks, mode in [(1, "DDP"), *((ranks, mode) for mode in modes for ranks in (2, 4))]:
        with tempfile.TemporaryDirectory() as folder:
            own = json.dumps(flags | modes[mode] | {"output_dir": folder})
            launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"]
            subprocess.run([*launch, __file__, "--rank", own], check=True, capture_output=True)
            counts = [Counter(json.loads(path.read_bytes())) for path in Path(folder).glob("counts_*")]
        units = {
            "tokens": (RAW_LENGTH, ",.0f"),
            "model": (1e6, ".1f"),
            "optimizer": (1e6, ".1f"),
            "matrices": (STEPS, ".0f"),
        }
        cells = [
            " to ".join(dict.fromkeys(format(pick(each[name] for each in counts) / unit, form) for pick in (min, max)))
            for name, (unit, form) in units.items()
        ]
        print(f"| {ranks} | {mode if ranks > 1 else ''} | {' | '.join(cells)} |", flush=True)


def loader_speed(flags: dict[str, Any]) -> float:
    """Input tokens a second over 24 steps of 128 rows of 512, after 8 steps in which buffers fill."""
    speeds = []

    def time_loader(stages: Stages) -> None:
        trainer: Trainer = stages.trainer
        progress = trainer._new_data_position(trainer.get_train_dataloader())
        batches, tokens, start = progress.follow(iter(progress.begin_epoch(0))), 0, 0.0
        for step in range(32):
            if step == 8:
                tokens, start = 0, time.perf_counter()
            for batch in islice(batches, 4):
                tokens += int(
                    batch["attention_mask"].sum() if "attention_mask" in batch else batch["input_ids"].numel()
                )
            progress.end_step()
        speeds.append(tokens / (time.perf_counter() - start))
        raise InterruptedError

    flags = flags | {
        "max_seq_length": 512,
        "total_batch_size": 128,
        "per_device_train_batch_size": 32,
        "max_steps": 99,
    }
    with tempfile.TemporaryDirectory() as folder, patch.object(Stages, "train", time_loader):
        with patch("transformers.pretraining.report._is_first_process", bool), suppress(InterruptedError):
            pretrain(**flags, output_dir=folder)
    return speeds[0]


def measure_loaders(flags: dict[str, Any]) -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    print(
        "\n| Tokens a second on one core | Stream | With `--data_order trainer` | Table | With `--data_order trainer` |"
    )
    print("|---|---|---|---|---|")
    for objective in ("span", "ul2", "prefix_lm", "bart"):
        tokenizer = "facebook/bart-base" if objective == "bart" else "google-t5/t5-small"
        own = flags | {"objective": objective, "tokenizer_name": tokenizer}
        cases = [
            {"streaming": each, "data_order": order} for each in (True, False) for order in ("portable", "trainer")
        ]
        print(
            f"| `{objective}` | {' | '.join(f'{round(loader_speed(own | case), -3):,.0f}' for case in cases)} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train_file")
    parser.add_argument("validation_file")
    args = parser.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        # Enough copies that no measurement comes to the end of an epoch.
        text = Path(args.train_file).read_bytes()
        Path(folder, "train.txt.gz").write_bytes(gzip.compress(text * (20_000_000 // len(text) + 1), 6))
        flags = SHARED | {"train_file": f"{folder}/train.txt.gz", "validation_file": args.validation_file}
        measure_ranks(flags | {"cache_dir": folder})
        measure_loaders(flags | {"cache_dir": folder})


if __name__ == "__main__":
    measure_rank(json.loads(sys.argv[2])) if sys.argv[1:2] == ["--rank"] else main()
