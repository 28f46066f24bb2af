"""
Stores small runs of a released commit, for test_stored_runs.py. Each is made by that commit's own example script.

    python tests/fork/stored_runs/record.py CHECKOUT    # with that checkout installed

In the archive, `NAME/` is a run as a kill after its first checkpoint leaves it, and `finished/NAME/` is how it ended.
"""

import contextlib
import os
import random
import runpy
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch

import transformers
from transformers import trainer


HERE = Path(__file__).resolve().parent
COMMON = {
    "train_file": "corpus.txt",
    "cache_dir": "cache",
    "config_overrides": "vocab_size=150,d_model=8,d_kv=4,d_ff=8,num_heads=2,num_layers=1,dropout_rate=0.1",
    "max_seq_length": 32,
    "per_device_train_batch_size": 4,
    "max_steps": 8,
    "save_steps": 4,
    "save_total_limit": 1,
    "logging_steps": 1,
    "max_eval_samples": 4,
    "use_cpu": True,
}
STREAMED = {"streaming": True, "shuffle_buffer_size": 8}
MIXED = {"train_file": ["corpus.txt", "other.txt"], "source_weights": [2, 1]}
TRANSFORMED = {"transform": "loud:shout"}
TRAINERS_ORDER = {"data_order": "trainer"}
SHARDED = {"fsdp": True, "config_overrides": COMMON["config_overrides"].replace("rate=0.1", "rate=0.0")}
OPTIMIZERS = {"muon": {}, "adamw_rms": {"optim": "adamw_rms"}, "adafactor": {"adafactor": True, "learning_rate": 0.02}}


def under_each_optimizer(**runs):
    return {f"{name}-{optim}": flags | own for name, flags in runs.items() for optim, own in OPTIMIZERS.items()}


RUNS = {
    # This commit had no mixtures and no transforms, and could not shard Adafactor.
    "f921d57": {
        **under_each_optimizer(packed={}, streamed=STREAMED),
        "sharded-muon": SHARDED,
        "sharded-adamw_rms": SHARDED | OPTIMIZERS["adamw_rms"],
        # It read these flags otherwise than later commits do.
        "seed-0": STREAMED | {"data_seed": 0},
        "overwriting": STREAMED | {"overwrite_output_dir": True},
        "no-text": {"train_file": None},
    },
    "23336f7": {
        **under_each_optimizer(packed={}, streamed=STREAMED, sharded=SHARDED | {"total_batch_size": 8}),
        "mixed": MIXED,
        "streamed-mixed": STREAMED | MIXED,
        "transformed": TRANSFORMED,
        "streamed-transformed": STREAMED | TRANSFORMED,
        "trainer-packed": TRAINERS_ORDER,
        "trainer-streamed": TRAINERS_ORDER | STREAMED,
        "trainer-streamed-mixed": TRAINERS_ORDER | STREAMED | MIXED,
        "trainer-streamed-transformed": TRAINERS_ORDER | STREAMED | TRANSFORMED,
        "trainer-streamed-mixed-transformed": TRAINERS_ORDER | STREAMED | MIXED | TRANSFORMED,
        # Half of `valid.txt` is in the corpus too.
        "repeats": {"validation_file": "valid.txt"},
        "streamed-repeats": STREAMED | {"validation_file": "valid.txt"},
        "streamed-bytes": STREAMED | {"tokenizer_name": "bytes", "max_seq_length": 320},
    },
}


def archive_of(commit):
    return HERE / f"{commit}.tar.xz"


def flags_of(commit, name):
    flags = COMMON | RUNS[commit][name] | {"output_dir": name}
    return {flag: value for flag, value in flags.items() if value is not None}


def as_command_line(flags):
    values = {flag: each if isinstance(each, list) else [] if each is True else [each] for flag, each in flags.items()}
    return [str(word) for flag in flags for word in (f"--{flag}", *values[flag])]


def fixed_language_reference():
    """A run that names no text trains on Python's language reference, which changes with Python's version."""
    paragraphs = Path("corpus.txt").read_text(encoding="utf-8").replace("\n", "\n\n")
    return patch.dict("pydoc_data.topics.topics", {"all": paragraphs}, clear=True)


class CopyAfterFirstCheckpoint(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == COMMON["save_steps"]:
            if args.world_size > 1:
                torch.distributed.barrier()
            if args.process_index == 0:
                shutil.copytree(args.output_dir, Path("killed", Path(args.output_dir).name))


def write_inputs():
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefgh", k=rng.randint(2, 5))) for _ in range(60)]
    lines = [" ".join(rng.choices(words, k=12)) + "\n" for _ in range(430)]
    for name, part in {"corpus": lines[:300], "valid": lines[270:330], "other": lines[330:]}.items():
        Path(f"{name}.txt").write_text("".join(part), encoding="utf-8")
    Path("loud.py").write_text("def shout(text):\n    return text.upper()\n", encoding="utf-8")
    transformers.ByT5Tokenizer().save_pretrained("bytes")


def train(checkout, commit, name):
    script = f"{checkout}/examples/pytorch/run_t5_mlm.py"
    with (
        patch.object(sys, "argv", [script, *as_command_line(flags_of(commit, name))]),
        patch.object(trainer, "DEFAULT_CALLBACKS", [*trainer.DEFAULT_CALLBACKS, CopyAfterFirstCheckpoint]),
        fixed_language_reference(),
    ):
        runpy.run_path(script, run_name="__main__")


def record(checkout):
    commit = subprocess.check_output(["git", "-C", checkout, "rev-parse", "HEAD"], text=True)[:7]
    write_inputs()
    Path("finished").mkdir()
    for name, flags in RUNS[commit].items():
        if flags.get("fsdp"):
            torchrun = "-m torch.distributed.run --standalone --local_addr 127.0.0.1 --nproc_per_node 2".split()
            subprocess.run([sys.executable, *torchrun, HERE / "record.py", checkout, commit, name], check=True)
        else:
            train(checkout, commit, name)
        finished = Path(shutil.move(name, "finished"))
        shutil.move(f"killed/{name}", name)
        (finished / "loss.png").unlink()
        if name != "packed-muon":
            shutil.rmtree(finished / "checkpoint-8")
    with tarfile.open(archive_of(commit), "w:xz", preset=9) as archive:
        for name in ("corpus.txt", "valid.txt", "other.txt", "loud.py", "bytes", "finished", *RUNS[commit]):
            archive.add(name)


if __name__ == "__main__":
    if "RANK" in os.environ:
        train(*sys.argv[1:])
    else:
        checkout = os.path.abspath(sys.argv[1])
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            record(checkout)
