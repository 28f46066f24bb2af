import itertools

from parameterized import parameterized

from transformers import is_torch_available
from transformers.testing_utils import TestCasePlus, require_torch


SPARSE_FAMILIES = ["big_bird", "bigbird_pegasus"]

if is_torch_available():
    import torch

    from tests.models.big_bird.big_bird_test_models import encoder_of, gradients, padded_batch, tiny_model

    class LargestTensor(torch.overrides.TorchFunctionMode):
        size = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                self.size = max(self.size, result.numel())
            return result


@require_torch
class BigBirdAttentionWeightsTest(TestCasePlus):
    @parameterized.expand(SPARSE_FAMILIES)
    def test_no_tensor_is_quadratic_in_the_length(self, family):
        encoder = encoder_of(tiny_model(family, max_position_embeddings=512))
        with LargestTensor() as largest:
            encoder(padded_batch(512)["input_ids"][:1])
        self.assertLess(largest.size, 512 * 512 / 2)

    @parameterized.expand(itertools.product(SPARSE_FAMILIES, ["argument", "config"]))
    def test_weights_are_returned_on_request(self, family, asked_by):
        encoder = encoder_of(tiny_model(family))
        input_ids = padded_batch(96)["input_ids"][:1]
        plain = encoder(input_ids)
        encoder.config.output_attentions = asked_by == "config"
        asked = encoder(input_ids, **({"output_attentions": True} if asked_by == "argument" else {}))

        self.assertIsNone(plain.attentions)
        torch.testing.assert_close(torch.stack(asked.attentions)[..., 0, :].sum(-1), torch.ones(2, 1, 2))
        torch.testing.assert_close(asked.last_hidden_state, plain.last_hidden_state, rtol=0, atol=0)

    @parameterized.expand(SPARSE_FAMILIES)
    def test_weights_can_be_requested_under_checkpointing(self, family):
        plain, checkpointed = tiny_model(family), tiny_model(family)
        checkpointed.activation_checkpointing_enable()
        plain(**padded_batch(96)).loss.backward()
        output = checkpointed(**padded_batch(96), output_attentions=True)
        output.loss.backward()
        self.assertEqual(output["attentions" if family == "big_bird" else "encoder_attentions"][0].shape[-1], 96)
        torch.testing.assert_close(gradients(checkpointed), gradients(plain))
