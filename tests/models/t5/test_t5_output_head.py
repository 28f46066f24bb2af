import json
import math
from pathlib import Path

from parameterized import parameterized

from transformers import AutoConfig, is_torch_available
from transformers.testing_utils import TestCasePlus, require_torch


if is_torch_available():
    import torch

    from transformers import AutoModelForSeq2SeqLM


FAMILY = ["t5", "mt5", "umt5"]
VOCABULARY = 384


def family_config(model_type, **kwargs):
    sizes = {"vocab_size": VOCABULARY, "d_model": 64, "d_ff": 64, "d_kv": 16, "num_heads": 2, "num_layers": 2}
    return AutoConfig.for_model(model_type, feed_forward_proj="gated-gelu", decoder_start_token_id=0, **sizes | kwargs)


def family_model(model_type, seed=0, **kwargs):
    torch.manual_seed(seed)
    return AutoModelForSeq2SeqLM.from_config(family_config(model_type, **kwargs)).eval()


def outputs_of(model):
    inputs, labels = torch.randint(2, VOCABULARY, (2, 8, 16), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        return model(input_ids=inputs, labels=labels)


class OutputHeadTestCase(TestCasePlus):
    def assert_head(self, model, tied):
        self.assertIs(model.encoder.embed_tokens.weight, model.shared.weight)
        self.assertIs(model.decoder.embed_tokens.weight, model.shared.weight)
        self.assertEqual(model.lm_head.weight is model.shared.weight, tied)
        self.assertEqual(model.config.tie_word_embeddings, tied)
        self.assertEqual("lm_head.weight" in model.all_tied_weights_keys, tied)

    def saved(self, model, **config_changes):
        folder = self.get_auto_remove_tmp_dir()
        model.save_pretrained(folder)
        path = Path(folder, "config.json")
        path.write_text(json.dumps(json.loads(path.read_text("utf-8")) | config_changes), "utf-8")
        return folder

    def load(self, folder, **kwargs):
        model, info = AutoModelForSeq2SeqLM.from_pretrained(folder, output_loading_info=True, **kwargs)
        self.assertFalse(info["missing_keys"] or info["unexpected_keys"])
        return model


@require_torch
class OutputHeadTest(OutputHeadTestCase):
    @parameterized.expand([(model_type, tied) for model_type in FAMILY for tied in (False, True)])
    def test_starts_near_uniform_and_survives_saving(self, model_type, tied):
        model = family_model(model_type, tie_word_embeddings=tied)
        self.assert_head(model, tied)
        self.assertAlmostEqual(outputs_of(model).loss.item(), math.log(VOCABULARY), delta=1.0)

        folder = self.saved(model)
        self.assertEqual(json.loads(Path(folder, "config.json").read_text("utf-8"))["tie_word_embeddings"], tied)
        loaded = self.load(folder)
        self.assert_head(loaded, tied)
        self.assertTrue(torch.equal(outputs_of(loaded).logits, outputs_of(model).logits))

    @parameterized.expand([(model_type, mean) for model_type in FAMILY for mean in (False, True)])
    def test_resize_keeps_the_head(self, model_type, mean_resizing):
        # Earlier releases wrote `tie_word_embeddings: true` beside a separate head.
        model = self.load(self.saved(family_model(model_type, tie_word_embeddings=False), tie_word_embeddings=True))
        before = outputs_of(model)
        model.resize_token_embeddings(VOCABULARY + 16, mean_resizing=mean_resizing)
        self.assert_head(model, tied=False)
        after = outputs_of(model)
        torch.testing.assert_close(after.logits[..., :VOCABULARY], before.logits)
        self.assertAlmostEqual(after.loss.item(), before.loss.item(), delta=0.1)
        self.assertTrue(torch.equal(outputs_of(self.load(self.saved(model))).logits, after.logits))

    @parameterized.expand(FAMILY)
    def test_a_checkpoint_with_one_matrix_is_tied(self, model_type):
        model = family_model(model_type)
        folder = self.saved(model, tie_word_embeddings=False, scale_decoder_outputs=False)
        loaded = self.load(folder)
        self.assert_head(loaded, tied=True)
        self.assertTrue(torch.equal(loaded.lm_head.weight, model.shared.weight))
