from parameterized import parameterized

from transformers import is_torch_available
from transformers.testing_utils import TestCasePlus, require_torch


if is_torch_available():
    import torch

    from tests.models.prophetnet.prophetnet_helper import SOURCE, TARGET, make_model


@require_torch
class ProphetNetCachePadOffsetTest(TestCasePlus):
    def cached_logits(self, model):
        cache, steps = None, []
        for token in torch.tensor(TARGET).split(1, dim=1):
            outputs = model(input_ids=torch.tensor(SOURCE), decoder_input_ids=token, cache=cache, use_cache=True)
            cache = outputs.cache
            steps.append(outputs.logits)
        return torch.cat(steps, dim=1)

    @parameterized.expand([(1,), (7,)])
    def test_padding_id_only_shifts_the_position_table(self, pad_token_id):
        shifted = make_model(pad_token_id=pad_token_id)
        for stack in (shifted.prophetnet.encoder, shifted.prophetnet.decoder):
            table = stack.position_embeddings.weight
            table.data = table.data.roll(pad_token_id, dims=0)
        torch.testing.assert_close(self.cached_logits(shifted), self.cached_logits(make_model(pad_token_id=0)))
