import itertools
import os
import unittest
from unittest.mock import patch

from parameterized import parameterized

from transformers import is_torch_available
from transformers.testing_utils import require_torch, require_triton


if is_torch_available():
    import torch

    from transformers.integrations.t5_fast.ops import by_token
    from transformers.integrations.t5_fast.ops_cuda import CudaTrainingOps

# With this variable, Triton runs the kernels in NumPy, which has no bfloat16.
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@require_torch
@require_triton()
class AttentionKernelsTest(unittest.TestCase):
    def setUp(self):
        if not (IS_INTERPRETED or torch.cuda.is_available()):
            self.skipTest("test requires CUDA, or TRITON_INTERPRET=1")
        self.device, self.dtype = ("cpu", torch.float16) if IS_INTERPRETED else ("cuda", torch.bfloat16)

    def inputs(self, length, dim=64, rows=3, heads=2):
        torch.manual_seed(0)
        states = (torch.randn(rows, length, 3, heads, dim, device=self.device) * dim**-0.25).to(self.dtype)
        return states.requires_grad_(), torch.randn(1, heads, length, length, device=self.device, requires_grad=True)

    def outcome(self, attention, states, bias, *others):
        torch.manual_seed(1)
        output = attention(states, bias, *others)
        direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(2)).to(output)
        return output, *torch.autograd.grad(output, (states, bias), direction)

    def kept(self, length, p, rows=3, heads=2, seed=1):
        """The weights that dropout leaves: with equal scores, a value that names its key shows in the output."""
        states, bias = (torch.zeros_like(each) for each in self.inputs(length, 64, rows, heads))
        parts = []
        for names in torch.eye(length + -length % 64)[:length].split(64, dim=1):
            states[:, :, 2] = names[:, None]
            torch.manual_seed(seed)
            parts.append(CudaTrainingOps.self_attention(states, bias, None, p).view(rows, length, heads, 64) > 0)
        return torch.cat(parts, dim=-1)[..., :length].transpose(1, 2)

    def assert_exact(self, states, bias, key_mask=None, p=0.0):
        factor = self.kept(states.shape[1], p, len(states)) / (1 - p) if p else 1.0

        def exact(states, bias):
            query, key, value = states.double().permute(2, 0, 3, 1, 4)
            scores = query @ key.mT + bias + (0 if key_mask is None else key_mask)
            return by_token(scores.softmax(-1) * factor @ value)

        results = (
            self.outcome(CudaTrainingOps.self_attention, states, bias, key_mask, p),
            self.outcome(exact, states, bias),
        )
        for actual, expected in zip(*((output, *both.unbind(2), last) for output, both, last in results)):
            self.assertLessEqual((actual.double() - expected).norm(), 0.015 * expected.norm() + 1e-4)

    @parameterized.expand([(1, 64), (29, 16), (128, 32), (257, 64)])
    def test_output_and_gradients(self, length, dim):
        self.assert_exact(*self.inputs(length, dim))

    @parameterized.expand(itertools.product([False, True], [0.0, 0.3]))
    def test_with_masks_and_dropout(self, is_causal, p):
        states, bias = self.inputs(150)
        key_mask = torch.zeros(3, 1, 1, 150, device=self.device)
        key_mask[0, ..., 90:] = -1e9
        if is_causal:
            bias = bias + torch.full_like(bias, -3e4 if IS_INTERPRETED else -1e9).triu(1)
        else:
            key_mask[1, ..., :70] = -1e9
        self.assert_exact(states, bias, key_mask, p)

    def test_more_rows_than_shares(self):
        with patch("transformers.integrations.t5_fast.ops_cuda._BIAS_PROGRAMS", 4):
            self.assert_exact(*self.inputs(40, rows=5))

    def test_dropout_has_its_rate_and_no_pattern(self):
        noise, other = ((self.kept(256, 0.1, seed=seed).double() - 0.9) / 0.3 for seed in (1, 2))
        down, across = noise.roll(1, 2), noise.roll(1, 3)
        neighbours = [1, other, noise.roll(1, 0), noise.roll(1, 1), down, across, down * across * down.roll(1, 3)]
        for neighbour in neighbours:
            self.assertLess((noise * neighbour).mean().abs(), 6 / noise.numel() ** 0.5)

    def test_a_seed_gives_the_same_bits(self):
        inputs = self.inputs(300, rows=2 if IS_INTERPRETED else 64)
        one, other = (self.outcome(CudaTrainingOps.self_attention, *inputs, None, 0.1) for _ in range(2))
        self.assertTrue(all(map(torch.equal, one, other)))
