import torch
from parameterized import parameterized
from torch.utils.data import default_collate

from tests.trainer.accumulation_helper import LENGTH, Tagger, cross_entropy, make_model, make_rows
from transformers.testing_utils import TestCasePlus, require_torch
from transformers.trainer_accumulation.loss_trace import LossTrace
from transformers.trainer_accumulation.reduction import find_reduction


@require_torch
class LossReductionTest(TestCasePlus):
    def reduction_of(self, model):
        batch, count = default_collate(make_rows()[:4]), torch.tensor(100)
        with LossTrace(batch, count) as trace:
            loss = model(**batch, num_items_in_batch=count)["loss"]
        self.assertFalse(trace.has_gaps)
        self.assertEqual(loss, model(**batch, num_items_in_batch=count)["loss"])
        return find_reduction(trace, loss, batch)

    @parameterized.expand([("llama", "scaled"), ("divides_by_item", "scaled"), ("summed", "sum"), ("t5", "mean")])
    def test_kind(self, name, kind):
        reduction = self.reduction_of(make_model(name))
        self.assertEqual((reduction.kind, reduction.doubt), (kind, None))

    @parameterized.expand(
        [
            ("bert", lambda labels: labels.ne(-100).sum()),
            ("masked_mean", lambda labels: labels.ne(-100).sum()),
            ("shifted", lambda labels: labels[:, 1:].ne(-100).sum()),
            ("class_weights", lambda labels: labels[labels != -100].add(1).sum()),
            ("over_padding_too", lambda labels: len(labels) * LENGTH),
            ("over_rows", len),
        ]
    )
    def test_what_a_mean_averages_over_is_counted_in_another_batch(self, name, expected):
        other = default_collate(make_rows()[4:])
        self.assertEqual(self.reduction_of(make_model(name)).counting(other), expected(other["labels"]))

    @parameterized.expand([(torch.sqrt,), (lambda loss: loss * loss,)])
    def test_anything_else_is_unknown(self, function):
        model = Tagger(lambda x, y, _: function(cross_entropy(x, y)))
        self.assertEqual(self.reduction_of(model).kind, "unknown")
