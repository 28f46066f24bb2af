"""
What people write for stock's Trainer. As a script, this runs each one fresh and resumed, and saves what it trained on.

A row's first number says which row it is.
"""

import json
import math
import os
import random
import sys
from itertools import count, islice
from pathlib import Path

import numpy as np
import torch
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, Sampler, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.trainer.resume_helper import PlainStream, Rows, StatefulStream, checkpoint, noisy_stack, train
from tests.trainer.resume_streams_helper import add_noise, add_one, tabled
from transformers import Trainer, TrainerCallback, set_seed


RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
SIZE, STEPS = 24 * WORLD, 16
# In the first epoch, at its end, and in the second.
STOPS = (3, 8, 11)
OWN_SHARE = {"accelerator_config": {"dispatch_batches": False}}
NO_SKIP = {"ignore_data_skip": True}


class Endless(IterableDataset):
    def __init__(self, draw=None, seed=0):
        self.draw, self.rng = draw, random.Random(seed)

    def __iter__(self):
        return ({"input_ids": [self.draw() if self.draw else self.rng.randrange(10**9)]} for _ in count())


class ShufflesThenSplits(IterableDataset):
    """Needs the same order in every rank and worker."""

    def __init__(self, rng=random):
        self.rng = rng

    def __iter__(self):
        order, worker = self.rng.sample(range(SIZE), SIZE)[RANK::WORLD], get_worker_info()
        return ({"input_ids": [row]} for row in (order[worker.id :: worker.num_workers] if worker else order))


class SeededEachEpoch(Endless):
    def set_epoch(self, epoch):
        self.rng.seed(100 * RANK + epoch)

    def __iter__(self):
        return islice(super().__iter__(), 24)


class SavesItsGenerator(Endless):
    def state_dict(self):
        return self.rng.getstate()

    def load_state_dict(self, state):
        self.rng.setstate(state)


class HoldsAStream(IterableDataset):
    def __init__(self):
        self.stream = tabled(1, 400).shuffle(seed=0, buffer_size=4)

    def __iter__(self):
        yield from self.stream

    def state_dict(self):
        return self.stream.state_dict()

    def load_state_dict(self, state):
        self.stream.load_state_dict(state)


class Permutations(Sampler):
    def __init__(self, rng):
        self.rng = rng

    def __len__(self):
        return SIZE

    def __iter__(self):
        return iter(self.rng.permutation(SIZE).tolist())


def own_loader(kind=DataLoader, prepare=False, before=None, **options):
    class OwnLoader(Trainer):
        def get_train_dataloader(self):
            if before:
                before(self)
            loader = kind(self.train_dataset, 3, collate_fn=self.data_collator, **options)
            return self.accelerator.prepare(loader) if prepare else loader

    return OwnLoader


def own_sampler(sampler):
    return type("OwnSampler", (Trainer,), {"_get_train_sampler": lambda self, dataset=None: sampler})


def seed_per_rank(trainer):
    set_seed(7 + RANK)


def make_stateful(trainer):
    trainer.accelerator.dataloader_config.use_stateful_dataloader = True


def seed_own_generator(worker):
    get_worker_info().dataset.rng.seed(10 * RANK + worker)


def replace_own_generator(worker):
    get_worker_info().dataset.rng = random.Random(10 * RANK + worker)


class Saves(TrainerCallback):
    """Keeps a dataset's or a loader's state in `states`, which stands for a file in each checkpoint."""

    def __init__(self, states, restores=False, of_loader=False):
        self.states, self.restores, self.of_loader = states, restores, of_loader

    def holder(self, loader):
        return loader if self.of_loader else loader.dataset

    def on_step_end(self, args, state, control, train_dataloader, **kwargs):
        if args.save_strategy != "no":
            self.states[state.global_step] = self.holder(train_dataloader).state_dict()

    def on_train_begin(self, args, state, control, train_dataloader, **kwargs):
        if self.restores and state.global_step:
            self.holder(train_dataloader).load_state_dict(self.states[state.global_step])


class SetsTheEpoch(TrainerCallback):
    def on_epoch_begin(self, args, state, control, train_dataloader, **kwargs):
        train_dataloader.dataset.set_epoch(math.ceil(state.epoch))


class SeedsAtTheStart(TrainerCallback):
    def on_train_begin(self, args, state, control, train_dataloader, **kwargs):
        train_dataloader.dataset.rng.seed(100 * RANK + state.global_step)


def restores_in_hook(states):
    class Hooked(own_loader()):
        def get_resumed_dataloader(self, dataloader, num_batches):
            dataloader.dataset.load_state_dict(states[self.state.global_step])
            return dataloader

    return Hooked


class SkipsByReading(own_loader()):
    def get_resumed_dataloader(self, dataloader, num_batches):
        return islice(dataloader, num_batches, None)


class Delegates(Trainer):
    def get_resumed_dataloader(self, dataloader, num_batches):
        return super().get_resumed_dataloader(dataloader, num_batches)


class TrainsTwice(own_loader(before=lambda trainer: trainer.state.global_step or seed_per_rank(trainer))):
    def train(self, resume_from_checkpoint=None):
        if resume_from_checkpoint is None:
            super().train()
        return super().train(resume_from_checkpoint)


def in_rounds(kind=Trainer, anew=False, between=None):
    """Trains three times: on one Trainer, or on a new one each round. A resume goes on with the last round."""

    class Rounds(kind):
        def train(self, resume_from_checkpoint=None):
            for index in range(0 if resume_from_checkpoint else 2):
                (kind(self.model, self.args, self.data_collator, self.train_dataset) if anew else super()).train()
                if anew:
                    set_seed(self.args.seed)  # As the last round's Trainer would, had it been made now.
                if between:
                    between(index)
            return super().train(resume_from_checkpoint)

    return Rounds


class Drawn(Rows):
    def __init__(self, draw):
        super().__init__(SIZE)
        self.draw = draw

    def __getitem__(self, index):
        return {"input_ids": [self.draw()]}


class DrawsWithASeed:
    """A collator that makes its generator when it first needs it, as the library's do."""

    def __init__(self):
        self.seed, self.generator = 3, None

    def __call__(self, rows):
        self.generator = self.generator or random.Random(self.seed)
        return {"input_ids": torch.tensor([[self.generator.randrange(10**9)] for _ in rows])}


class Finite(Endless):
    def __iter__(self):
        return islice(super().__iter__(), SIZE)


def drawn_stream(draw):
    return tabled(2, SIZE // 2).map(lambda row: {"input_ids": [draw()]})


def drawing_collator(draw):
    return lambda rows: {"input_ids": torch.tensor([[draw()] for _ in rows])}


def script(dataset, trainer_class=Trainer, **more):
    return {"dataset": dataset, "trainer_class": trainer_class, **more}


def my_share(size=400):
    return split_dataset_by_node(tabled(2, size), RANK, WORLD)


def in_workers(function, workers=2):
    return own_loader(num_workers=workers, worker_init_fn=function)


def from_torch():
    return int(torch.randint(10**9, ()))


def from_random():
    return random.randrange(10**9)


def from_numpy():
    return int(np.random.randint(10**9))


def from_own():
    generator = np.random.default_rng(RANK)
    return lambda: int(generator.integers(10**9))


ONE_WORKER = {"dataloader_num_workers": 1}
# Each round must get new draws.
ROUNDS = {
    "rounds_of_rows": lambda _: script(Drawn(from_random), in_rounds()),
    "rounds_of_rows_with_own_generator": lambda _: script(Drawn(from_own()), in_rounds(anew=True)),
    "rounds_of_rows_in_a_worker": lambda _: script(Drawn(from_numpy), in_rounds(), **ONE_WORKER),
    "rounds_seeded_by_the_script": lambda _: script(Drawn(from_torch), in_rounds(anew=True, between=set_seed)),
    "rounds_of_a_collator": lambda _: script(Rows(SIZE), in_rounds(), collator=drawing_collator(from_numpy)),
    "rounds_of_a_seeded_collator": lambda _: script(Rows(SIZE), in_rounds(anew=True), collator=DrawsWithASeed()),
    "rounds_of_a_stream": lambda _: script(drawn_stream(from_random), in_rounds()),
    "rounds_of_a_stream_with_own_generator": lambda _: script(drawn_stream(from_own()), in_rounds(anew=True)),
    "rounds_of_a_stream_in_a_worker": lambda _: script(drawn_stream(from_random), in_rounds(), **ONE_WORKER),
    "rounds_of_a_shared_iterable": lambda _: script(Finite(from_random), in_rounds(), **OWN_SHARE),
    "rounds_of_an_iterable_in_a_worker": lambda _: script(Finite(from_random), in_rounds(in_workers(None, 1))),
}
# Each takes a dict that lasts from the fresh run to its resumes.
SCRIPTS = {
    **ROUNDS,
    "default": lambda _: script(Rows(SIZE)),
    "noisy_collator": lambda _: script(Rows(SIZE), collator=noisy_stack),
    "sampler_with_torch_generator": lambda _: script(
        Rows(SIZE), own_sampler(RandomSampler(range(SIZE), generator=torch.Generator().manual_seed(3)))
    ),
    "sampler_with_numpy_generator": lambda _: script(Rows(SIZE), own_sampler(Permutations(np.random.default_rng(3)))),
    "sampler_with_global_generator": lambda _: script(Rows(SIZE), own_sampler(Permutations(np.random))),
    "sampler_seeded_per_rank": lambda _: script(
        Rows(SIZE), own_loader(sampler=Permutations(np.random.default_rng(RANK)))
    ),
    "distributed_sampler": lambda _: script(
        Rows(SIZE), own_loader(sampler=DistributedSampler(range(SIZE), WORLD, RANK))
    ),
    "plain_iterable": lambda _: script(PlainStream(SIZE)),
    "plain_iterable_shared": lambda _: script(PlainStream(SIZE), **OWN_SHARE),
    "stream": lambda _: script(tabled(2, SIZE // 2).map(add_one).shuffle(seed=0, buffer_size=8)),
    "noisy_stream": lambda _: script(my_share(SIZE // 2).map(add_noise), own_loader()),
    "random_seeded_per_rank": lambda _: script(Endless(from_random), own_loader(before=seed_per_rank)),
    "torch_seeded_per_rank": lambda _: script(Endless(from_torch), own_loader(before=seed_per_rank)),
    "globals_seeded_per_worker": lambda _: script(
        Endless(from_torch), in_workers(lambda worker: set_seed(10 * RANK + worker))
    ),
    "own_generator_per_rank": lambda _: script(Endless(seed=RANK), own_loader()),
    "own_generator_seeded_in_worker": lambda _: script(Endless(), in_workers(seed_own_generator)),
    "own_generator_replaced_in_worker": lambda _: script(Endless(), in_workers(replace_own_generator)),
    "own_generator_seeded_in_set_epoch": lambda _: script(SeededEachEpoch(), own_loader(), callbacks=[SetsTheEpoch()]),
    "same_order_on_all_ranks": lambda _: script(ShufflesThenSplits(), own_loader()),
    "same_order_in_all_workers": lambda _: script(ShufflesThenSplits(), in_workers(lambda _: random.seed(5))),
    "same_order_while_torch_differs": lambda _: script(
        ShufflesThenSplits(), own_loader(before=lambda _: torch.manual_seed(RANK))
    ),
    "second_call_of_train": lambda _: script(Endless(from_random), TrainsTwice),
    "no_skip_with_global_generator": lambda _: script(Endless(from_random), **NO_SKIP),
    "no_skip_with_a_new_seed": lambda _: script(Endless(), own_loader(), callbacks=[SeedsAtTheStart()], **NO_SKIP),
    "callback_restores_stream": lambda kept: script(
        my_share(), own_loader(), callbacks=[Saves(kept, restores=True)], **NO_SKIP
    ),
    "callback_restores_inner_stream": lambda kept: script(
        HoldsAStream(), own_loader(), callbacks=[Saves(kept, restores=True)], **NO_SKIP
    ),
    "callback_restores_generator": lambda kept: script(
        SavesItsGenerator(seed=RANK), own_loader(), callbacks=[Saves(kept, restores=True)], **NO_SKIP
    ),
    "callback_restores_loader": lambda kept: script(
        my_share(), own_loader(StatefulDataLoader), callbacks=[Saves(kept, True, of_loader=True)], **NO_SKIP
    ),
    "hook_restores_stream": lambda kept: script(my_share(), restores_in_hook(kept), callbacks=[Saves(kept)]),
    "hook_skips_by_reading": lambda _: script(ShufflesThenSplits(), SkipsByReading),
    "hook_delegates": lambda _: script(StatefulStream(SIZE), Delegates),
    "stateful_loader": lambda _: script(my_share(SIZE // 2), own_loader(StatefulDataLoader)),
    "stateful_loader_over_a_buffer": lambda _: script(
        my_share().shuffle(seed=0, buffer_size=8), own_loader(StatefulDataLoader)
    ),
    "stateful_loader_shuffled": lambda _: script(Rows(), own_loader(StatefulDataLoader, shuffle=True)),
    "prepared_stateful_stream": lambda _: script(tabled(2, SIZE // 2), own_loader(prepare=True, before=make_stateful)),
    "prepared_stateful_rows": lambda _: script(Rows(SIZE), own_loader(prepare=True, before=make_stateful)),
}


class SavesAtTheStops(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_save = state.global_step in STOPS


def run(folder, make):
    kept = {}
    first = make(kept)
    fresh = train(folder, **first | {"callbacks": [*first.get("callbacks", ()), SavesAtTheStops()]}, max_steps=STEPS)
    runs = [{"batches": fresh.batches, "weights": fresh.weights}]
    for step in STOPS:
        if WORLD > 1:
            torch.distributed.barrier()
        resumed = train(folder, **make(kept), resume=checkpoint(folder, step), max_steps=STEPS, save_strategy="no")
        trained = fresh.batches[: fresh.batches_by_step[step]]
        runs.append({"batches": trained + resumed.batches, "weights": resumed.weights})
    return runs


if __name__ == "__main__":
    results = {name: run(f"{sys.argv[1]}/{name}", make) for name, make in SCRIPTS.items()}
    Path(sys.argv[1], f"{RANK}.json").write_text(json.dumps(results))
    if WORLD > 1:
        torch.distributed.destroy_process_group()
