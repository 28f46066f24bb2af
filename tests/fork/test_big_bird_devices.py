"""BigBird's short batches on several ranks, and on a GPU."""

import subprocess
import sys

import torch
from parameterized import parameterized

from tests.models.big_bird.big_bird_test_models import FAMILIES, encoder_of, gradients, padded_batch, tiny_model
from transformers.testing_utils import TestCasePlus, require_torch_gpu, slow


def run_ddp_rank():
    """The ranks take turns at short batches. Their gradients must be the mean of those of fresh models."""
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    for family in FAMILIES:
        model = tiny_model(family)
        model.activation_checkpointing_enable()
        # BigBirdForMaskedLM does not use its pooler.
        ddp = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=family == "big_bird")
        for lengths in ([20, 96], [96, 20]):
            ddp.zero_grad()
            ddp(**padded_batch(lengths[rank])).loss.backward()
            fresh = [tiny_model(family) for _ in lengths]
            for each, length in zip(fresh, lengths):
                each(**padded_batch(length)).loss.backward()
            first, second = map(gradients, fresh)
            torch.testing.assert_close(gradients(model), {name: (first[name] + second[name]) / 2 for name in first})
    torch.distributed.destroy_process_group()


class BigBirdDevicesTest(TestCasePlus):
    @slow
    def test_ranks_with_different_lengths(self):
        launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"]
        command = [*launch, "-m", "tests.fork.test_big_bird_devices"]
        result = subprocess.run(command, cwd=self.repo_root_dir, capture_output=True, text=True, timeout=200)
        self.assertEqual(result.returncode, 0, result.stderr)

    @parameterized.expand(FAMILIES)
    @require_torch_gpu
    def test_gpu_agrees_with_cpu(self, family):
        model = tiny_model(family).cuda()
        model.activation_checkpointing_enable()
        for length in (20, 96, 20):
            fresh, batch = tiny_model(family), padded_batch(length)
            fresh(**batch).loss.backward()
            model.zero_grad()
            model(**{name: value.cuda() for name, value in batch.items()}).loss.backward()
            torch.testing.assert_close(gradients(model), gradients(fresh), check_device=False, rtol=1e-2, atol=1e-3)
        self.assertEqual(encoder_of(model).attention_type, "block_sparse")


if __name__ == "__main__":
    run_ddp_rank()
