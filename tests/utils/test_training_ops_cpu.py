import itertools
import platform
import subprocess
import sys
import unittest
from unittest.mock import patch

from parameterized import parameterized

from transformers import is_torch_available
from transformers.testing_utils import TestCasePlus, require_torch
from transformers.utils import cpu_memory


if is_torch_available():
    import torch

    from transformers.integrations.t5_fast import ops_cpu
    from transformers.integrations.t5_fast.ops_cpu import CpuTrainingOps, sample_dropped


COUNT_PAGE_FAULTS = """
import resource, runpy, sys

def faults():
    bytearray(b"x") * 2**26
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    bytearray(b"x") * 2**26
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

print(faults(), int(runpy.run_path(sys.argv[1])["keep_freed_memory"]()), faults())
"""


class KeepFreedMemoryTest(TestCasePlus):
    @unittest.skipUnless(platform.libc_ver()[0] == "glibc", "needs glibc")
    def test_a_freed_block_is_not_faulted_in_again(self):
        output = subprocess.check_output([sys.executable, "-c", COUNT_PAGE_FAULTS, cpu_memory.__file__])
        before, accepted, after = map(int, output.split())
        self.assertTrue(accepted)
        self.assertLess(4 * after, before)


def as_mask(dropped, size):
    return torch.stack([torch.zeros(size).index_fill_(0, indices, 1) for indices in dropped])


@require_torch
class SampleDroppedTest(TestCasePlus):
    def setUp(self):
        super().setUp()
        torch.manual_seed(0)

    def assert_frequency(self, events, p):
        """Each column of `events` is a separate estimate of `p`."""
        deviation = (p * (1 - p) / len(events)) ** 0.5
        self.assertLess((events.mean(0) - p).abs().max(), 4.5 * deviation)

    @parameterized.expand([(0.01,), (0.1,), (0.5,), (0.9,)])
    def test_elements_are_dropped_independently_with_probability_p(self, p):
        mask = as_mask(sample_dropped(4000, 50, p), 50)
        self.assert_frequency(mask, p)
        self.assert_frequency(mask.view(-1, 1), p)
        for distance in (1, 2, 7):
            self.assert_frequency((mask[:, distance:] * mask[:, :-distance]).reshape(-1, 1), p * p)
        self.assertAlmostEqual(mask.sum(1).var().item() / (50 * p * (1 - p)), 1, delta=0.12)

    def test_a_draw_that_falls_short_is_continued(self):
        sample_gaps = ops_cpu._sample_gaps
        with patch.object(ops_cpu, "_sample_gaps", lambda count, _, *rest: sample_gaps(count, 1, *rest)):
            self.assert_frequency(as_mask(sample_dropped(4000, 50, 0.3), 50), 0.3)

    def test_extreme_rates(self):
        self.assertEqual(sample_dropped(1, 4, 1.0)[0].tolist(), [0, 1, 2, 3])
        self.assertEqual(sample_dropped(1, 1000, 1e-30)[0].tolist(), [])

    def test_follows_torchs_generator(self):
        first, second = (sample_dropped(1, 1000, 0.1)[0].tolist() for _ in range(2))
        torch.manual_seed(0)
        self.assertEqual(sample_dropped(1, 1000, 0.1)[0].tolist(), first)
        self.assertNotEqual(first, second)


@require_torch
class CpuDropoutTest(TestCasePlus):
    """Each operation against its formula, given the mask that it drew."""

    def assert_same(self, operation, formula, shapes, p):
        torch.manual_seed(0)
        inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
        factors = []

        def record(count, size, p):
            dropped = sample_dropped(count, size, p)
            factors.append((1 - as_mask(dropped, size)) / (1 - p))
            return dropped

        with patch.object(ops_cpu, "sample_dropped", record):
            actual = operation(*(tensor.clone() for tensor in inputs), p)
        expected = formula(*inputs, *factors)
        direction = torch.randn_like(expected)
        torch.testing.assert_close(
            (actual, torch.autograd.grad(actual, inputs, direction)),
            (expected, torch.autograd.grad(expected, inputs, direction)),
            atol=1e-4,
            rtol=1e-4,
        )

    def test_dropout(self):
        self.assert_same(CpuTrainingOps.dropout, lambda x, factor: x * factor.view_as(x), [(9, 11)], 0.3)

    def test_relu_dropout(self):
        self.assert_same(CpuTrainingOps.relu_dropout, lambda x, factor: x.relu() * factor.view_as(x), [(9, 11)], 0.3)

    @parameterized.expand(itertools.product([False, True], [0.1, 0.6]))
    def test_attention(self, head_by_head, p):
        key_mask = torch.zeros(2, 1, 1, 7)
        key_mask[1, ..., 4:] = -1e9

        def operation(query, key, value, bias, p):
            return CpuTrainingOps.attention(query, key, value, bias, key_mask, p)

        def formula(query, key, value, bias, factor):
            factor = factor.view(3, 2, 5, 7).transpose(0, 1) if head_by_head else factor.view(2, 3, 5, 7)
            return ((query @ key.mT + bias + key_mask).softmax(-1) * factor) @ value

        with patch.object(ops_cpu, "MIN_HEAD_MULTIPLICATIONS", 1 if head_by_head else 1000):
            self.assert_same(operation, formula, [(2, 3, 5, 4), (2, 3, 7, 4), (2, 3, 7, 4), (1, 3, 5, 7)], p)
