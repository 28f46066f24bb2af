"""A task that a tiny model learns in a second, and runs to fine-tune."""

import contextlib
import json
import random
from pathlib import Path

import transformers
from tests.pretraining.pretrain_helper import FLAGS, Killed, PretrainCase, Watcher
from transformers import ByT5Tokenizer, T5Config, T5ForConditionalGeneration, set_seed


FILES = {f"{split}_file": f"{split}.jsonl" for split in ("train", "validation", "test")}
QUICK = FILES | {"max_steps": 2, "learning_rate": 0.02, "use_cpu": True, "disable_tqdm": True, "output_dir": "tuned"}


def make_rows(count, seed=0):
    """The class is the letter that the input is made of."""
    rng = random.Random(seed)
    letters = [rng.choice("ab") for _ in range(count)]
    return [{"input": f"{each * 4} {''.join(rng.choices('cdefgh', k=6))}", "target": each} for each in letters]


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


class Trainings(Watcher):
    """Notes each training's rate and seed, and the first one's weights. It kills the `kill_in`th at `kill_at`."""

    def __init__(self, kill_in=None, kill_at=None):
        super().__init__()
        self.kill_in, self.step_to_kill, self.begun = kill_in, kill_at, []

    def on_train_begin(self, args, state, control, model, **kwargs):
        if not self.begun:
            self.model, self.first_weights = model, {name: each.clone() for name, each in model.state_dict().items()}
        self.begun.append((args.learning_rate, args.seed))
        self.kill_at = self.step_to_kill if len(self.begun) == self.kill_in else None


class FinetuneCase(PretrainCase):
    def setUp(self):
        super().setUp()
        for seed, (split, count) in enumerate({"train": 24, "validation": 6, "test": 8}.items()):
            write_rows(f"{split}.jsonl", make_rows(count, seed))
        set_seed(0)
        sizes = {"vocab_size": 384, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_heads": 2, "num_layers": 1}
        T5ForConditionalGeneration(T5Config(**sizes, dropout_rate=0.1)).save_pretrained("base")
        ByT5Tokenizer().save_pretrained("base")

    def pretrain(self, *args, **flags):
        return transformers.pretrain(*args, **FLAGS | {"max_steps": 2, "save_strategy": "no"} | flags)

    def finetune(self, model="base", kill_in=None, kill_at=None, **flags):
        """`self.seen` then tells what was trained."""
        self.seen = Trainings(kill_in, kill_at)
        with self.assertRaises(Killed) if kill_in else contextlib.nullcontext():
            return transformers.finetune(model, callbacks=[self.seen], **QUICK | flags)
