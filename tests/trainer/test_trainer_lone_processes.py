import os
from unittest.mock import PropertyMock, patch

from parameterized import parameterized

from tests.trainer.ranks_helper import on_ranks
from transformers import is_torch_available
from transformers.testing_utils import TestCasePlus, require_torch


if is_torch_available():
    import torch

    from transformers import BertConfig, BertForMaskedLM, Trainer, TrainingArguments


def launched_trainer(folder, **arguments):
    model = BertForMaskedLM(BertConfig(vocab_size=8, hidden_size=12, num_hidden_layers=1, intermediate_size=4))
    args = TrainingArguments(folder, num_train_epochs=1, per_device_train_batch_size=1, **arguments)
    return Trainer(model, args, train_dataset=[{"input_ids": [row], "labels": [row]} for row in range(4)])


def steps_of_each_launch(folder):
    """The steps of an epoch of four rows, or `None` if it is refused."""
    steps = []
    for arguments in ({}, {"ddp_backend": "gloo"}, {"use_cpu": True}):
        trainer = launched_trainer(folder, save_strategy="no", **arguments)
        try:
            steps.append(trainer.train().global_step)
        except ValueError:
            steps.append(trainer.state.global_step or None)
    return steps


@require_torch
class LoneProcessesTest(TestCasePlus):
    def test_two_processes_share_the_rows_or_stop(self):
        for *without, with_use_cpu in on_ranks(2, steps_of_each_launch, self.get_auto_remove_tmp_dir()):
            # Older releases of accelerate connect them anyway.
            self.assertLessEqual(set(without), {None, 2})
            self.assertEqual(with_use_cpu, 2)

    @parameterized.expand(["cpu", "mps"])
    def test_nothing_is_written(self, device):
        trainer = launched_trainer(folder := self.get_auto_remove_tmp_dir(), use_cpu=True)
        with (
            patch.dict(os.environ, WORLD_SIZE="2"),
            patch.object(TrainingArguments, "device", PropertyMock(return_value=torch.device(device))),
        ):
            self.assertRaisesRegex(ValueError, "use_cpu", trainer.train)
        self.assertEqual(os.listdir(folder), [])
