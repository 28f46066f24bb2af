import random
import shutil
from types import ModuleType

import datasets
import torch
from parameterized import parameterized
from torch.utils.data import DataLoader, Sampler

from tests.trainer.resume_helper import (
    OWNING_COLLATORS,
    PERSISTENT,
    UNSEEDABLE,
    WORKERS,
    OwnGenerators,
    Rows,
    assert_resumes,
    checkpoint,
    draw,
    mlm_data,
    noisy_stack,
    reads_module_generator,
    resume_and_listen,
    stack,
    takes_generator,
    train,
)
from transformers import Trainer, TrainerCallback
from transformers.testing_utils import TestCasePlus, require_torch


class DrawsAsItGoes(Sampler):
    def __len__(self):
        return 15

    def __iter__(self):
        return (int(torch.randint(22, ())) for _ in range(15))


class CustomSampler(Trainer):
    def _get_train_sampler(self, train_dataset=None):
        return DrawsAsItGoes()


class UnpreparedLoader(Trainer):
    def get_train_dataloader(self):
        generator = torch.Generator().manual_seed(3)
        return DataLoader(self.train_dataset, 5, shuffle=True, collate_fn=self.data_collator, generator=generator)


class UnbatchedLoader(Trainer):
    def get_train_dataloader(self):
        return DataLoader(self.train_dataset, None, collate_fn=lambda row: self.data_collator([row]))


def noisy_data():
    return {"dataset": Rows(noisy=True, ragged=True), "collator": noisy_stack}


@require_torch
class NoiseResumeTest(TestCasePlus):
    def check(self, make, stops=None, **args):
        return assert_resumes(self.get_auto_remove_tmp_dir(), make, stops, **{"num_train_epochs": 2, **args})

    @parameterized.expand(["random", "sequential", "group_by_length", "batch_rebalance"])
    def test_every_step_of_every_strategy(self, strategy):
        self.check(noisy_data, train_sampling_strategy=strategy, gradient_accumulation_steps=3, num_train_epochs=3)

    @parameterized.expand(
        [
            ("forked", WORKERS),
            ("persistent", {**PERSISTENT, "train_sampling_strategy": "group_by_length"}),
            ("unseedable_sampler", UNSEEDABLE),
            ("drop_last", {"dataloader_drop_last": True}),
            ("dispatched", {"accelerator_config": {"dispatch_batches": True}}),
        ]
    )
    def test_loader_options(self, _, args):
        self.check(noisy_data, stops=[3, 7, 8, 11], **args)

    def test_spawned_workers_make_the_same_batches(self):
        folder, data = self.get_auto_remove_tmp_dir(), (Rows(noisy=True), reads_module_generator)
        unbroken = train(folder, *data, num_train_epochs=2)
        spawned = {"dataloader_num_workers": 1, "dataloader_multiprocessing_context": "spawn"}
        resumed = train(folder, *data, checkpoint(folder, 11), num_train_epochs=2, **spawned)
        self.assertEqual(resumed.batches, unbroken.after(11))
        self.assertEqual(resumed.weights, unbroken.weights)

    @parameterized.expand(OWNING_COLLATORS)
    def test_collator_with_its_own_generator(self, _, make):
        run = self.check(lambda: {"dataset": Rows(), "collator": make()}, stops=[3, 8, 11])
        noise = [row[1] for batch in run.batches for row in batch]
        self.assertEqual(len(set(noise)), len(noise))

    def test_a_collators_own_seed_still_counts(self):
        runs = [train(self.get_auto_remove_tmp_dir(), Rows(), OwnGenerators(seed), max_steps=1) for seed in (0, 0, 1)]
        self.assertEqual(runs[0].batches, runs[1].batches)
        self.assertNotEqual(runs[0].batches, runs[2].batches)

    def test_set_transform_with_its_own_generator(self):
        rows = datasets.Dataset.from_dict({"input_ids": [[index] for index in range(22)]})
        self.check(lambda: rows.with_transform(OwnGenerators().transform), stops=[3, 11], **WORKERS)

    def test_generator_in_a_module(self):
        def make():
            settings = ModuleType("settings")
            settings.generator = random.Random(0)
            return {"dataset": Rows(), "collator": lambda rows: takes_generator(rows, settings.generator)}

        assert_resumes(self.get_auto_remove_tmp_dir(), make, [3], max_steps=5)

    @parameterized.expand([(None, {}), (5, {}), (5, WORKERS), (5, PERSISTENT)])
    def test_masked_language_modeling(self, seed, args):
        run = self.check(lambda: mlm_data(seed), stops=[2, 4], **args)
        self.assertEqual(len({str(batch) for batch in run.batches}), 6, "masks repeat")

    def test_no_trained_row_is_fetched(self):
        folder, rows = self.get_auto_remove_tmp_dir(), Rows(300, noisy=True)
        train(folder, Rows(300, noisy=True), num_train_epochs=1, save_steps=97)
        resumed = train(folder, rows, resume=checkpoint(folder, 97), num_train_epochs=1)
        self.assertEqual((rows.calls, len(resumed.rows)), (9, 9))

    def test_resume_of_a_resume_on_the_same_objects(self):
        folder, args = self.get_auto_remove_tmp_dir(), {"num_train_epochs": 2, **UNSEEDABLE}
        data = {"dataset": Rows(noisy=True), "collator": OwnGenerators()}
        unbroken = train(f"{folder}/0", **data, **args)
        for index, step in enumerate([2, 5, 8, 10]):
            resumed = train(f"{folder}/{index + 1}", **data, resume=checkpoint(f"{folder}/{index}", step), **args)
            self.assertEqual(resumed.batches, unbroken.after(step))
            self.assertEqual(resumed.weights, unbroken.weights)

    @parameterized.expand([("steps", {}), ("epoch", {}), ("steps", PERSISTENT)])
    def test_evaluation_at_the_end_of_an_epoch(self, save_strategy, args):
        def make():
            return {**noisy_data(), "eval_dataset": Rows(4)}

        stops = [8, 11] if save_strategy == "steps" else [8]
        self.check(make, stops, eval_strategy="epoch", save_strategy=save_strategy, num_train_epochs=3, **args)

    def test_epoch_ended_by_a_callback(self):
        class EndsEpoch(TrainerCallback):
            def on_step_end(self, args, state, control, **kwargs):
                control.should_epoch_stop = state.global_step == 3

        self.check(lambda: {**noisy_data(), "callbacks": [EndsEpoch()]}, stops=[2, 3, 5])

    @parameterized.expand([(3,), (8,)])
    def test_checkpoint_on_a_signal_after_the_batch_is_fetched(self, step):
        class Saves(Trainer):
            def training_step(self, model, *args):
                if self.state.global_step == step:
                    self._save_checkpoint(model, None)
                return super().training_step(model, *args)

        self.check(lambda: {**noisy_data(), "trainer_class": Saves}, [step], save_strategy="no", **UNSEEDABLE)

    def test_custom_samplers_and_loaders(self):
        for trainer_class in (CustomSampler, UnpreparedLoader, UnbatchedLoader):
            with self.subTest(trainer_class.__name__):
                self.check(lambda: {**noisy_data(), "trainer_class": trainer_class}, stops=[2, 5, 7])  # noqa: B023

    def test_noise_is_hidden_from_the_model(self):
        def wasteful(rows):
            draw()
            return stack(rows)

        runs = [train(self.get_auto_remove_tmp_dir(), Rows(), each, max_steps=4) for each in (stack, wasteful)]
        self.assertEqual(runs[0].weights, runs[1].weights)

    def test_a_second_run_has_new_noise_and_resumes_exactly(self):
        class TrainsTwice(Trainer):
            def train(self, resume_from_checkpoint):
                if resume_from_checkpoint is None:
                    super().train()
                return super().train(resume_from_checkpoint)

        def make():
            return {"dataset": Rows(6, noisy=True), "collator": OwnGenerators(), "trainer_class": TrainsTwice}

        run = assert_resumes(self.get_auto_remove_tmp_dir(), make, max_steps=3)
        _, *draws = zip(*(row for batch in run.batches for row in batch))
        self.assertEqual([len(set(each)) for each in draws], [18] * 7)

    def test_finished_run_can_be_extended(self):
        folder, args = self.get_auto_remove_tmp_dir(), {"lr_scheduler_type": "constant", "save_strategy": "epoch"}
        unbroken = train(folder, **noisy_data(), max_steps=12, **args)
        for steps in (5, 8):
            shutil.rmtree(folder)
            train(folder, **noisy_data(), max_steps=steps, **args)
            self.assertEqual(
                train(folder, **noisy_data(), resume=True, max_steps=12, **args).weights, unbroken.weights
            )

    def test_changed_dataset(self):
        folder = self.get_auto_remove_tmp_dir()
        train(folder, Rows(), max_steps=3)
        self.assertIn("the dataset's length was 22 and is now 30", resume_and_listen(folder, Rows(30), 3)[1])
        self.assertIn(
            "dataset, its transforms or the collator have changed", resume_and_listen(folder, Rows(noisy=True), 3)[1]
        )
        self.assertIn("have changed", resume_and_listen(folder, Rows(), 3, collator=noisy_stack)[1])

    def test_regrouped_batches_continue_on_the_same_rows(self):
        folder = self.get_auto_remove_tmp_dir()
        args = {"gradient_accumulation_steps": 2, "accelerator_config": {"use_seedable_sampler": False}}
        unbroken = train(folder, Rows(24), max_steps=8, **args)
        regrouped = {**args, "gradient_accumulation_steps": 1, "per_device_train_batch_size": 6}
        self.assertEqual(resume_and_listen(folder, Rows(24), 5, max_steps=8, **regrouped)[0].rows, unbroken.rows[30:])

    def test_override_of_get_resumed_dataloader_that_calls_it(self):
        class Overrides(Trainer):
            def get_resumed_dataloader(self, dataloader, num_batches):
                return super().get_resumed_dataloader(dataloader, num_batches)

        self.check(lambda: {**noisy_data(), "trainer_class": Overrides}, stops=[11])
