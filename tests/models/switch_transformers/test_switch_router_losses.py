import unittest

from parameterized import parameterized

from transformers import SwitchTransformersConfig, is_torch_available
from transformers.testing_utils import require_torch


if is_torch_available():
    import torch

    from transformers import SwitchTransformersForConditionalGeneration


@require_torch
class RouterLossesTest(unittest.TestCase):
    @parameterized.expand([(2, 2), (1, 2), (2, 3), (3, 1)])
    def test_each_stack_with_routers_adds_their_losses(self, in_encoder, in_decoder):
        # More sparse layers than layers make none.
        sparse = {"num_sparse_encoder_layers": in_encoder, "num_sparse_decoder_layers": in_decoder}
        sizes = {"vocab_size": 16, "d_model": 8, "d_ff": 8, "d_kv": 4, "num_layers": 2, "num_decoder_layers": 2}
        config = SwitchTransformersConfig(**sizes, **sparse, decoder_start_token_id=0)
        torch.manual_seed(0)
        model, tokens = SwitchTransformersForConditionalGeneration(config).eval(), torch.tensor([[5, 6, 7, 1]])
        output = model(input_ids=tokens, labels=tokens, output_router_logits=True)
        self.assertEqual([output.encoder_z_loss > 0, output.encoder_aux_loss > 0], [in_encoder <= 2] * 2)
        self.assertEqual([output.decoder_z_loss > 0, output.decoder_aux_loss > 0], [in_decoder <= 2] * 2)
        added = output.encoder_z_loss + output.encoder_aux_loss + output.decoder_z_loss + output.decoder_aux_loss
        torch.testing.assert_close(output.loss, model(input_ids=tokens, labels=tokens).loss + 0.001 * added)
