"""Runs with each objective, and with one of the user's own."""

import contextlib
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from parameterized import parameterized

from tests.pretraining.families_helper import FAMILIES, OBJECTIVES
from tests.pretraining.pretrain_helper import SHORT, PretrainCase, read, weights, write_corpus
from transformers import ByT5Tokenizer, Objective, T5ForConditionalGeneration
from transformers.pretraining.fill import fill


NEW = OBJECTIVES[1:]
OWN = """
import numpy as np
from transformers import Objective

class Shuffle(Objective):
    def lengths(self, input_length):
        return input_length, input_length

    def corrupt(self, rows, generator):
        return {"input_ids": generator.permuted(rows, axis=1), "labels": rows}
"""


class Reverse(Objective):
    def __init__(self, tokenizer, extra=()):
        super().__init__(tokenizer)
        self.extra = extra

    def lengths(self, input_length):
        return input_length, input_length

    def corrupt(self, rows, generator):
        cut = generator.integers(1, rows.shape[1])
        return {"input_ids": rows[:, cut:], "labels": np.flip(rows, 1), **dict.fromkeys(self.extra, rows)}


@contextlib.contextmanager
def trained_batches():
    seen, forward = [], T5ForConditionalGeneration.forward

    def watched(model, **inputs):
        seen.extend([inputs] if model.training else [])
        return forward(model, **inputs)

    watched.__module__ = forward.__module__
    with patch.object(T5ForConditionalGeneration, "__call__", watched):
        yield seen


class ObjectivesTest(PretrainCase):
    def train(self, **changes):
        return self.call(**{**SHORT, **FAMILIES["t5"], "train_file": "corpus.txt", **changes})

    @parameterized.expand([("ul2", False), *((name, True) for name in NEW)])
    def test_a_transformed_mixture_resumes_exactly(self, objective, streaming):
        write_corpus("other.txt", seed=1)
        flags = {"train_file": ["corpus.txt", "other.txt"], "source_weights": [1, 3], "max_eval_samples": 6}
        flags |= {"objective": objective, "streaming": streaming, "transform": str.upper}
        whole = self.train(**flags, output_dir="whole")
        self.train(**flags, kill_at=4)
        self.train(**flags)
        self.assertEqual((self.steps, weights("out")), ([3, 4, 5, 6], weights("whole")))
        self.assertLessEqual({"eval_corpus_loss", "eval_other_loss", "eval_context_gain"}, whole.metrics.keys())
        self.assertEqual("eval_bits_per_byte" in whole.metrics, objective != "bart")

    @parameterized.expand(NEW)
    def test_validation_noise_is_fixed(self, objective):
        run = self.train(objective=objective, max_steps=1, max_eval_samples=9)
        flags = {"train_file": "corpus.txt", "max_eval_samples": 9, "per_device_eval_batch_size": 2, "seed": 7}
        score = self.call("out", do_eval=True, output_dir="score", **flags)
        for name in [name for name in score.metrics if name.endswith(("loss", "gain", "byte"))]:
            self.assertAlmostEqual(score.metrics[name], run.metrics[name], places=5)

    def test_ul2_scores_each_denoiser_and_weighs_them_as_in_training(self):
        denoisers = ["<a`>,2,0.2,3", "[S2S],tail,0.25"]
        with trained_batches() as batches:
            run = self.train(objective="ul2", denoisers=denoisers, max_eval_samples=1, max_steps=12)
        prefixes = {run.tokenizer.decode(row[0]) for batch in batches for row in batch["input_ids"]}
        self.assertEqual(prefixes, {"<a`>", "[S2S]"})
        metrics, card = run.metrics, Path("out/README.md").read_text("utf-8")
        mean = 0.75 * metrics["eval_a_2_0.2_loss"] + 0.25 * metrics["eval_s2s_tail_0.25_loss"]
        self.assertAlmostEqual(metrics["eval_loss"], mean)
        for code in ("`` <a`> The <extra_id_0>", "`[S2S] The cat", "`eval_s2s_tail_0.25_loss`"):
            self.assertIn(code, card)

    def test_padding_is_not_counted_as_tokens(self):
        with trained_batches() as batches:
            run = self.train(objective="prefix_lm")
        self.assertEqual(run.metrics["train_tokens"], sum(batch["attention_mask"].sum() for batch in batches))

    def test_label_smoothing_keeps_the_decoders_inputs(self):
        flags = {"objective": "prefix_lm", "max_steps": 1, "fast_training": False}
        plain, smooth = (self.train(**flags, label_smoothing_factor=each, output_dir=str(each)) for each in (0, 1e-9))
        self.assertAlmostEqual(smooth.metrics["train_loss"], plain.metrics["train_loss"], places=4)

    def test_the_noise_is_inherited_only_with_its_objective(self):
        self.train(mlm_probability=0.4, max_steps=1)
        for objective, expected in ((None, 0.4), ("bart", 0.3), ("prefix_lm", None)):
            folder = self.call("out", train_file="corpus.txt", objective=objective, max_steps=1).output_dir
            plan = read(Path(folder, "run_flags.json"))["plan"]
            self.assertEqual((plan.get("mlm_probability"), plan["max_seq_length"]), (expected, 32))

    def test_a_resume_can_change_the_noise_but_not_the_objective(self):
        self.train(objective="bart", kill_at=4)
        for other in ("span", Reverse):
            self.assert_refused("--objective", self.call, resume_from_checkpoint="out", objective=other)
        with trained_batches() as batches:
            run = self.call(resume_from_checkpoint="out", mlm_probability=0.0)
        self.assertFalse(any((batch["input_ids"] == run.tokenizer.mask_token_id).any() for batch in batches))

    @parameterized.expand(
        [
            ({"objective": "mlm"}, "--objective"),
            ({"poisson_lambda": 2.0}, "--poisson_lambda"),
            ({"denoisers": ["[NLU],3,0.15"]}, "--denoisers"),
            ({"objective": "ul2", "mlm_probability": 0.2}, "--mlm_probability"),
            ({"objective": "ul2", "denoisers": ["[NLU]:3"]}, "--denoisers"),
            ({"objective": "bart", "mean_noise_span_length": 3.0}, "--mean_noise_span_length"),
            ({"objective": "bart", "mlm_probability": 0, "permute_sentence_ratio": 0}, "no noise"),
            ({"objective": Reverse, "mlm_probability": 0.2}, "--mlm_probability"),
        ]
    )
    def test_a_flag_that_would_be_ignored_is_refused_before_the_corpus_is_read(self, flags, message):
        self.assert_refused(message, self.train, **flags)
        self.assertFalse(Path(".cache").exists())

    def test_a_tokenizer_that_lacks_the_mask_is_copied(self):
        tokenizer = ByT5Tokenizer()
        self.train(objective="bart", tokenizer=tokenizer, kill_at=4)
        for steps in ([3, 4, 5, 6], []):
            run = self.train(objective="bart", tokenizer=tokenizer)
            self.assertEqual((self.steps, tokenizer.mask_token, run.tokenizer.mask_token), (steps, None, "<mask>"))

    @parameterized.expand(["class", "instance"])
    def test_an_objective_of_ones_own_trains_and_resumes(self, form):
        objective = Reverse if form == "class" else Reverse(ByT5Tokenizer())
        with trained_batches() as batches:
            self.train(objective=objective, output_dir="whole")
        for batch in batches:
            for inputs, mask, labels in zip(batch["input_ids"], batch["attention_mask"], batch["labels"]):
                self.assertTrue(torch.equal(labels.flip(0)[-mask.sum() :], inputs[mask > 0]))
        self.train(objective=objective, kill_at=4)
        self.assert_refused("objective", self.call, resume_from_checkpoint="out")
        self.train(objective=objective)
        self.assertEqual((self.steps, weights("out")), ([3, 4, 5, 6], weights("whole")))
        self.assert_refused("--objective", self.call, model="out", do_eval=True, train_file="corpus.txt")

    def test_an_objective_that_returns_more_than_is_evaluated_is_refused(self):
        self.assert_refused("corrupt", self.train, objective=Reverse(ByT5Tokenizer(), ["decoder_input_ids"]))

    def test_a_named_objective_is_run_only_with_consent(self):
        self.write_module("mine", OWN)
        self.train(objective="mine:Shuffle", kill_at=4)
        with patch("huggingface_hub.constants.HF_HOME", self.folder / "other"):
            self.assert_refused("runs code", self.call, resume_from_checkpoint="out")
            self.assert_refused("--objective", fill, run="out", text="a <mask>")
        self.call(resume_from_checkpoint="out")
        self.assertEqual(self.steps, [3, 4, 5, 6])

    @parameterized.expand(
        [
            ("ul2", "ab <mask> c", "[NLU] ab<extra_id_0> c</s>"),
            ("ul2", "[S2S] ab c", "[S2S] ab c<extra_id_0></s>"),
            ("prefix_lm", "ab c <extra_id_0>", "ab c</s>"),
            ("bart", "ab <extra_id_0> c", "<s>ab<mask> c</s>"),
        ]
    )
    def test_fill_gives_the_model_the_form_that_it_was_trained_on(self, objective, text, expected):
        tokenizer = self.train(objective=objective, max_steps=1).tokenizer
        with patch.object(T5ForConditionalGeneration, "generate", return_value=torch.tensor([[0, 1]])) as generate:
            fill("out", text)
        self.assertEqual(tokenizer.decode(generate.call_args.kwargs["input_ids"][0]), expected)
