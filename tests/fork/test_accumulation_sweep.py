"""Across upstream's auto classes, accumulated batches equal one large batch, or Trainer says that they may not."""

import pytest

from tests.fork.accumulation_sweep import TASKS, sweep
from transformers.testing_utils import slow


@slow
@pytest.mark.sweep
@pytest.mark.parametrize("task", TASKS)
def test_no_model_differs_in_silence(task):
    results = list(sweep(task))
    assert [result for result in results if result[1] == "silent"] == []
    assert any(result[1] != "skipped" for result in results)
