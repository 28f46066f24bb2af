import json
import math
from pathlib import Path

from parameterized import parameterized

from transformers import AutoConfig, Trainer, TrainingArguments, is_torch_available
from transformers.testing_utils import TestCasePlus, require_torch, slow


if is_torch_available():
    import torch

    from transformers import AutoModel, AutoModelForSeq2SeqLM, AutoModelForTextEncoding


FAMILY = ["t5", "mt5", "umt5"]
VOCABULARY = 384


def make_config(model_type, **kwargs):
    sizes = {"vocab_size": VOCABULARY, "d_model": 64, "d_ff": 64, "d_kv": 16, "num_heads": 2, "num_layers": 2}
    return AutoConfig.for_model(model_type, feed_forward_proj="gated-gelu", decoder_start_token_id=0, **sizes | kwargs)


def make_model(model_type, seed=0, **kwargs):
    torch.manual_seed(seed)
    return AutoModelForSeq2SeqLM.from_config(make_config(model_type, **kwargs)).eval()


def run(model):
    inputs, labels = torch.randint(2, VOCABULARY, (2, 8, 16), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        return model(input_ids=inputs, labels=labels)


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text(encoding="utf-8")) | changes), encoding="utf-8")


@require_torch
class OutputHeadTest(TestCasePlus):
    def assert_head(self, model, tied):
        self.assertIs(model.encoder.embed_tokens.weight, model.shared.weight)
        self.assertIs(model.decoder.embed_tokens.weight, model.shared.weight)
        self.assertEqual(model.lm_head.weight is model.shared.weight, tied)
        self.assertEqual(model.config.tie_word_embeddings, tied)
        self.assertEqual("lm_head.weight" in model.all_tied_weights_keys, tied)

    def saved(self, model, **config_changes):
        folder = self.get_auto_remove_tmp_dir()
        model.save_pretrained(folder)
        edit_config(folder, **config_changes)
        return folder

    def load(self, folder, **kwargs):
        model, info = AutoModelForSeq2SeqLM.from_pretrained(folder, output_loading_info=True, **kwargs)
        self.assertFalse(info["missing_keys"] or info["unexpected_keys"])
        return model

    @parameterized.expand([(model_type, tied) for model_type in FAMILY for tied in (False, True)])
    def test_starts_near_uniform_and_survives_saving(self, model_type, tied):
        model = make_model(model_type, tie_word_embeddings=tied)
        self.assert_head(model, tied)
        self.assertAlmostEqual(run(model).loss.item(), math.log(VOCABULARY), delta=1.0)

        folder = self.saved(model)
        self.assertEqual(
            json.loads(Path(folder, "config.json").read_text(encoding="utf-8"))["tie_word_embeddings"], tied
        )
        loaded = self.load(folder)
        self.assert_head(loaded, tied)
        self.assertTrue(torch.equal(run(loaded).logits, run(model).logits))

    @parameterized.expand([(False, True), (True, False)])
    def test_an_overridden_flag_starts_near_uniform(self, saved_flag, tied):
        folder = self.get_auto_remove_tmp_dir()
        make_config("t5", tie_word_embeddings=saved_flag).save_pretrained(folder)
        torch.manual_seed(0)
        model = AutoModelForSeq2SeqLM.from_config(AutoConfig.from_pretrained(folder, tie_word_embeddings=tied)).eval()
        self.assert_head(model, tied)
        self.assertAlmostEqual(run(model).loss.item(), math.log(VOCABULARY), delta=1.0)
        loaded = self.load(self.saved(model))
        self.assert_head(loaded, tied)
        self.assertTrue(torch.equal(run(loaded).logits, run(model).logits))

    @parameterized.expand(["t5", "umt5"])
    def test_a_v1_1_config_saved_as_tied_asks_for_a_head(self, model_type):
        self.assert_head(make_model(model_type, tie_word_embeddings=True, scale_decoder_outputs=False), tied=False)

    @parameterized.expand([(model_type, mean) for model_type in FAMILY for mean in (False, True)])
    def test_resize_keeps_the_head(self, model_type, mean_resizing):
        # Earlier releases wrote `tie_word_embeddings: true` beside a separate head.
        model = self.load(self.saved(make_model(model_type, tie_word_embeddings=False), tie_word_embeddings=True))
        before = run(model)
        model.resize_token_embeddings(VOCABULARY + 16, mean_resizing=mean_resizing)
        self.assert_head(model, tied=False)
        after = run(model)
        torch.testing.assert_close(after.logits[..., :VOCABULARY], before.logits)
        self.assertAlmostEqual(after.loss.item(), before.loss.item(), delta=0.1)
        self.assertTrue(torch.equal(run(self.load(self.saved(model))).logits, after.logits))

    @parameterized.expand(FAMILY)
    def test_a_checkpoint_with_one_matrix_is_tied(self, model_type):
        model = make_model(model_type)
        folder = self.saved(model, tie_word_embeddings=False, scale_decoder_outputs=False)
        loaded = self.load(folder)
        self.assert_head(loaded, tied=True)
        self.assertTrue(torch.equal(loaded.lm_head.weight, model.shared.weight))

    def test_a_tied_checkpoint_can_be_untied_on_loading(self):
        model = make_model("t5")
        loaded = self.load(self.saved(model), tie_word_embeddings=False)
        self.assert_head(loaded, tied=False)
        self.assertTrue(torch.equal(run(loaded).logits, run(model).logits))

    @parameterized.expand(FAMILY)
    def test_models_without_a_head_share_their_embedding(self, model_type):
        model = make_model(model_type, tie_word_embeddings=False)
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

        config = make_config("t5", tie_word_embeddings=False)
        config.tie_word_embeddings = tied  # Tied is what earlier releases made of this config.
        model = AutoModelForSeq2SeqLM.from_config(config)
        folder = train(model)
        resumed = make_model("t5", seed=1, tie_word_embeddings=False)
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
        models = [make_model("t5", tie_word_embeddings=False) for _ in range(2)]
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
        before = run(model).logits
        model.resize_token_embeddings(model.config.vocab_size + 8)
        torch.testing.assert_close(run(model).logits[..., :-8], before, rtol=1e-4, atol=1e-3)
