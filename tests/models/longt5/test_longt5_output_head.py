import math

from parameterized import parameterized

from transformers import LongT5Config, is_torch_available
from transformers.testing_utils import TestCasePlus, require_torch


if is_torch_available():
    import torch

    from transformers import LongT5ForConditionalGeneration


@require_torch
class LongT5OutputHeadTest(TestCasePlus):
    def make(self, tied):
        torch.manual_seed(0)
        sizes = {"vocab_size": 300, "d_model": 64, "d_ff": 8, "d_kv": 4, "num_layers": 1, "local_radius": 3}
        config = LongT5Config(**sizes, tie_word_embeddings=tied, decoder_start_token_id=0)
        self.inputs = dict(zip(("input_ids", "labels"), torch.randint(2, 300, (2, 8, 16))))
        return LongT5ForConditionalGeneration(config).eval()

    def reloaded(self, model):
        model.save_pretrained(folder := self.get_auto_remove_tmp_dir())
        return LongT5ForConditionalGeneration.from_pretrained(folder)

    @parameterized.expand([(True,), (False,)])
    def test_starts_near_uniform_and_survives_saving_and_resizing(self, tied):
        model = self.make(tied)
        output = model(**self.inputs)
        self.assertAlmostEqual(output.loss.item(), math.log(300), delta=1.0)
        loaded = self.reloaded(model)
        loaded.resize_token_embeddings(304)
        self.assertEqual(loaded.lm_head.weight is loaded.shared.weight, tied)
        self.assertIs(loaded.decoder.embed_tokens.weight, loaded.encoder.embed_tokens.weight)
        torch.testing.assert_close(loaded(**self.inputs).logits[..., :300], output.logits)

    def test_an_untied_config_whose_checkpoint_has_one_matrix_stays_tied(self):
        model = self.make(False)
        model.lm_head.weight, model.config.tie_word_embeddings = model.shared.weight, True
        loaded = self.reloaded(model)
        self.assertIs(loaded.lm_head.weight, loaded.shared.weight)
        torch.testing.assert_close(loaded(**self.inputs).logits, model(**self.inputs).logits)
