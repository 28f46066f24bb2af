import math

import torch
from parameterized import parameterized

from tests.models.t5.test_t5_output_head import VOCABULARY, OutputHeadTestCase, family_config, family_model, outputs_of


class SubclassOutputHeadTest(OutputHeadTestCase):
    @parameterized.expand([("t5", False), ("mt5", True)])
    def test_a_subclass_starts_near_uniform_too_and_keeps_what_it_loads(self, model_type, tied):
        class Own(type(family_model(model_type))):
            pass

        model = Own(family_config(model_type, tie_word_embeddings=tied)).eval()
        self.assertAlmostEqual(outputs_of(model).loss.item(), math.log(VOCABULARY), delta=1.0)
        model.decoder.final_layer_norm.weight.data.add_(1)
        self.assertTrue(
            torch.equal(outputs_of(Own.from_pretrained(self.saved(model))).logits, outputs_of(model).logits)
        )
