"""`returns_mean_loss` answers as it did in release f921d57."""

import pytest

from tests.trainer.accumulation_helper import make_model
from transformers.loss.loss_inspection import returns_mean_loss


@pytest.mark.parametrize("name, expected", [("t5", True), ("bert", True), ("bert2bert", True), ("llama", False)])
def test_the_answer_and_the_attribute_that_overrules_it(name, expected):
    model = make_model(name)
    assert returns_mean_loss(model) is expected
    model.returns_mean_loss = not expected
    assert returns_mean_loss(model) is not expected
