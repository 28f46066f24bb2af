from parameterized import parameterized

from tests.trainer.ranks_helper import on_ranks
from tests.trainer.resume_helper import UNSEEDABLE, PlainStream, Rows, StatefulStream, checkpoint, train
from transformers.testing_utils import TestCasePlus, require_torch


ORDERS = [{}, UNSEEDABLE, {"train_sampling_strategy": "group_by_length"}]


def rows_in_each_order(folder, step, args):
    """A run of one epoch for each way to order it, from the start or from `step`."""
    args = {"num_train_epochs": 1, "save_steps": 1000 if step else 1, **args}
    resume = [step and checkpoint(f"{folder}/{index}", step) for index in range(len(ORDERS))]
    return [
        train(f"{folder}/{index}{step or ''}", Rows(24, ragged=True), resume=resume[index], **args, **order).batches
        for index, order in enumerate(ORDERS)
    ]


def first_column(batches_of_ranks):
    return [row[0] for batches in zip(*batches_of_ranks) for batch in batches for row in batch]


@require_torch
class ResumeRegroupedTest(TestCasePlus):
    def setUp(self):
        super().setUp()
        self.folder = self.get_auto_remove_tmp_dir()

    @parameterized.expand([(2, 1, 3), (5, 1, 3), (16, 1, 1), (2, 4, 11), (3, 2, 5), (7, 1, 8), (1, 1, 15)])
    def test_each_row_is_trained_on_once_an_epoch(self, size, accumulation, step):
        unbroken = train(self.folder, Rows(), num_train_epochs=2)
        args = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
        run = train(f"{self.folder}/2", Rows(), resume=checkpoint(self.folder, step), num_train_epochs=2, **args)
        self.assertEqual(run.rows, first_column([unbroken.after(step)]))
        self.assertEqual(run.trainer.state.global_step, run.trainer.state.max_steps)

        later = checkpoint(f"{self.folder}/2", step + 1)
        again = train(f"{self.folder}/3", Rows(), resume=later, num_train_epochs=2, **args)
        self.assertEqual((again.batches, again.weights), (run.after(step + 1), run.weights))
        back = train(f"{self.folder}/4", Rows(), resume=later, num_train_epochs=2)
        self.assertEqual(back.rows, again.rows)

    def test_all_of_max_steps_are_taken(self):
        unbroken = train(self.folder, Rows(), num_train_epochs=5)
        run = train(
            self.folder, Rows(), resume=checkpoint(self.folder, 15), max_steps=19, per_device_train_batch_size=22
        )
        self.assertEqual(run.rows, unbroken.rows[43:])

    @parameterized.expand([(1, 2), (2, 1)])
    def test_another_number_of_processes(self, before, now):
        first = on_ranks(before, rows_in_each_order, self.folder, None, {})
        rest = on_ranks(now, rows_in_each_order, self.folder, 2, {"per_device_train_batch_size": 1})
        for unbroken, resumed in zip(zip(*first), zip(*rest)):
            self.assertEqual(first_column(resumed), first_column(unbroken)[6 * before :])

    @parameterized.expand([(PlainStream,), (StatefulStream,)])
    def test_a_stream_in_smaller_batches_does_not_start_again(self, stream):
        train(self.folder, stream(100), max_steps=8)
        for step in (6, 7):
            args = {"max_steps": 10, "per_device_train_batch_size": 1}
            run = train(self.folder, stream(100), resume=checkpoint(self.folder, step), **args)
            self.assertEqual(run.rows, list(range(12 + step, 22)))
