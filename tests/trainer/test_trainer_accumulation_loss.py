import random

import numpy as np
import torch
from parameterized import parameterized
from torch import nn

from tests.trainer.accumulation_helper import (
    BERT,
    COUNT,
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
from transformers import (
    T5ForConditionalGeneration,
    Trainer,
    VisionEncoderDecoderConfig,
    VisionEncoderDecoderModel,
    ViTConfig,
    ViTForImageClassification,
)
from transformers.loss.loss_utils import ForMaskedLMLoss
from transformers.testing_utils import require_accelerate, require_peft, require_torch


class Subclass(T5ForConditionalGeneration):
    def forward(self, input_ids, labels, **kwargs):
        return super().forward(input_ids=input_ids, labels=labels, **kwargs)


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input_ids, labels, **kwargs):
        return self.inner(input_ids=input_ids, labels=labels, **kwargs)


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


VIT = BERT | {"image_size": 8, "patch_size": 4}
MEAN_LOSS_MODELS = [
    "bert",
    "bert_tagger",
    "bert2bert",
    "big_bird",
    "bigbird_pegasus",
    "prophetnet",
    "bart",
    "bart_decoder",
    "t5",
    "mt5",
    "umt5",
    "longt5",
    "switch_transformers",
    "llama_classifier",
]


@require_torch
@require_accelerate
class AccumulationLossTest(AccumulationCase):
    @parameterized.expand(MEAN_LOSS_MODELS)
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

    @parameterized.expand(["t5", "bart", "llama"])
    @require_peft
    def test_peft(self, name):
        from peft import LoraConfig, get_peft_model

        task = "CAUSAL_LM" if name == "llama" else "SEQ_2_SEQ_LM"
        model = get_peft_model(make_model(name), LoraConfig(task_type=task, r=2, target_modules="all-linear"))
        self.assert_accumulates(model, make_rows())

    def test_subclass(self):
        self.assert_accumulates(Subclass(make_model("t5").config), make_rows())

    @parameterized.expand(["bert", "llama_classifier", "bert2bert"])
    def test_wrapper(self, name):
        self.assert_accumulates(Wrapper(make_model(name)), make_rows(name))

    @parameterized.expand(LOSSES)
    def test_own_model(self, name):
        self.assert_accumulates(make_model(name), make_rows(name)[:14])

    @parameterized.expand(["ctc_mean", "ctc_sum"])
    def test_ctc(self, name):
        self.assert_accumulates(make_model(name), make_rows(name)[:14])

    @parameterized.expand([(3, torch.randint), (3, torch.rand), (1, torch.rand)])
    def test_problem_types(self, classes, draw):
        torch.manual_seed(0)
        labels = draw(classes, (14,)) if draw is torch.randint else draw(14, classes).squeeze()
        rows = [{"pixel_values": torch.randn(3, 8, 8), "labels": label} for label in labels]
        self.assert_accumulates(ViTForImageClassification(ViTConfig(**VIT, num_labels=classes)), rows)

    def test_captioner(self):
        decoder = make_model("bert").config
        config = VisionEncoderDecoderConfig.from_encoder_decoder_configs(ViTConfig(**VIT), decoder)
        config.pad_token_id = config.decoder_start_token_id = 0
        rows = [{"pixel_values": torch.randn(3, 8, 8), "labels": row["labels"]} for row in make_rows()]
        self.assert_accumulates(VisionEncoderDecoderModel(config), rows)

    def test_shift_is_found_in_a_batch_whose_count_does_not_show_it(self):
        rows = make_rows()
        for row in rows[:4]:
            row["labels"][0] = -100
        for name in ("shifted", "plain"):
            self.assert_accumulates(make_model(name), rows)

    def test_model_without_source(self):
        scope = {"Wrapper": Wrapper}
        exec(
            "class Cell(Wrapper):\n def forward(self, labels, **kwargs): return self.inner(labels=labels, **kwargs)",
            scope,
        )
        self.assert_accumulates(scope["Cell"](make_model("t5")), make_rows(), label_names=["labels"])

    def test_gradient_checkpointing(self):
        self.assert_accumulates(make_model("bert"), make_rows(), activation_checkpointing=True)

    @parameterized.expand(["shifted", "divides"])
    def test_compiled_model(self, name):
        self.assert_accumulates(make_model(name), make_rows(), torch_compile_backend="eager")

    @parameterized.expand(["shifted", "divides"])
    def test_compiled_loss_function(self, name):
        self.assert_accumulates(Tagger(torch.compile(LOSSES[name], backend="eager", fullgraph=True)), make_rows())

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

    def test_terms_over_different_things_keep_their_scale_with_a_warning(self):
        model = Tagger(lambda x, y, _: x[:, 0, 0].square().mean() + cross_entropy(x, y))
        with self.assertLogs(LOGGER, "WARNING"):
            loss = one_step(model, make_rows(), 4, 4)[0]
        self.assertAlmostEqual(loss / whole_batch(model, make_rows())[0], 1, delta=0.1)

    def test_loss_that_is_divided_in_part_is_left_alone_with_one_warning(self):
        model = Tagger(lambda x, y, kwargs: LOSSES["divides"](x, y, kwargs) + x.square().mean())
        with self.assertLogs(LOGGER, "WARNING") as logs:
            watched = one_step(model, make_rows(), 4, 4)
        self.assertEqual(len(logs.records), 1)
        model.returns_mean_loss = False
        torch.testing.assert_close(watched, one_step(model, make_rows(), 4, 4), rtol=0, atol=0)

    def test_subclass_that_passes_the_count_on(self):
        class AddsATerm(Trainer):
            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
                term = LOSSES["divides"](outputs["logits"], inputs["labels"], {COUNT: num_items_in_batch})
                return (loss + term) / 2

        self.assert_accumulates(make_model("bert"), make_rows(), trainer_class=AddsATerm, evaluate=False)

    def test_model_that_an_earlier_run_wrapped_in_autocast(self):
        from accelerate.utils import convert_outputs_to_fp32

        model = make_model("t5")
        model.forward = convert_outputs_to_fp32(torch.autocast("cpu", enabled=False)(model.forward))
        self.assert_accumulates(model, make_rows())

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
        from transformers.trainer_accumulation import weigh_mean_loss

        labels = torch.tensor([[5, 5], [5, -100], [5, -100]])
        loss = weigh_mean_loss(torch.tensor([2.0, 4.0]), {"labels": labels}, torch.full((2, 1), 8), n_gpu=2)
        self.assertEqual(loss.tolist(), [2.0 * 3 / 8, 4.0 * 1 / 8])

    def test_two_processes(self):
        models = ["bert", "prophetnet", "bart_decoder", "t5", "llama", "ctc_mean", "ctc_sum"]
        own = ["shifted", "class_weights", "shortcut", "divides_by_item", "plain:DiffersByProcess"]
        self.assert_two_processes_accumulate(models + own, evaluate=True)
