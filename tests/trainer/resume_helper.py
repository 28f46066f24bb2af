"""A tiny model and noisy data, to compare a resumed run with an unbroken one."""

import os
import random
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from logging import WARNING, Handler, getLogger
from unittest.mock import patch

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from transformers import (
    BertTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)
from transformers.trainer_callback import PrinterCallback


WORKERS = {"dataloader_num_workers": 2}
PERSISTENT = {**WORKERS, "dataloader_persistent_workers": True}
UNSEEDABLE = {"accelerator_config": {"use_seedable_sampler": False}}


class Toy(torch.nn.Module):
    """Remembers its batches. Its dropout makes the weights depend on the global generator as well."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = torch.nn.Embedding(101, 4), torch.nn.Linear(4, 1)
        self.seen = []

    def forward(self, input_ids, labels=None, attention_mask=None):
        if self.training:
            self.seen.append(input_ids.tolist())
        hidden = torch.nn.functional.dropout(self.embedding(input_ids % 101), 0.3, self.training)
        return {"loss": (self.head(hidden) - 1).square().mean()}


class _Marks(TrainerCallback):
    def __init__(self):
        self.batches_by_step = {}

    def on_step_end(self, args, state, control, model, **kwargs):
        self.batches_by_step[state.global_step] = len(model.seen)


@dataclass
class Run:
    batches: list
    batches_by_step: dict
    weights: list
    trainer: Trainer

    def after(self, step):
        return self.batches[self.batches_by_step[step] :]

    @property
    def rows(self):
        return [row[0] for batch in self.batches for row in batch]


def stack(rows):
    width = max(len(row["input_ids"]) for row in rows)
    return {
        "input_ids": torch.tensor(
            [[*map(int, row["input_ids"])] + [0] * (width - len(row["input_ids"])) for row in rows]
        )
    }


def draw():
    """One number from each global generator."""
    return [random.randrange(10**6), int(np.random.randint(10**6)), int(torch.randint(10**6, ()))]


def noisy_stack(rows):
    return stack([{"input_ids": [*row["input_ids"], *draw()]} for row in rows])


class OwnGenerators:
    """Adds noise from generators of its own, as a collator or through `transform`."""

    def __init__(self, seed=0):
        self.generators = {"torch": torch.Generator().manual_seed(seed), "numpy": np.random.default_rng(seed)}
        self.legacy, self.python = np.random.RandomState(seed), random.Random(seed)

    def draw(self):
        first = int(torch.randint(10**6, (), generator=self.generators["torch"]))
        return [
            first,
            int(self.generators["numpy"].integers(10**6)),
            self.legacy.randint(10**6),
            self.python.randrange(10**6),
        ]

    def transform(self, rows):
        return {"input_ids": [[*ids, *self.draw()] for ids in rows["input_ids"]]}

    def __call__(self, rows):
        return stack([{"input_ids": [*row["input_ids"], *self.draw()]} for row in rows])


def takes_generator(rows, generator):
    return stack([{"input_ids": [*row["input_ids"], generator.randrange(10**6)]} for row in rows])


class MakesGeneratorLate:
    def __init__(self):
        self.seed, self.generator = 7, None

    def __call__(self, rows):
        self.generator = self.generator or random.Random(self.seed)
        return takes_generator(rows, self.generator)


MODULE_GENERATOR = np.random.default_rng(1)


def reads_module_generator(rows):
    return stack([{"input_ids": [*row["input_ids"], MODULE_GENERATOR.integers(10**6)]} for row in rows])


def make_closure():
    integers = np.random.default_rng().integers
    return lambda rows: stack([{"input_ids": [*row["input_ids"], integers(10**6)]} for row in rows])


OWNING_COLLATORS = [
    ("attributes", lambda: OwnGenerators()),
    ("module_variable", lambda: reads_module_generator),
    ("partial", lambda: partial(takes_generator, generator=random.Random(2))),
    ("unseeded_closure", make_closure),
    ("made_on_first_use", lambda: MakesGeneratorLate()),
]


def mlm_data(seed):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghij"]
    tokenizer = BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    collator = DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5, seed=seed)
    return {"dataset": [{"input_ids": [5, 6, 7, 8] * 6}] * 9, "collator": collator}


class Rows(Dataset):
    """Row `i` starts with `i`."""

    def __init__(self, size=22, noisy=False, ragged=False):
        self.size, self.noisy, self.ragged, self.calls = size, noisy, ragged, 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index >= self.size:
            raise IndexError(index)
        self.calls += 1
        return {"input_ids": [index] + (draw() if self.noisy else []) + [1] * (index * 7 % 5 if self.ragged else 0)}


class PlainStream(IterableDataset):
    def __init__(self, size=22, noisy=False):
        self.rows, self.epoch = Rows(size, noisy), 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def share(self):
        """This worker's rows in this epoch. Worker 0 has fewer than the others, so it runs out first."""
        order = [(index + 5 * self.epoch) % len(self.rows) for index in range(len(self.rows))]
        if (worker := get_worker_info()) is None or worker.num_workers == 1:
            return order
        return order[:5] if worker.id == 0 else order[5:][worker.id - 1 :: worker.num_workers - 1]

    def __iter__(self):
        return (self.rows[index] for index in self.share())


class StatefulStream(PlainStream):
    """Counts its own passes, and shows the count in its rows."""

    position = passes = 0

    def __iter__(self):
        for index in self.share()[self.position :]:
            self.position += 1
            yield {"input_ids": [*self.rows[index]["input_ids"], self.passes]}
        self.position, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"position": self.position, "passes": self.passes}

    def load_state_dict(self, state):
        self.position, self.passes = state["position"], state["passes"]


def train(
    folder, dataset, collator=stack, resume=None, trainer_class=Trainer, callbacks=(), eval_dataset=None, **args
):
    """Trains a new `Toy`, and saves every step unless told otherwise. `resume` is a checkpoint's path, or `True`."""
    defaults = {"per_device_train_batch_size": 3, "save_steps": 1, "learning_rate": 0.05, "logging_strategy": "no"}
    quiet = {"use_cpu": True, "disable_tqdm": True, "dataloader_pin_memory": False, "report_to": []}
    args = TrainingArguments(str(folder), **{**defaults, **quiet, **args})
    set_seed(0)
    model, marks = Toy(), _Marks()
    trainer = trainer_class(model, args, collator, dataset, eval_dataset, callbacks=[marks, *callbacks])
    trainer.remove_callback(PrinterCallback)
    # Trainer collects garbage before it starts, which takes far longer than these runs.
    with patch("gc.collect"):
        trainer.train(resume_from_checkpoint=resume)
    return Run(model.seen, marks.batches_by_step, [each.tolist() for each in model.parameters()], trainer)


def checkpoint(folder, step):
    return os.path.join(folder, f"checkpoint-{step}")


@contextmanager
def warnings_logged():
    """Collects the library's warnings in a list, but for those that name a changed setting."""
    messages = []
    handler = Handler(WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    handler.addFilter(lambda record: record.name != "transformers.trainer_resume.state.run_settings")
    library = getLogger("transformers")
    library.addHandler(handler)
    try:
        yield messages
    finally:
        library.removeHandler(handler)


def resume_and_listen(folder, dataset, step, **args):
    """Resumes the run in `folder` from `step`. Returns the new run, and the text of its warnings."""
    with warnings_logged() as said:
        args = {"max_steps": 14, "save_strategy": "no", **args}
        run = train(folder, dataset, resume=checkpoint(folder, step), **args)
    return run, "\n".join(said)


def assert_resumes(folder, make, stops=None, replays=False, **args):
    """
    Trains on what `make()` returns, a dataset or the keyword arguments of `train`, then resumes on new objects from
    each step in `stops` (all, by default). Returns the unbroken run.
    """

    def run(name, **more):
        made = make()
        return train(
            os.path.join(folder, name), **(made if isinstance(made, dict) else {"dataset": made}), **args | more
        )

    unbroken = run("unbroken")
    for step in stops or list(unbroken.batches_by_step)[:-1]:
        with warnings_logged() as said:
            resumed = run("resumed", resume=checkpoint(os.path.join(folder, "unbroken"), step), save_strategy="no")
        assert resumed.batches == unbroken.after(step), f"the batches differ after step {step}"
        assert resumed.weights == unbroken.weights, f"the weights differ after step {step}"
        assert not [line for line in said if not (replays and line.startswith("Replaying"))], said
    return unbroken
