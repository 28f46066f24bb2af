import torch
from parameterized import parameterized

from tests.trainer.accumulation_helper import (
    BERT,
    LOGGER,
    LOSSES,
    AccumulationCase,
    Tagger,
    TaggerWithoutKwargs,
    cross_entropy,
    make_model,
    make_rows,
    one_step,
    whole_batch,
)
from transformers import BertForQuestionAnswering, Trainer, ViTConfig, ViTForMaskedImageModeling
from transformers.testing_utils import require_accelerate, require_torch


class OwnLoss(Trainer):
    """Takes a mean of its own, as subclasses from before `num_items_in_batch` do."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        loss = cross_entropy(outputs["logits"], inputs.pop("labels"))
        return (loss, outputs) if return_outputs else loss


class DropsTheCount(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return super().compute_loss(model, inputs, return_outputs)


class DividesByHand(OwnLoss):
    def compute_loss(self, model, inputs, **kwargs):
        return super().compute_loss(model, inputs) / self.args.gradient_accumulation_steps


class TurnsTheCountOff(Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.model_accepts_loss_kwargs = False


def mean_of_batch_means(model, rows):
    return sum(whole_batch(model, rows[n : n + 4])[0] for n in range(0, 16, 4)) / 4


@require_torch
@require_accelerate
class StepLossTest(AccumulationCase):
    @parameterized.expand(["plain", "shifted", "masked_mean", "over_rows", "class_weights", "summed"])
    def test_model_without_kwargs(self, name):
        self.assert_accumulates(make_model(f"no_kwargs_{name}"), make_rows()[:14])

    @parameterized.expand(["llama", "t5"])
    def test_model_that_declines_the_count(self, name):
        model = make_model(name)
        model.accepts_loss_kwargs = False
        self.assert_accumulates(model, make_rows())

    def test_labels_that_are_filtered_by_the_attention_mask(self):
        class Filters(Tagger):
            def forward(self, input_ids, labels, attention_mask):
                kept = attention_mask[:, 1:] != 0
                return {"loss": cross_entropy(self.layers(input_ids)[:, :-1][kept], labels[:, 1:][kept])}

        # The first batch has no padding.
        rows = [{**row, "labels": row["input_ids"], "attention_mask": row["labels"] > 0} for row in make_rows()[::-1]]
        for row in rows[:4]:
            row["attention_mask"].fill_(True)
        self.assert_accumulates(Filters(None), rows)

    def test_answers_of_which_some_lie_outside_the_input(self):
        rows = [
            {"input_ids": row["input_ids"], "start_positions": n, "end_positions": n}
            for n, row in enumerate(make_rows()[:14])
        ]
        rows[1] |= {"start_positions": 99, "end_positions": 99}
        self.assert_accumulates(BertForQuestionAnswering(make_model("bert").config), rows)

    def test_masked_patches(self):
        torch.manual_seed(0)
        model = ViTForMaskedImageModeling(ViTConfig(**BERT, image_size=8, patch_size=4, encoder_stride=4))
        rows = [{"pixel_values": torch.randn(3, 8, 8), "bool_masked_pos": torch.arange(4) <= n % 3} for n in range(14)]
        self.assert_accumulates(model, rows, evaluate=False)

    def test_label_smoothing(self):
        model = make_model("bert")
        model.accepts_loss_kwargs = False
        smoothed = [one_step(model, make_rows(), *shape, label_smoothing_factor=0.1) for shape in ((4, 4), (16, 1))]
        self.assert_same_step(*smoothed)

    @parameterized.expand(
        [(trainer, name) for trainer in (OwnLoss, DropsTheCount) for name in ("bert", "no_kwargs_plain")]
    )
    def test_subclass_with_a_mean(self, trainer, name):
        self.assert_accumulates(make_model(name), make_rows()[:14], trainer_class=trainer)

    def test_compiled(self):
        self.assert_accumulates(make_model("plain"), make_rows(), trainer_class=OwnLoss, torch_compile_backend="eager")

    def test_equal_batches_give_the_bits_of_a_plain_division(self):
        rows = [{"input_ids": row["input_ids"], "labels": row["input_ids"]} for row in make_rows()[:15]]
        model = make_model("no_kwargs_plain")
        weighed = one_step(model, rows, 5, 3)
        model.returns_mean_loss = False
        torch.testing.assert_close(weighed, one_step(model, rows, 5, 3), rtol=0, atol=0)

    def test_subclass_that_divides_by_the_steps_is_not_divided_again(self):
        model, rows = make_model("plain"), make_rows()
        with self.assertLogs(LOGGER, "WARNING"):
            loss = one_step(model, rows, 4, 4, DividesByHand, evaluate=False)[0]
        self.assertAlmostEqual(loss, mean_of_batch_means(model, rows), places=5)

    def test_script_that_turns_the_count_off_gets_equal_weights(self):
        model, rows = make_model("plain"), make_rows()
        loss = one_step(model, rows, 4, 4, TurnsTheCountOff)[0]
        self.assertAlmostEqual(loss, mean_of_batch_means(model, rows), places=5)

    def test_batches_of_different_tasks_get_equal_weights(self):
        model = TaggerWithoutKwargs(lambda x, y, _: LOSSES["plain"](x if y.ndim == 2 else x[:, 0], y, _))
        rows = make_rows()[:8] + make_rows("classifier")[8:]
        loss = one_step(model, rows, 4, 4, evaluate=False)[0]
        self.assertAlmostEqual(loss, mean_of_batch_means(model, rows), places=5)

    def test_batches_that_are_tuples_get_equal_weights(self):
        class Tuples(Trainer):
            def compute_loss(self, model, inputs, **kwargs):
                return model(*inputs)["loss"]

        model, rows = make_model("plain"), make_rows()
        pairs = [tuple(row.values()) for row in rows]
        loss = one_step(model, pairs, 4, 4, Tuples, collator=torch.utils.data.default_collate, evaluate=False)[0]
        self.assertAlmostEqual(loss, mean_of_batch_means(model, rows), places=5)

    def test_labels_in_lists_with_a_short_last_batch(self):
        class Detector(Tagger):
            def forward(self, input_ids, labels, **kwargs):
                first = torch.stack([label["class_labels"][0] for label in labels])
                return {"loss": cross_entropy(self.layers(input_ids)[:, 0], first)}

        def collate(rows):
            labels = [{"class_labels": row["labels"][row["labels"] > 0]} for row in rows]
            return {"input_ids": torch.stack([row["input_ids"] for row in rows]), "labels": labels}

        model, rows = Detector(None), make_rows()[:14]
        self.assert_same_step(
            *(one_step(model, rows, *shape, collator=collate, evaluate=False) for shape in ((4, 4), (16, 1)))
        )
