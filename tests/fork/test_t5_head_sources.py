"""Which head a T5 gets from each kind of config and checkpoint."""

import math

import torch
from parameterized import parameterized

from tests.models.t5.test_t5_output_head import (
    FAMILY,
    VOCABULARY,
    OutputHeadTestCase,
    family_config,
    family_model,
    outputs_of,
)
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForSeq2SeqLM,
    AutoModelForTextEncoding,
    Trainer,
    TrainingArguments,
)
from transformers.testing_utils import slow


class OutputHeadSourcesTest(OutputHeadTestCase):
    @parameterized.expand([(False, True), (True, False)])
    def test_an_overridden_flag_starts_near_uniform(self, saved_flag, tied):
        folder = self.get_auto_remove_tmp_dir()
        family_config("t5", tie_word_embeddings=saved_flag).save_pretrained(folder)
        torch.manual_seed(0)
        model = AutoModelForSeq2SeqLM.from_config(AutoConfig.from_pretrained(folder, tie_word_embeddings=tied)).eval()
        self.assert_head(model, tied)
        self.assertAlmostEqual(outputs_of(model).loss.item(), math.log(VOCABULARY), delta=1.0)
        loaded = self.load(self.saved(model))
        self.assert_head(loaded, tied)
        self.assertTrue(torch.equal(outputs_of(loaded).logits, outputs_of(model).logits))

    @parameterized.expand(["t5", "umt5"])
    def test_a_v1_1_config_saved_as_tied_asks_for_a_head(self, model_type):
        self.assert_head(family_model(model_type, tie_word_embeddings=True, scale_decoder_outputs=False), tied=False)

    def test_a_tied_checkpoint_can_be_untied_on_loading(self):
        model = family_model("t5")
        loaded = self.load(self.saved(model), tie_word_embeddings=False)
        self.assert_head(loaded, tied=False)
        self.assertTrue(torch.equal(outputs_of(loaded).logits, outputs_of(model).logits))

    @parameterized.expand(FAMILY)
    def test_models_without_a_head_share_their_embedding(self, model_type):
        model = family_model(model_type, tie_word_embeddings=False)
        folder = self.saved(model)
        for auto_class in (AutoModel, AutoModelForTextEncoding):
            loaded = auto_class.from_pretrained(folder)
            self.assertIs(loaded.encoder.embed_tokens.weight, loaded.shared.weight)
            self.assertTrue(torch.equal(loaded.shared.weight, model.shared.weight))

    @parameterized.expand([(False,), (True,)])
    def test_resume_takes_the_head_of_the_checkpoint(self, tied):
        def train(model, **kwargs):
            folder = self.get_auto_remove_tmp_dir()
            args = TrainingArguments(folder, max_steps=3, save_steps=2, use_cpu=True, disable_tqdm=True)
            rows = [{"input_ids": [i, i + 1, 1], "labels": [i + 2, 1]} for i in range(2, 34)]
            Trainer(model, args, train_dataset=rows).train(**kwargs)
            return folder

        config = family_config("t5", tie_word_embeddings=False)
        config.tie_word_embeddings = tied  # Tied is what earlier releases made of this config.
        model = AutoModelForSeq2SeqLM.from_config(config)
        folder = train(model)
        resumed = family_model("t5", seed=1, tie_word_embeddings=False)
        train(resumed, resume_from_checkpoint=f"{folder}/checkpoint-2")
        self.assert_head(resumed, tied)
        torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)

    @parameterized.expand(["lm_head", "shared"])
    def test_a_frozen_matrix_that_the_script_does_not_save_stays_separate(self, frozen):
        class SavesTrainable(Trainer):
            def _save(self, output_dir=None, state_dict=None):
                trained = {name: each.detach() for name, each in self.model.named_parameters() if each.requires_grad}
                super()._save(output_dir, trained)

        args = TrainingArguments(self.get_auto_remove_tmp_dir(), max_steps=3, save_steps=2, use_cpu=True)
        rows = [{"input_ids": [i, i + 1, 1], "labels": [i + 2, 1]} for i in range(2, 34)]
        models = [family_model("t5", tie_word_embeddings=False) for _ in range(2)]
        for model, checkpoint in zip(models, [None, f"{args.output_dir}/checkpoint-2"]):
            getattr(model, frozen).requires_grad_(False)
            SavesTrainable(model, args, train_dataset=rows).train(checkpoint)
        self.assert_head(models[1], tied=False)
        torch.testing.assert_close(models[1].state_dict(), models[0].state_dict(), rtol=0, atol=0)

    @parameterized.expand([("google-t5/t5-small", True), ("google/flan-t5-small", False)])
    @slow
    def test_released_checkpoints(self, name, tied):
        model = self.load(name)
        self.assert_head(model, tied)
        before = outputs_of(model).logits
        model.resize_token_embeddings(model.config.vocab_size + 8)
        torch.testing.assert_close(outputs_of(model).logits[..., :-8], before, rtol=1e-4, atol=1e-3)
