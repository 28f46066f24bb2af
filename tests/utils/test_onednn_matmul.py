import itertools
from unittest.mock import patch

from parameterized import parameterized

from transformers import is_torch_available
from transformers.testing_utils import TestCasePlus, require_torch


if is_torch_available():
    import torch

    from transformers.utils import onednn

LAYOUTS = ["rows", "columns", "slice"]


def matrix(rows, columns, layout):
    if layout == "columns":
        return torch.randn(columns, rows).T
    return torch.randn(rows, columns + 3)[:, 3:] if layout == "slice" else torch.randn(rows, columns)


@require_torch
class OneDnnMatmulTest(TestCasePlus):
    def setUp(self):
        super().setUp()
        if not torch.backends.mkldnn.is_available():
            self.skipTest("torch was built without oneDNN")
        torch.manual_seed(0)
        forced = patch.multiple(onednn, _beats_mkl=lambda: True, MIN_MULTIPLICATIONS=1)
        forced.start()
        self.addCleanup(forced.stop)

    @parameterized.expand(itertools.product(LAYOUTS, LAYOUTS))
    def test_equals_the_exact_product(self, left_layout, right_layout):
        for rows, inner, columns in [(40, 33, 5), (5, 33, 40), (1, 7, 1), (9, 1, 4), (17, 17, 17), (128, 192, 3)]:
            left, right = matrix(rows, inner, left_layout), matrix(inner, columns, right_layout)
            add = matrix(rows, columns, right_layout)
            exact = (left.double() @ right.double()).float()
            torch.testing.assert_close(onednn.matmul(left, right), exact, atol=1e-4, rtol=0)
            torch.testing.assert_close(onednn.matmul(left, right, add=add), exact + add, atol=1e-4, rtol=0)

    def test_transposed(self):
        for shape in [(1, 1), (5, 1), (1, 5), (64, 3), (192, 70), (128, 1), (2, 3, 17, 33), (1, 1, 4, 2)]:
            for matrices in (torch.randn(shape), torch.randn(shape).mT):
                result = onednn.transposed(matrices)
                self.assertTrue(torch.equal(result, matrices.mT) and result.is_contiguous(), shape)

    def test_other_types_and_batches_go_to_torch(self):
        for left in (torch.randn(4, 4, dtype=torch.float64), torch.randn(2, 4, 4)):
            self.assertTrue(torch.equal(onednn.matmul(left, left), left @ left))

    def test_torchs_switch_turns_it_off(self):
        self.assertTrue(onednn.suits_onednn(torch.ones(4, 4), 64))
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            self.assertFalse(onednn.suits_onednn(torch.ones(4, 4), 64))


@require_torch
class ProcessorTest(TestCasePlus):
    @parameterized.expand(
        [("AMD EPYC 9B14", "AVX512", True), ("AMD EPYC 7B13", "AVX2", False), ("Intel Xeon 8481C", "AVX512", False)]
    )
    def test_it_is_used_only_where_mkl_is_slow(self, name, capability, is_used):
        with (
            patch.object(onednn, "_beats_mkl", onednn._beats_mkl.__wrapped__),
            patch("torch.backends.mkldnn.is_available", return_value=True),
            patch("torch.backends.cpu.get_cpu_capability", return_value=capability),
            patch("torch.cpu.get_capabilities", return_value={"cpu_name": name}),
        ):
            self.assertEqual(onednn.suits_onednn(torch.ones(4, 4), 2**30), is_used)
