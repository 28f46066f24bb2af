"""Every family, with every objective."""

import math
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from parameterized import parameterized
from safetensors.torch import load_file

from tests.pretraining.families_helper import BART, FAMILIES, each_family, objectives_of
from tests.pretraining.pretrain_helper import SHORT, PretrainCase, read, weights
from transformers import (
    AutoModelForSeq2SeqLM,
    BartConfig,
    BartForConditionalGeneration,
    BertConfig,
    EncoderDecoderConfig,
    MBartTokenizer,
    PegasusForConditionalGeneration,
)
from transformers.testing_utils import slow


PAIRS = [(family, objective) for family in FAMILIES for objective in objectives_of(family)]
QUICK = each_family(2)


class SeesItsLabels(PegasusForConditionalGeneration):
    def forward(self, input_ids, labels, **kwargs):
        return super().forward(input_ids, decoder_input_ids=labels, labels=labels, **kwargs)


class FamiliesTest(PretrainCase):
    def train(self, family, **changes):
        return self.call(**{**SHORT, **FAMILIES[family], "train_file": "corpus.txt", **changes})

    def learns_and_resumes(self, family, objective):
        # Few of a masked row's tokens have a label.
        rows = {"per_device_train_batch_size": 16} if objective == "mlm" else {}
        flags = {"objective": objective, "max_steps": 8, "save_steps": 4, "logging_steps": 1, "eval_on_start": True}
        run = self.train(family, **flags, **rows)
        untrained, first, *_ = read("out/trainer_state.json")["log_history"]
        self.assertAlmostEqual(first["loss"], math.log(len(run.tokenizer)), delta=1.2)
        self.assertLess(run.metrics["eval_loss"], untrained["eval_loss"] - 0.005)
        resumed = self.call(resume_from_checkpoint="out/checkpoint-4", output_dir="again")
        self.assertEqual((self.steps, weights("again")), ([5, 6, 7, 8], weights("out")))
        self.assertEqual(resumed.metrics["eval_loss"], run.metrics["eval_loss"])
        # The saved model is the trained one, and takes its objective along.
        score = self.call("out", do_eval=True, train_file="corpus.txt", max_eval_samples=4, output_dir="score")
        self.assertAlmostEqual(score.metrics["eval_loss"], run.metrics["eval_loss"], places=5)

    @parameterized.expand(QUICK)
    def test_the_loss_starts_near_uniform_and_falls_and_a_resume_is_exact(self, family, objective):
        self.learns_and_resumes(family, objective)

    @parameterized.expand([pair for pair in PAIRS if pair not in QUICK])
    @slow
    @pytest.mark.sweep
    def test_the_other_pairs(self, family, objective):
        self.learns_and_resumes(family, objective)

    @parameterized.expand(
        [("v1_1", "span", "bart"), ("longt5", "span", "prefix_lm"), ("switch", "span", "ul2")]
        + [("t5gemma", "bart", "span"), ("bart", "bart", "ul2"), ("mbart", "bart", "bart")]
    )
    def test_a_checkpoint_continues_with_any_objective(self, family, first, then):
        before = self.train(family, objective=first, max_steps=2)
        flags = SHORT | {"output_dir": "more", "train_file": "corpus.txt", "objective": then, "max_steps": 2}
        after = self.call("out", **flags)
        self.assertLessEqual(before.tokenizer.get_vocab().items(), after.tokenizer.get_vocab().items())
        old, new = load_file("out/model.safetensors"), load_file("more/model.safetensors")
        moved = torch.stack(
            [(new[name][: len(old[name])] - old[name]).abs().max() for name in old if "bias" not in name]
        )
        self.assertTrue(0 < moved.max() < 0.1)
        self.call(resume_from_checkpoint="more", max_steps=3)
        last = torch.tensor([[len(after.tokenizer) - 1] * 4])
        self.assertTrue(AutoModelForSeq2SeqLM.from_pretrained("more")(last, labels=last).loss.isfinite())

    @parameterized.expand([("t5", "span"), ("switch", "span"), ("t5gemma", "span"), ("mbart", "bart")])
    def test_the_default_objective_is_the_familys(self, family, objective):
        self.train(family, max_steps=1)
        self.assertEqual(read("out/run_flags.json")["plan"]["objective"], objective)

    def test_switch_trains_with_its_router_losses_and_keeps_routers_from_muon(self):
        losses = []
        for weight in (0.0, 1.0):
            overrides = f"{FAMILIES['switch']['config_overrides']},router_aux_loss_coef={weight}"
            run = self.train(
                "switch", config_overrides=overrides, max_steps=1, optim="muon", output_dir=f"out-{weight}"
            )
            losses.append(run.metrics["train_loss"])
        # A balanced router's loss is 1, in each stack.
        self.assertAlmostEqual(losses[1] - losses[0], 2, delta=0.7)
        names = {weight: name for name, weight in run.model.named_parameters()}
        taken = " ".join(names[weight] for weight in self.watcher.group["params"])
        self.assertEqual(("experts" in taken, "router" in taken), (True, False))

    @parameterized.expand([({},), ({"optim": "adamw_rms"},), ({"adafactor": True, "learning_rate": 0.01},)])
    def test_t5gemmas_norms_move(self, flags):
        model = self.train("t5gemma", **flags).model
        self.assertGreater(model.model.decoder.norm.weight.abs().max(), 0.002)
        self.call(resume_from_checkpoint="out/checkpoint-2", output_dir="again")
        self.assertEqual(weights("again"), weights("out"))

    def test_a_wider_bart_gets_a_lower_rate_and_keeps_it(self):
        flags = {"config_overrides": f"{BART},d_model=200", "lr_scheduler_type": "constant", "max_steps": 3}
        self.train("bart", **flags, kill_at=3)
        with patch("transformers.pretraining.settings.recipe._RATES_WIDTH", 1):
            self.train("bart", **flags)
        self.assertEqual(self.watcher.rates, [0.0024])

    def test_mbart_trains_and_generates_from_its_language_code(self):
        pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *"abcdefgh", "<mask>"]
        MBartTokenizer(vocab=[(piece, 0.0) for piece in pieces]).save_pretrained("codes")
        self.assert_refused("german", self.train, family="mbart", tokenizer_name="codes", src_lang="german")
        self.assert_refused("src_lang", self.train, family="mbart", src_lang="de_DE")
        self.assert_refused("--src_lang", self.train, family="mbart", tokenizer_name="codes")
        self.train("mbart", tokenizer_name="codes", src_lang="de_DE", max_steps=1)
        run = self.train("mbart", tokenizer_name="codes", src_lang="de_DE", max_steps=1)
        inputs, code = run.tokenizer("a <mask>", return_tensors="pt"), run.tokenizer.get_vocab()["de_DE"]
        self.assertEqual((inputs.input_ids[0, -1], run.model.generate(**inputs, max_new_tokens=1)[0, 0]), (code, code))

    def test_a_model_object_takes_the_tokenizers_special_tokens(self):
        sizes = {name: int(value) for name, value in (item.split("=") for item in BART.split(","))}
        model = BartForConditionalGeneration(BartConfig(**sizes))
        self.call(model, objective="span", train_file="corpus.txt", **SHORT)
        saved = AutoModelForSeq2SeqLM.from_pretrained("out")
        for each in (model.config, saved.config, saved.generation_config):
            self.assertEqual((each.pad_token_id, each.eos_token_id, each.decoder_start_token_id), (0, 1, 1))
        self.assertGreater(saved.model.shared.weight[1].abs().max(), 0)

    def test_examples_beyond_the_learned_positions_are_refused_before_the_corpus_is_read(self):
        overrides = f"{BART},max_position_embeddings=31"
        self.assert_refused("max_position_embeddings", self.train, family="bart", config_overrides=overrides)
        self.assertFalse(Path(".cache").exists())

    @parameterized.expand(["pegasus", "marian", "encoder-decoder"])
    def test_another_family_trains(self, model_type):
        flags = {"model_type": model_type, "config_overrides": BART}
        if model_type == "encoder-decoder":
            parts = [
                BertConfig(hidden_size=12, num_hidden_layers=1, vocab_size=400, intermediate_size=8) for _ in "12"
            ]
            EncoderDecoderConfig.from_encoder_decoder_configs(*parts).save_pretrained("config")
            flags = {"config_name": "config"}
        run = self.call(**SHORT, **flags, train_file="corpus.txt")
        self.assertLess(run.metrics["eval_loss"], math.log(len(run.tokenizer)))
        self.call(resume_from_checkpoint="out/checkpoint-2", output_dir="again")
        self.assertEqual(weights("again"), weights("out"))

    @parameterized.expand(
        [
            ({"model_type": "vit"}, "not a language model"),
            ({"model_type": "qwen2_audio"}, "not an encoder-decoder"),
            ({"model_type": "pegasus", "config_overrides": BART, "model_class": SeesItsLabels}, "sees the label"),
        ]
    )
    def test_what_cannot_be_pretrained_is_refused(self, flags, reason):
        self.assert_refused(reason, self.call, **SHORT, **flags, train_file="corpus.txt")
