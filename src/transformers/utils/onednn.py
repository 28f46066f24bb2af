"""
Float32 matrix products through oneDNN.

On x86, torch sends them to MKL, which leaves AVX-512 unused on AMD processors and so runs at half speed there. torch
also ships oneDNN, which does not, but only `torch.compile` calls it for float32. On other processors MKL is as fast.
"""

from functools import cache

import torch


# Below this many multiplications, setting up a oneDNN call costs more than it saves.
MIN_MULTIPLICATIONS = 2**23
_STRIP_ROWS = 64


@cache
def _beats_mkl() -> bool:
    has_avx512 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_avx512 and "AMD" in torch.cpu.get_capabilities()["cpu_name"]


def suits_onednn(matrix: torch.Tensor, multiplications: int) -> bool:
    """Whether a product of this size goes to oneDNN. It is never decided by timing, so that runs repeat exactly."""
    return (
        multiplications >= MIN_MULTIPLICATIONS
        and matrix.is_cpu
        and _beats_mkl()
        and matrix.dtype == torch.float32
        and bool(torch.backends.mkldnn.enabled)
    )


def matmul(left: torch.Tensor, right: torch.Tensor, add: torch.Tensor | None = None) -> torch.Tensor:
    """`left @ right`, plus `add` if given, by the faster library. Do not differentiate through it."""
    if left.ndim != 2 or right.ndim != 2 or not suits_onednn(left, left.numel() * right.shape[1]):
        product = left @ right
        return product if add is None else product.add_(add)

    if left.is_contiguous() or not left.T.is_contiguous():
        return _linear(left, right.T, add)
    # oneDNN reads its second operand in either order, but not its first. Transpose whatever is the least work.
    if add is None and right.numel() + left.shape[0] * right.shape[1] < left.numel():
        return transposed(_linear(transposed(right), left))
    return _linear(transposed(left.T), right.T, add)


def transposed(matrices: torch.Tensor) -> torch.Tensor:
    """`matrices.mT.contiguous()` for a CPU, where torch copies that one element at a time."""
    *batch, rows, columns = matrices.shape
    if not batch and rows > _STRIP_ROWS and rows % _STRIP_ROWS == 0:
        # Threads share out whole matrices, so a single one is cut into strips.
        strips = transposed(matrices.reshape(-1, _STRIP_ROWS, columns))
        return strips.transpose(0, 1).contiguous().view(columns, rows)
    # Shuffling the channels of a pixel transposes them as a matrix, and has a vectorised kernel.
    pixels = matrices.reshape(1, -1, 1, rows * columns).permute(0, 3, 1, 2)
    return torch.native_channel_shuffle(pixels, rows).permute(0, 2, 3, 1).reshape(*batch, columns, rows).contiguous()


def _linear(inputs: torch.Tensor, weight: torch.Tensor, add: torch.Tensor | None = None) -> torch.Tensor:
    if not (weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()
    if add is None:
        return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, None, "none", [], "")
    return torch.ops.mkldnn._linear_pointwise.binary(inputs, add, weight, None, "add")
