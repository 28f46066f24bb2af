from parameterized import parameterized

from transformers import ProphetNetConfig, is_torch_available, logging
from transformers.testing_utils import CaptureLogger, TestCasePlus, require_torch, torch_device


if is_torch_available():
    import torch

    from transformers import ProphetNetForCausalLM, ProphetNetForConditionalGeneration


def model_with_positions(positions, model_class=None, **settings):
    for side in ("encoder", "decoder"):
        settings |= {f"num_{side}_layers": 1, f"num_{side}_attention_heads": 1, f"{side}_ffn_dim": 8}
    config = ProphetNetConfig(vocab_size=12, hidden_size=8, max_position_embeddings=positions, **settings)
    return (model_class or ProphetNetForConditionalGeneration)(config).to(torch_device).eval()


def tokens_of_length(length):
    return torch.full((1, length), 5, device=torch_device)


@require_torch
class ProphetNetLengthChecksTest(TestCasePlus):
    @parameterized.expand([(512, 0, 510), (32, 0, 30), (32, 3, 27)])
    def test_longest_labels(self, positions, pad_token_id, limit):
        model = model_with_positions(positions, pad_token_id=pad_token_id)
        with self.assertRaisesRegex(ValueError, f"at most {limit} tokens.*got {limit + 1}"):
            model(input_ids=tokens_of_length(4), labels=tokens_of_length(limit + 1))
        # On a GPU this also shows that no device-side assertion has fired.
        self.assertTrue(model(input_ids=tokens_of_length(4), labels=tokens_of_length(limit)).loss.isfinite())

    def test_embeddings_and_the_decoder_alone_are_checked(self):
        with self.assertRaisesRegex(ValueError, "at most 14 tokens"):
            model_with_positions(16)(
                input_ids=tokens_of_length(4), decoder_inputs_embeds=torch.zeros(1, 40, 8, device=torch_device)
            )
        with self.assertRaisesRegex(ValueError, "at most 14 tokens"):
            model_with_positions(16, ProphetNetForCausalLM)(tokens_of_length(15))

    @parameterized.expand([(True,), (False,)])
    def test_longest_generation(self, use_cache):
        model = model_with_positions(16, eos_token_id=None)
        self.assertEqual(model.generate(tokens_of_length(4), max_length=15, use_cache=use_cache).shape, (1, 15))
        with self.assertRaisesRegex(ValueError, "`max_length` of at most 15"):
            model.generate(tokens_of_length(4), max_length=16, use_cache=use_cache)

    def test_long_source_warns_once(self):
        model = model_with_positions(16)
        logging.warning_once.cache_clear()
        with CaptureLogger(logging.get_logger("transformers.models.prophetnet")) as log:
            model(input_ids=tokens_of_length(16), labels=tokens_of_length(4))
        self.assertEqual(log.out, "")
        with CaptureLogger(logging.get_logger("transformers.models.prophetnet")) as log:
            for length in (17, 40):
                self.assertTrue(model(input_ids=tokens_of_length(length), labels=tokens_of_length(4)).loss.isfinite())
        self.assertEqual(log.out.count("longer than ProphetNet's 16 positions"), 1)
