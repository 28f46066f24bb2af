from parameterized import parameterized

from transformers import ProphetNetConfig, is_torch_available
from transformers.testing_utils import TestCasePlus, require_torch


if is_torch_available():
    import torch

    from transformers import ProphetNetForCausalLM, ProphetNetForConditionalGeneration


def config_with_layers(encoder_layers, decoder_layers):
    return ProphetNetConfig(
        vocab_size=12,
        hidden_size=16,
        encoder_ffn_dim=8,
        decoder_ffn_dim=8,
        max_position_embeddings=16,
        num_encoder_layers=encoder_layers,
        num_decoder_layers=decoder_layers,
    )


@require_torch
class ProphetNetDecoderDepthTest(TestCasePlus):
    @parameterized.expand([(1, 3), (3, 1)])
    def test_cache_has_one_layer_per_decoder_layer(self, encoder_layers, decoder_layers):
        config = config_with_layers(encoder_layers, decoder_layers)
        ids = torch.tensor([[5, 6, 7]])
        for model_class in (ProphetNetForConditionalGeneration, ProphetNetForCausalLM):
            model = model_class(config).eval()
            outputs = model(input_ids=ids, labels=ids)
            self.assertEqual(len(outputs.cache), decoder_layers)
            torch.testing.assert_close(outputs.loss, model(input_ids=ids, labels=ids, use_cache=False).loss)

    @parameterized.expand([(1,), (2,)])
    def test_generate_with_a_deeper_decoder(self, num_beams):
        for model_class in (ProphetNetForConditionalGeneration, ProphetNetForCausalLM):
            model = model_class(config_with_layers(1, 3)).eval()
            generated = model.generate(torch.tensor([[5]]), num_beams=num_beams, min_new_tokens=4, max_new_tokens=4)
            self.assertEqual(generated.shape, (1, 5))

    def test_the_config_itself_is_unchanged(self):
        config = config_with_layers(1, 3)
        config.is_encoder_decoder = False
        before = config.to_dict()
        self.assertEqual(config.get_text_config(decoder=True).num_hidden_layers, 3)
        self.assertIs(config.get_text_config(), config)
        self.assertEqual(config.to_dict(), before)
