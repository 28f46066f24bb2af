import copy
import itertools
from unittest.mock import patch

from parameterized import parameterized

from transformers import AutoConfig, AutoModelForSeq2SeqLM, is_torch_available
from transformers.testing_utils import TestCasePlus, require_peft, require_torch, require_torch_gpu, slow


if is_torch_available():
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    from transformers import Trainer, TrainingArguments
    from transformers.integrations.t5_fast import step as fast_step
    from transformers.utils import onednn

SIZES = {"vocab_size": 300, "d_model": 16, "d_kv": 8, "num_heads": 3, "d_ff": 24, "num_layers": 2}
MODELS = [("t5", "relu"), ("t5", "gated-gelu"), ("t5", "silu"), ("mt5", "gated-gelu"), ("umt5", "gated-gelu")]


def make_model(model_type="t5", feed_forward_proj="relu", **options):
    torch.manual_seed(0)
    options = {**SIZES, "dropout_rate": 0.0, "relative_attention_max_distance": 20, **options}
    config = AutoConfig.for_model(model_type, feed_forward_proj=feed_forward_proj, decoder_start_token_id=0, **options)
    model = AutoModelForSeq2SeqLM.from_config(config).train()
    with torch.no_grad():
        for name, param in model.named_parameters():
            if "layer_norm" in name:
                param.uniform_(0.5, 1.5)
    return model


def make_batch(padded=True, length=27, label_length=11, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    batch = {
        "input_ids": torch.randint(1, 300, (3, length), generator=generator),
        "labels": torch.randint(1, 300, (3, label_length), generator=generator),
    }
    if padded:
        batch["labels"][0, 6:] = -100
        batch["attention_mask"] = torch.ones(3, length, dtype=torch.long)
        batch["attention_mask"][1, 20:] = batch["attention_mask"][2, :5] = 0
        batch["decoder_attention_mask"] = batch["labels"] != -100
        batch["decoder_attention_mask"][1, 3] = False
    return {name: tensor.to(device) for name, tensor in batch.items()}


def step(model, batch, autocast=None, **arguments):
    model.zero_grad()
    with torch.autocast(model.device.type, autocast, enabled=autocast is not None):
        outputs = model(**batch, **arguments)
    outputs.loss.backward()
    gradients = {name: param.grad for name, param in model.named_parameters() if param.requires_grad}
    return outputs, {"loss": outputs.loss.detach(), **gradients}


class FastTrainingCase(TestCasePlus):
    def setUp(self):
        super().setUp()
        # It would outlast the test.
        patcher = patch.object(fast_step, "keep_freed_memory")
        self.keep_freed_memory = patcher.start()
        self.addCleanup(patcher.stop)

    def assert_near(self, actual, expected, tolerance=1e-4):
        self.assertEqual(actual.keys(), expected.keys())
        for name, wanted in expected.items():
            self.assertFalse(actual[name].is_sparse, name)
            self.assertLessEqual((actual[name] - wanted).float().norm(), tolerance * wanted.float().norm(), name)

    def assert_fast_equals_plain(self, model, batch, tolerance=1e-4, autocast=None, **options):
        _, expected = step(model, batch, autocast)
        model.enable_fast_training(**options)
        outputs, actual = step(model, batch, autocast)
        self.assertEqual(list(outputs), ["loss"])
        self.assert_near(actual, expected, tolerance)


@require_torch
class FastEqualsPlainTest(FastTrainingCase):
    @parameterized.expand([(*model, padded) for model in MODELS for padded in (False, True)])
    def test_loss_and_gradients(self, model_type, feed_forward_proj, padded):
        self.assert_fast_equals_plain(make_model(model_type, feed_forward_proj), make_batch(padded))

    @parameterized.expand(MODELS)
    def test_through_onednn_and_head_by_head(self, *model):
        with (
            patch.multiple(onednn, _beats_mkl=torch.backends.mkldnn.is_available, MIN_MULTIPLICATIONS=1),
            patch("transformers.integrations.t5_fast.ops_cpu.MIN_HEAD_MULTIPLICATIONS", 1),
        ):
            self.assert_fast_equals_plain(make_model(*model), make_batch())

    @parameterized.expand(MODELS)
    def test_with_the_operations_of_accelerators(self, *model):
        with patch.object(fast_step, "CpuTrainingOps", fast_step.TrainingOps):
            self.assert_fast_equals_plain(make_model(*model), make_batch())

    def test_bfloat16(self):
        self.assert_fast_equals_plain(make_model("t5", "gated-gelu"), make_batch(), 0.08, autocast=torch.bfloat16)
        self.assert_fast_equals_plain(make_model("t5", "gated-gelu").bfloat16(), make_batch(), 0.08)

    def test_untied_unscaled_head_and_deeper_decoder(self):
        model = make_model(tie_word_embeddings=False, num_decoder_layers=3)
        model.lm_head.weight = torch.nn.Parameter(torch.randn(300, 16) / 4)
        self.assert_fast_equals_plain(model, make_batch())

    def test_untied_decoder_embedding(self):
        model = make_model()
        model.decoder.embed_tokens.weight = torch.nn.Parameter(torch.randn(300, 16))
        self.assert_fast_equals_plain(model, make_batch())

    def test_given_decoder_inputs(self):
        batch = make_batch()
        self.assert_fast_equals_plain(make_model(), {**batch, "decoder_input_ids": batch["input_ids"][:, :11]})

    def test_one_token(self):
        model, batch = make_model(), make_batch(False, 1, 1)
        expected = step(model, batch)[1]
        model.enable_fast_training()
        torch.testing.assert_close(step(model, batch)[1], expected)

    @parameterized.expand([("encoder",), ("shared",)])
    def test_frozen_part(self, name):
        model = make_model()
        getattr(model, name).requires_grad_(False)
        self.assert_fast_equals_plain(model, make_batch())

    @parameterized.expand([("t5",), ("mt5",), ("umt5",)])
    def test_z_loss_is_added_in_training_only(self, model_type):
        model, batch = make_model(model_type), make_batch()
        plain = model(**batch)
        term = plain.logits[batch["labels"] != -100].logsumexp(-1).square().mean()
        model.enable_fast_training(z_loss=0.01)
        _, fast = step(model, batch)
        torch.testing.assert_close(fast["loss"], plain.loss + 0.01 * term)
        self.assert_near(fast, step(model, batch, output_logits=True)[1])
        torch.testing.assert_close(model.eval()(**batch).loss, plain.loss)


@require_torch
class FastDropoutTest(FastTrainingCase):
    @parameterized.expand(itertools.product(["relu", "gated-gelu"], ["CpuTrainingOps", "TrainingOps"]))
    def test_drops_in_the_same_places(self, feed_forward_proj, ops_name):
        """With torch's dropout in place of the cheaper one, both paths draw the same masks from one seed."""
        model, batch = make_model("t5", feed_forward_proj, dropout_rate=0.2), make_batch()
        model.decoder.block[1].layer[1].eval()
        torch.manual_seed(1)
        _, expected = step(model, batch)

        def sample_like_torch(count, size, p):
            return [(torch.nn.functional.dropout(torch.ones(size), p) == 0).nonzero()[:, 0] for _ in range(count)]

        model.enable_fast_training()
        torch.manual_seed(1)
        with (
            patch.object(fast_step, "CpuTrainingOps", getattr(fast_step, ops_name)),
            patch("transformers.integrations.t5_fast.ops_cpu.sample_dropped", sample_like_torch),
        ):
            self.assert_near(step(model, batch)[1], expected)

    @parameterized.expand([(False,), (True,)])
    def test_gradient_checkpointing_keeps_less_and_changes_nothing(self, use_reentrant):
        model, batch = make_model(dropout_rate=0.2), make_batch()
        model.enable_fast_training()

        def run():
            saved = []
            torch.manual_seed(1)
            with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
                model(**batch)
            torch.manual_seed(1)
            return sum(saved), step(model, batch)[1]

        saved_without, expected = run()
        model.activation_checkpointing_enable({"use_reentrant": use_reentrant})
        saved_with, actual = run()
        self.assert_near(actual, expected)
        self.assertLess(saved_with, saved_without / 2)


@require_torch
class OrdinaryPathTest(FastTrainingCase):
    def setUp(self):
        super().setUp()
        self.plain, self.batch = make_model(), make_batch()
        self.model = copy.deepcopy(self.plain)
        self.model.enable_fast_training()
        fast_step.logger.warning_once.cache_clear()

    def test_callers_who_want_logits_get_them(self):
        expected = self.plain(**self.batch).logits
        self.assertTrue(torch.equal(self.model(**self.batch, output_logits=True).logits, expected))
        labels = self.batch.pop("labels")
        shifted = self.model.prepare_decoder_input_ids_from_labels(labels)
        self.assertTrue(torch.equal(self.model(**self.batch, decoder_input_ids=shifted).logits, expected))
        torch.testing.assert_close(self.model.eval()(**self.batch, labels=labels).logits, expected)
        self.model.train().disable_fast_training()
        self.assertTrue(torch.equal(self.model(**self.batch, labels=labels).logits, expected))

    def assert_ordinary(self, reason, **arguments):
        with self.assertLogs(fast_step.logger, "WARNING") as logs:
            outputs = self.model(**{**self.batch, **arguments})
        self.assertIn(reason, logs.output[0])
        self.assertIsNotNone(outputs.logits)
        return outputs

    def test_a_forward_of_ones_own(self):
        class Own(type(self.model)):
            def forward(self, **inputs):
                return super().forward(**inputs)

        self.model.__class__ = Own
        self.assert_ordinary("Own")

    def test_a_module_swapped_for_another_of_torchs(self):
        self.model.encoder.final_layer_norm = torch.nn.LayerNorm(16)
        self.assert_ordinary("encoder.final_layer_norm")

    def test_arguments_that_it_cannot_serve(self):
        self.assertEqual(
            len(self.assert_ordinary("output_hidden", output_hidden_states=True).decoder_hidden_states), 3
        )
        self.assertIsNotNone(self.assert_ordinary("use_cache", use_cache=True).cache)
        self.assert_ordinary("input_ids", input_ids=None, inputs_embeds=torch.randn(3, 27, 16))
        self.assert_ordinary("encoder_outputs", encoder_outputs=(torch.randn(3, 27, 16),))
        self.assert_ordinary("attention mask", attention_mask=torch.zeros(3, 1, 1, 27))
        self.assertEqual(len(self.model(**self.batch, return_dict=False)), 1)

    def test_a_hook_is_called(self):
        calls = []
        hook = self.model.encoder.block[1].register_forward_hook(lambda *_: calls.append(1))
        self.assert_ordinary("`encoder.block.1` has a hook")
        self.assertEqual(calls, [1])
        hook.remove()
        self.assertIsNone(self.model(**self.batch).logits)

    def test_memory_is_kept_unless_declined(self):
        self.model.enable_fast_training(keep_memory=False)
        self.model(**self.batch)
        self.keep_freed_memory.assert_not_called()
        self.model.enable_fast_training()
        self.model(**self.batch)
        self.keep_freed_memory.assert_called_once()

    def test_float16_weights(self):
        self.model.half()
        self.assert_ordinary("float16")

    @require_peft
    def test_lora_is_trained(self):
        from peft import LoraConfig, get_peft_model

        self.model = get_peft_model(self.model, LoraConfig(target_modules=["q"]))
        self.assert_ordinary("SelfAttention.q").loss.backward()
        self.assertGreater(self.model.encoder.block[0].layer[0].SelfAttention.q.lora_B.default.weight.grad.norm(), 0)

    def test_a_mask_of_another_length_is_refused(self):
        with self.assertRaisesRegex(ValueError, r"shape \(3, 1\).*shape \(3, 27\)"):
            self.model(**{**self.batch, "attention_mask": torch.ones(3, 1)})

    @parameterized.expand([(-1e-4,), (float("nan"),), (float("inf"),)])
    def test_a_bad_z_loss_is_refused(self, z_loss):
        with self.assertRaisesRegex(ValueError, "z_loss"):
            self.model.enable_fast_training(z_loss=z_loss)

    def test_trainer_reaches_the_same_weights_and_saves_the_same_config(self):
        batch = make_batch(padded=False)
        rows = [{name: tensor[row] for name, tensor in batch.items()} for row in (0, 1, 2, 0)]
        results, calls = [], []
        self.model.register_forward_hook(lambda model, _, outputs: calls.append((model.training, "logits" in outputs)))
        for model in (self.model, self.plain):
            arguments = TrainingArguments(
                self.get_auto_remove_tmp_dir(),
                per_device_train_batch_size=2,
                gradient_accumulation_steps=2,
                max_steps=2,
                optim="sgd",
                learning_rate=0.1,
                max_grad_norm=0,
                use_cpu=True,
                disable_tqdm=True,
            )
            trainer = Trainer(model, arguments, train_dataset=rows)
            trainer.train()
            results.append({"loss": torch.tensor(trainer.evaluate(rows)["eval_loss"]), **model.state_dict()})
        self.assert_near(*results)
        self.assertEqual(set(calls), {(True, False), (False, True)})
        self.assertEqual(self.model.config.to_dict(), self.plain.config.to_dict())


@require_torch
class FastCompileTest(FastTrainingCase):
    def setUp(self):
        super().setUp()
        torch.compiler.reset()
        self.addCleanup(torch.compiler.reset)

    def test_the_whole_model_is_one_graph(self):
        model, batch = make_model("t5", "gated-gelu", num_layers=1), make_batch()
        model.enable_fast_training(z_loss=1e-4)
        _, expected = step(model, batch)
        model.compile(backend="aot_eager", fullgraph=True)
        outputs, actual = step(model, batch)
        self.assertIsNone(outputs.logits)
        self.assert_near(actual, expected)

    def test_all_blocks_of_a_stack_share_one_unbroken_graph(self):
        model, graphs = make_model(num_layers=3), []

        def compiled(function):
            return torch.compile(function, backend=backend, fullgraph=True)

        def backend(graph, _):
            graphs.append(graph)
            return graph

        with (
            patch("transformers.integrations.t5_fast.layers.compile_or_eager", compiled),
            patch("transformers.loss.loss_chunked.compile_or_eager", lambda function: function),
        ):
            self.assert_fast_equals_plain(model, make_batch(), compile=True)
        self.assertEqual(len(graphs), 2)

    @parameterized.expand(MODELS)
    def test_reads_no_value_from_the_device(self, *model):
        """With the operations that a GPU runs, none may return a value, or a shape that depends on values."""
        model, batch, seen = make_model(*model, dropout_rate=0.1), make_batch(), set()

        class Record(TorchDispatchMode):
            def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
                seen.add(operator)
                return operator(*args, **kwargs or {})

        model.enable_fast_training(z_loss=1e-4)
        with Record():
            step(model, batch, torch.bfloat16)
        self.assertIn(torch.ops.aten.mm.default, seen)
        waiting = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        self.assertEqual([operator for operator in seen if waiting.intersection(operator.tags)], [])

    @slow
    def test_with_inductor(self):
        self.assert_fast_equals_plain(make_model("t5", "gated-gelu"), make_batch(), compile=True, tolerance=1e-3)

    @parameterized.expand([("padded", True, True), ("unpadded", False, True), ("eager", True, False)])
    @require_torch_gpu
    def test_on_a_gpu_without_waiting_for_it(self, _, padded, compile):
        model = make_model("t5", "gated-gelu", d_model=64, d_kv=64, d_ff=128).cuda()
        model.lm_head.weight = torch.nn.Parameter(torch.randn(300, 64, device="cuda"))
        batch = make_batch(padded, length=160, label_length=38, device="cuda")
        self.assert_fast_equals_plain(model, batch, 0.08, autocast=torch.bfloat16, compile=compile)
        self.addCleanup(torch.cuda.set_sync_debug_mode, "default")
        torch.cuda.set_sync_debug_mode("error")
        step(model, batch, torch.bfloat16)
