import os
from datetime import timedelta

import torch

from tests.trainer.ranks_helper import on_ranks
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.testing_utils import TestCasePlus, require_torch
from transformers.trainer_jit_checkpoint import JITCheckpointCallback


class LineForSignals(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).mean()}


def train_until_one_rank_is_signalled(folder):
    torch.distributed.init_process_group("gloo", timeout=timedelta(seconds=20))
    args = TrainingArguments(folder, max_steps=9, use_cpu=True, enable_jit_checkpoint=True)
    trainer = Trainer(LineForSignals(1, 1), args, train_dataset=[{"x": [1.0]}] * 200)
    (jit,) = (each for each in trainer.callback_handler.callbacks if isinstance(each, JITCheckpointCallback))

    class Signals(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if args.process_index == 1 and state.global_step == 2:
                jit.jit_manager._enable_checkpoint()

    trainer.add_callback(Signals())
    return trainer.train().global_step


@require_torch
class JITAgreementTest(TestCasePlus):
    def test_a_signal_to_one_rank_makes_all_save_one_step(self):
        folder = self.get_auto_remove_tmp_dir()
        self.assertEqual(on_ranks(2, train_until_one_rank_is_signalled, folder), [3, 3])
        self.assertEqual(os.listdir(folder), ["checkpoint-3"])
        names = set(os.listdir(f"{folder}/checkpoint-3"))
        self.assertLessEqual({"trainer_state.json", "rng_state_0.pth", "rng_state_1.pth"}, names)
        self.assertNotIn("checkpoint-is-incomplete.txt", names)
