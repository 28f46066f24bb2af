"""Whole runs on a GPU, with the defaults that it gets."""

import os
from unittest.mock import patch

import torch
from parameterized import parameterized

from tests.pretraining.families_helper import FAMILIES, each_family
from tests.pretraining.pretrain_helper import SHORT, WIDE, PretrainCase, StepSeen, read, weights
from tests.pretraining.processes_helper import PORTABLE, run_each
from tests.trainer.ranks_helper import on_ranks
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

    @parameterized.expand(each_family(2))
    def test_each_family_learns_and_resumes(self, family, objective):
        flags = SHORT | FAMILIES[family] | {"use_cpu": False, "train_file": "corpus.txt", "objective": objective}
        run = self.call(**flags | {"max_steps": 20, "save_steps": 10}, eval_on_start=True)
        self.assertLess(run.metrics["eval_loss"], read("out/trainer_state.json")["log_history"][0]["eval_loss"] - 0.05)
        resumed = self.call(resume_from_checkpoint="out/checkpoint-10", output_dir="again")
        self.assertEqual((self.steps[0], self.watcher.args.bf16), (11, True))
        self.assertAlmostEqual(resumed.metrics["eval_loss"], run.metrics["eval_loss"], delta=0.02)

    @parameterized.expand(
        [("t5", False), ("t5", True), ("switch", True), ("bart", True), ("big_bird", False), ("gpt2", True)]
    )
    def test_two_processes_over_nccl_stop_and_resume_and_end_as_one_does(self, family, fsdp):
        flags = PORTABLE | FAMILIES[family] | {"use_cpu": False, "optim": "muon"}
        shared = [flags | {"fsdp": fsdp, "signal_at": 3}, flags | {"fsdp": fsdp}]
        for results in on_ranks(2, run_each, shared, on_gpu=True):
            self.assertEqual([steps for steps, _ in results], [[1, 2, 3], [4, 5, 6]])
        alone = self.call(**flags | {"output_dir": "alone"}).metrics
        self.assertAlmostEqual(read("out/eval_results.json")["eval_loss"], alone["eval_loss"], delta=0.02)
