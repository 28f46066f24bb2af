"""Several calls of `train` in one script. `test_same_as_stock.py` compares the usual kinds with stock."""

import random

import pytest

from tests.fork.ordinary_scripts import Drawn, HoldsAStream, from_own, from_random, in_rounds
from tests.trainer.resume_helper import Rows, assert_resumes, mlm_data, train
from transformers import Trainer, TrainerCallback


def rows_by_round(run, rounds):
    size = len(run.rows) // rounds
    return [run.rows[start : start + size] for start in range(0, len(run.rows), size)]


def test_a_script_that_seeds_alike_gets_the_same_draws_again(tmp_path):
    kind = in_rounds(between=lambda _: random.seed(1))
    first, second, third = rows_by_round(train(tmp_path, Drawn(from_random), trainer_class=kind, max_steps=2), 3)
    assert first != second == third


def test_another_seed_gives_other_draws_under_one_data_seed(tmp_path):
    runs = [train(tmp_path, Drawn(from_random), max_steps=2, data_seed=0, seed=seed).rows for seed in (1, 2, 1)]
    assert runs[0] == runs[2] != runs[1]


def test_data_that_draws_nothing_leaves_the_generators_alone(tmp_path):
    run = train(tmp_path, Rows(), max_steps=2)
    assert random.getstate() == random.Random(run.trainer.args.seed).getstate()


def test_the_librarys_seeded_collator_masks_anew_in_a_new_trainer(tmp_path):
    data = mlm_data(seed=5)
    assert train(tmp_path, **data, max_steps=2).batches != train(tmp_path, **data, max_steps=2).batches


def test_an_interrupted_run_is_not_repeated(tmp_path):
    class Interrupts(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            seen.extend(row[0] for row in model.seen[-1])
            raise KeyboardInterrupt

    seen, rows = [], Drawn(from_own())
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path, rows, callbacks=[Interrupts()], max_steps=2)
    assert len(set(seen)) == 6


def test_the_round_after_a_resume_is_the_unbroken_scripts(tmp_path):
    class ThenAgain(Trainer):
        def train(self, resume_from_checkpoint):
            super().train(resume_from_checkpoint)
            self.args.save_strategy = "no"
            super().train()

    unbroken = train(tmp_path, Drawn(from_random), trainer_class=ThenAgain, max_steps=4)
    resumed = train(
        tmp_path, Drawn(from_random), resume=f"{tmp_path}/checkpoint-3", trainer_class=ThenAgain, max_steps=4
    )
    assert resumed.batches == unbroken.batches[3:]


def test_a_later_round_of_a_stream_within_an_iterable_resumes_exactly(tmp_path):
    def make():
        rows, draw = HoldsAStream(), from_own()
        rows.stream = rows.stream.map(lambda row: {"input_ids": [draw()]})
        return {"dataset": rows, "trainer_class": in_rounds()}

    run = assert_resumes(tmp_path, make, max_steps=3)
    assert len(set(run.rows)) == len(run.rows)


def test_a_trainer_can_keep_to_the_datas_seed(tmp_path):
    class BySeedAlone(Trainer):
        def _new_data_position(self, dataloader):
            progress = super()._new_data_position(dataloader)
            progress.follows_generators = False
            return progress

    kind = in_rounds(BySeedAlone, between=random.seed)
    rounds = rows_by_round(train(tmp_path, Drawn(from_random), trainer_class=kind, max_steps=2), 3)
    assert rounds == [train(tmp_path, Drawn(from_random), max_steps=2).rows] * 3
