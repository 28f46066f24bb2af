import random

import numpy as np
import torch
from parameterized import parameterized
from torch import nn

from tests.trainer.accumulation_helper import (
    LOGGER,
    LOSSES,
    VOCAB,
    AccumulationCase,
    Tagger,
    cross_entropy,
    make_model,
    make_rows,
    one_step,
    whole_batch,
)
from transformers import Trainer
from transformers.loss.loss_utils import ForMaskedLMLoss
from transformers.testing_utils import require_accelerate, require_torch


class Noise(nn.Module):
    """Draws from every generator, and keeps state in a buffer and in a number."""

    def __init__(self):
        super().__init__()
        self.calls, self.generator = 0, torch.Generator().manual_seed(0)
        self.register_buffer("drift", torch.zeros(()))

    def forward(self, hidden):
        self.calls += 1
        self.drift += 1
        draws = random.random() + np.random.rand() + torch.rand((), generator=self.generator)
        return nn.functional.dropout(hidden, 0.5) * (draws + self.calls + self.drift.clone())


@require_torch
@require_accelerate
class AccumulationLossTest(AccumulationCase):
    @parameterized.expand(["bert", "bert_tagger", "bert2bert", "prophetnet", "bart_decoder", "t5", "llama_classifier"])
    def test_four_by_four_equals_sixteen(self, name):
        self.assert_accumulates(make_model(name), make_rows(name))

    @parameterized.expand(["llama", "big_bird_decoder"])
    def test_models_that_divide_by_the_count_are_left_alone(self, name):
        self.assert_accumulates(make_model(name), make_rows())

    def test_nothing_changes_without_accumulation(self):
        model = make_model("bert")
        loss, gradient = whole_batch(model, make_rows())
        actual = one_step(model, make_rows(), 16, 1)
        self.assertEqual(actual[0], loss)
        self.assertTrue(torch.equal(actual[1], gradient))

    def test_short_last_step(self):
        self.assert_accumulates(make_model("t5"), make_rows()[:10])

    @parameterized.expand(["bert", "prophetnet"])
    def test_micro_batch_without_labels(self, name):
        rows = make_rows()
        for row in rows[4:8]:
            row["labels"].fill_(-100)
        self.assert_accumulates(make_model(name), rows, logging_nan_inf_filter=False)

    @parameterized.expand(LOSSES)
    def test_own_model(self, name):
        self.assert_accumulates(make_model(name), make_rows(name)[:14])

    @parameterized.expand(["shifted", "divides"])
    def test_compiled_model(self, name):
        self.assert_accumulates(make_model(name), make_rows(), torch_compile_backend="eager")

    @parameterized.expand([(None,), ("eager",)])
    def test_watching_leaves_no_mark(self, backend):
        results = []
        for is_watched in (True, False):
            torch.manual_seed(0)
            model = Tagger(LOSSES["divides"], Noise())
            if not is_watched:
                model.returns_mean_loss = False
            results.append(one_step(model, make_rows(), 4, 4, torch_compile_backend=backend))
        torch.testing.assert_close(*results, rtol=0, atol=0)

    def test_only_the_first_batch_is_watched(self):
        watched = []
        model = make_model("plain")
        model.register_forward_pre_hook(
            lambda *_: watched.append(torch.overrides.has_torch_function((torch.ones(1),)))
        )
        one_step(model, make_rows(), 4, 4)
        self.assertEqual(watched, [True, False, False, False, False])

    def test_unclear_loss_is_left_alone_with_one_warning_unless_it_is_declared(self):
        model = Tagger(lambda x, y, _: (cross_entropy(x, y, reduction="none") / y.ne(-100).sum()).sum())
        rows = make_rows()
        with self.assertLogs(LOGGER, "WARNING") as logs:
            loss = one_step(model, rows, 4, 4)[0]
        self.assertEqual(len(logs.records), 1)
        self.assertAlmostEqual(loss, sum(whole_batch(model, rows[n : n + 4])[0] for n in (0, 4, 8, 12)), places=4)
        model.returns_mean_loss = True
        self.assert_accumulates(model, rows)

    def test_label_smoothing_and_custom_loss_are_not_weighed_twice(self):
        def custom_loss(outputs, labels, num_items_in_batch):
            return ForMaskedLMLoss(outputs.logits, labels, VOCAB, num_items_in_batch)

        model = make_model("bert")
        self.assert_accumulates(model, make_rows(), compute_loss_func=custom_loss)
        smoothed = [one_step(model, make_rows(), *shape, label_smoothing_factor=0.1) for shape in ((4, 4), (16, 1))]
        self.assert_same_step(*smoothed)

    def test_trainer_that_declares_an_unscaled_loss(self):
        class Unscaled(Trainer):
            loss_is_scaled_for_ga = False

        name = "llama_classifier"
        self.assert_accumulates(make_model(name), make_rows(name), trainer_class=Unscaled)

    def test_data_parallel_replicas_are_weighed_one_by_one(self):
        from transformers.trainer_accumulation.model_loss import weigh_mean_loss

        labels = torch.tensor([[5, 5], [5, -100], [5, -100]])
        loss = weigh_mean_loss(torch.tensor([2.0, 4.0]), {"labels": labels}, torch.full((2, 1), 8), n_gpu=2)
        self.assertEqual(loss.tolist(), [2.0 * 3 / 8, 4.0 * 1 / 8])
