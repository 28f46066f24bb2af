"""However a script composes its loss, accumulation gives the gradient of one large batch, or exactly stock's."""

import torch

from tests.fork import composed_losses
from tests.fork.composed_losses import KNOWN, cases, step


def is_close(gradient, expected):
    return (gradient - expected).norm() <= 1e-4 * expected.norm()


def test_each_loss_gives_the_large_batchs_gradient_or_stocks(run_stock, tmp_path):
    run_stock(composed_losses.__file__, tmp_path / "stock.pt")
    wrong, mended = [], 0
    for case, (stock, whole) in zip(cases(), torch.load(tmp_path / "stock.pt"), strict=True):
        loss, gradient = step(*case)
        is_stocks = torch.equal(gradient.nan_to_num(), stock[1].nan_to_num()) and repr(loss) == repr(stock[0])
        is_exact = is_close(gradient, whole[1])
        mended += bool(is_exact and not is_close(stock[1], whole[1]))
        if not is_exact and (not is_stocks or (case[0] in KNOWN and case[2] > 1)):
            wrong.append(case)
    assert wrong == []
    assert mended > len(KNOWN) * 3
