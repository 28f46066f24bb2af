"""More families, wrappers and losses than the patch brings to upstream's tests."""

import torch
from parameterized import parameterized
from torch import nn

from tests.fork.accumulation_sweep import compare
from tests.trainer.accumulation_helper import (
    BERT,
    COUNT,
    LOGGER,
    LOSSES,
    AccumulationCase,
    Tagger,
    make_model,
    make_rows,
    one_step,
    whole_batch,
)
from tests.trainer.test_trainer_step_loss import OwnLoss
from transformers import (
    BertForPreTraining,
    T5ForConditionalGeneration,
    Trainer,
    TrainingArguments,
    VisionEncoderDecoderConfig,
    VisionEncoderDecoderModel,
    ViTConfig,
    ViTForImageClassification,
)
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


VIT = BERT | {"image_size": 8, "patch_size": 4}


@require_torch
@require_accelerate
class AccumulationCasesTest(AccumulationCase):
    @parameterized.expand(["big_bird", "bigbird_pegasus", "bart", "mt5", "umt5", "longt5", "switch_transformers"])
    def test_four_by_four_equals_sixteen(self, name):
        self.assert_accumulates(make_model(name), make_rows(name))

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
    def test_compiled_loss_function(self, name):
        self.assert_accumulates(Tagger(torch.compile(LOSSES[name], backend="eager", fullgraph=True)), make_rows())

    def test_library_model_with_terms_over_different_things_keeps_its_scale(self):
        model = BertForPreTraining(make_model("bert").config)
        rows = [{**row, "next_sentence_label": n % 2} for n, row in enumerate(make_rows())]
        with self.assertLogs(LOGGER, "WARNING"):
            loss = one_step(model, rows, 4, 4)[0]
        self.assertAlmostEqual(loss / whole_batch(model, rows)[0], 1, delta=0.01)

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

    @parameterized.expand([(OwnLoss,), (Trainer,)])
    def test_compiled_model_runs_once_a_batch(self, base):
        calls = []

        class Counts(base):
            def compute_loss(self, *args, **kwargs):
                calls.append("compute_loss")
                return super().compute_loss(*args, **kwargs)

        model, rows = make_model("plain"), make_rows()
        expected = whole_batch(model, rows)
        model.register_forward_hook(torch.compiler.disable(lambda *_: calls.append("hook")))
        self.assert_same_step(
            one_step(model, rows, 4, 4, Counts, evaluate=False, torch_compile_backend="eager"), expected
        )
        self.assertEqual(calls, ["compute_loss", "hook"] * 4)
        calls.clear()
        self.assert_same_step(one_step(model, rows, 4, 4, evaluate=False, torch_compile_backend="eager"), expected)
        self.assertEqual(calls, ["hook"] * 4)

    def test_compute_loss_runs_once_a_batch_under_data_parallel(self):
        calls = []

        class Parallel(OwnLoss):
            def _wrap_model(self, model, *args, **kwargs):
                return nn.DataParallel(model)

            def compute_loss(self, *args, **kwargs):
                calls.append(None)
                return super().compute_loss(*args, **kwargs)

        self.assert_accumulates(make_model("plain"), make_rows(), trainer_class=Parallel, evaluate=False)
        self.assertEqual(len(calls), 4)

    def test_resume_is_exact_although_compiled_code_draws_other_masks(self):
        class Draws(nn.Module):
            def forward(self, hidden):
                return hidden * torch.rand(2)[int(torch.compiler.is_compiling())]

        folder, weights = self.get_auto_remove_tmp_dir(), []
        options = {"max_steps": 2, "save_steps": 1, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 4}
        for checkpoint in (None, f"{folder}/checkpoint-1"):
            torch.manual_seed(0)
            model = Tagger(LOSSES["plain"], Draws())
            args = TrainingArguments(folder, torch_compile_backend="eager", use_cpu=True, **options)
            OwnLoss(model, args, train_dataset=make_rows()).train(checkpoint)
            weights.append(model.layers[0].weight)
        self.assertTrue(torch.equal(*weights))

    def test_training_step_that_divides_by_hand_is_not_divided_again(self):
        class OwnStep(Trainer):
            def training_step(self, model, inputs, num_items_in_batch=None):
                loss = self.compute_loss(model, inputs, num_items_in_batch=num_items_in_batch) / 4
                loss.backward()
                return loss.detach()

        self.assert_accumulates(make_model("llama_classifier"), make_rows("classifier"), trainer_class=OwnStep)

    @parameterized.expand(
        [
            ("causal", "JetMoeForCausalLM"),
            ("causal", "Qwen3MoeForCausalLM"),
            ("multimodal", "Qwen3VLMoeForConditionalGeneration"),
            ("seq2seq", "SwitchTransformersForConditionalGeneration"),
            ("seq2seq", "NllbMoeForConditionalGeneration"),
        ]
    )
    def test_router_losses(self, task, name):
        self.assertEqual(compare(f"{task}/routers", name)[0], "exact")

    def test_model_that_an_earlier_run_wrapped_in_autocast(self):
        from accelerate.utils import convert_outputs_to_fp32

        model = make_model("t5")
        model.forward = convert_outputs_to_fp32(torch.autocast("cpu", enabled=False)(model.forward))
        self.assert_accumulates(model, make_rows())
