import itertools

from parameterized import parameterized

from transformers import is_torch_available, logging
from transformers.testing_utils import TestCasePlus, require_torch


FAMILIES = ["big_bird", "bigbird_pegasus"]

if is_torch_available():
    import torch

    from tests.models.big_bird.big_bird_test_models import (
        LONGEST_SHORT,
        encoder_of,
        gradients,
        padded_batch,
        tiny_model,
    )
    from transformers import BigBirdForCausalLM


@require_torch
class BigBirdShortBatchTest(TestCasePlus):
    @parameterized.expand(itertools.product(FAMILIES, [False, True]))
    def test_outputs_do_not_depend_on_earlier_batches(self, family, training):
        model = tiny_model(family, dropout=0.1).train(training)
        for length in (5, 96, LONGEST_SHORT, LONGEST_SHORT + 1):
            attention_type = "original_full" if length <= LONGEST_SHORT else "block_sparse"
            fresh = tiny_model(family, dropout=0.1, attention_type=attention_type).train(training)
            logits = []
            for each in (model, fresh):
                torch.manual_seed(1)
                logits.append(each(**padded_batch(length)).logits)
            torch.testing.assert_close(*logits, rtol=0, atol=0)

    @parameterized.expand(FAMILIES)
    def test_model_is_left_as_it_was_and_nothing_is_logged(self, family):
        model = tiny_model(family)
        modules = list(model.modules())
        with self.assertNoLogs(logging.get_logger("transformers"), "WARNING"):
            model(**padded_batch(20))
        self.assertEqual(list(model.modules()), modules)
        self.assertEqual({getattr(module, "attention_type", None) for module in modules}, {None, "block_sparse"})

    @parameterized.expand(itertools.product(FAMILIES, [False, True]))
    def test_checkpointing_replays_each_forward_with_its_own_attention(self, family, use_reentrant):
        plain, checkpointed = tiny_model(family, dropout=0.1), tiny_model(family, dropout=0.1)
        checkpointed.activation_checkpointing_enable({"use_reentrant": use_reentrant})
        for model in (plain, checkpointed):
            torch.manual_seed(1)
            sum(model(**padded_batch(length)).loss for length in (96, 20, 64)).backward()
        torch.testing.assert_close(gradients(checkpointed), gradients(plain))

    @parameterized.expand(FAMILIES)
    def test_short_input_returns_its_attention_weights(self, family):
        input_ids = padded_batch(20)["input_ids"][:1]
        sparse, full = (tiny_model(family, attention_type=kind) for kind in ("block_sparse", "original_full"))
        found, expected = (encoder_of(each)(input_ids, output_attentions=True).attentions for each in (sparse, full))
        self.assertEqual(len(found), 2)
        torch.testing.assert_close(found, expected)

    @parameterized.expand(FAMILIES)
    def test_attention_type_can_still_be_set(self, family):
        model = tiny_model(family)
        for kind in ("original_full", "block_sparse"):
            encoder_of(model).set_attention_type(kind)
            fresh = tiny_model(family, attention_type=kind)
            for length in (20, 96):
                torch.testing.assert_close(model(**padded_batch(length)).logits, fresh(**padded_batch(length)).logits)

    def test_decoder_still_becomes_causal(self):
        model = BigBirdForCausalLM(tiny_model(is_decoder=True).config).eval()
        input_ids = padded_batch(96)["input_ids"][:1]
        start = model(input_ids[:, :20]).logits
        torch.testing.assert_close(model(input_ids).logits[:, :20], start, rtol=1e-4, atol=1e-4)
