"""Whole runs on a GPU, with the defaults that it gets."""

import os
from unittest.mock import patch

import torch
from parameterized import parameterized

from tests.pretraining.pretrain_helper import SHORT, WIDE, PretrainCase, StepSeen, read, weights
from transformers import TrainerCallback
from transformers.testing_utils import require_torch_gpu


BART = "vocab_size=400,d_model=32,encoder_layers=1,decoder_layers=1,encoder_ffn_dim=32,decoder_ffn_dim=32"


class NoWaiting(TrainerCallback):
    """Steps 4 to 7 neither compile nor log."""

    def on_step_end(self, args, state, control, **kwargs):
        torch.cuda.set_sync_debug_mode("error" if 3 <= state.global_step < 7 else "default")


@require_torch_gpu
class GpuRunTest(PretrainCase):
    def setUp(self):
        super().setUp()
        self.best = "compiled" if torch.cuda.device_count() == 1 else "fast"
        torch.compiler.reset()

    def train(self, callbacks=(), **flags):
        self.seen = StepSeen()
        return super().train(callbacks=[self.seen, *callbacks], **WIDE | {"use_cpu": False} | flags)

    @parameterized.expand([({"optim": "muon"},), ({},), ({"adafactor": True, "gradient_accumulation_steps": 2},)])
    def test_the_default_step_is_compiled_and_never_waits(self, flags):
        self.addCleanup(torch.cuda.set_sync_debug_mode, "default")
        self.train([NoWaiting()], max_steps=8, save_steps=8, **flags)
        self.assertEqual(self.seen.step, self.best)
        self.assertEqual(read("out/train_results.json")["train_tokens"] % (8 * 4 * 32), 0)

    @parameterized.expand([({"objective": "ul2"},), ({"fp16": True},), ({"activation_checkpointing": True},)])
    def test_other_flags_learn_as_the_ordinary_step_does(self, flags):
        flags = flags | {"max_steps": 30, "save_strategy": "no", "max_eval_samples": 32}
        fast = self.train(**flags).metrics
        self.assertEqual(self.seen.step, self.best)
        ordinary = self.train(**flags, fast_training=False, output_dir="ordinary").metrics
        self.assertAlmostEqual(fast["eval_loss"], ordinary["eval_loss"], delta=0.15)

    def test_with_full_determinism_a_resume_is_exact(self):
        self.enterContext(patch.dict(os.environ))
        self.addCleanup(torch.use_deterministic_algorithms, False)
        flags = {"full_determinism": True, "optim": "muon"}
        self.train(**flags, output_dir="whole")
        self.train(**flags, kill_at=4)
        self.train(**flags)
        self.assertEqual((self.steps, self.seen.step, weights("out")), ([3, 4, 5, 6], self.best, weights("whole")))

    def test_a_run_moves_between_a_gpu_and_the_cpu(self):
        flags = {"model_type": "bart", "config_overrides": BART, "train_file": "corpus.txt", **SHORT}
        self.call(**flags | {"use_cpu": False}, kill_at=4)
        self.assertTrue(self.watcher.args.bf16)
        self.call(**flags, kill_at=6)
        self.assertEqual((self.steps, self.watcher.args.bf16), ([3, 4, 5], False))
        run = self.call(**flags | {"use_cpu": False})
        self.assertEqual((self.steps, run.model.device.type), ([5, 6], "cuda"))
