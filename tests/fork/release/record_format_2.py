"""
Stores runs whose records have format 2, for test_release_format_2.py.

    python tests/fork/release/record_format_2.py    # with commit 23336f7 installed
"""

import contextlib
import os
import random
import shutil
import tarfile
import tempfile
from pathlib import Path

import transformers


ARCHIVE = Path(__file__).resolve().with_name("runs_format_2.tar.xz")
COMMON = {
    "train_file": "corpus.txt",
    "cache_dir": "cache",
    "config_overrides": "vocab_size=150,d_model=8,d_kv=4,d_ff=8,num_heads=2,num_layers=1",
    "max_seq_length": 32,
    "per_device_train_batch_size": 4,
    "max_steps": 4,
    "save_steps": 2,
    "save_total_limit": 1,
    "max_eval_samples": 4,
    "use_cpu": True,
}
# Half of `valid.txt` is in the corpus too.
RUNS = {
    "transformed": {"transform": "loud:shout"},
    "repeats": {"validation_file": "valid.txt"},
    "streamed-repeats": {"validation_file": "valid.txt", "streaming": True},
    "streamed-bytes": {"tokenizer_name": "bytes", "max_seq_length": 320, "streaming": True},
}


def flags_of(name):
    return COMMON | RUNS[name] | {"output_dir": name}


class Stop(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == 3:
            raise KeyboardInterrupt


def record_runs():
    """Each run as a kill after its first checkpoint left it, and in `finished/` as it ends unbroken."""
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefgh", k=rng.randint(2, 5))) for _ in range(60)]
    lines = [" ".join(rng.choices(words, k=12)) + "\n" for _ in range(330)]
    Path("corpus.txt").write_text("".join(lines[:300]), encoding="utf-8")
    Path("valid.txt").write_text("".join(lines[270:]), encoding="utf-8")
    Path("loud.py").write_text("def shout(text):\n    return text.upper()\n", encoding="utf-8")
    transformers.ByT5Tokenizer().save_pretrained("bytes")
    Path("finished").mkdir()
    for name in RUNS:
        transformers.pretrain(**flags_of(name))
        shutil.move(name, "finished")
        shutil.rmtree(f"finished/{name}/checkpoint-4")
        os.remove(f"finished/{name}/loss.png")
        with contextlib.suppress(KeyboardInterrupt):
            transformers.pretrain(**flags_of(name), callbacks=[Stop()])
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for name in ("corpus.txt", "valid.txt", "loud.py", "bytes", "finished", *RUNS):
            archive.add(name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        record_runs()
