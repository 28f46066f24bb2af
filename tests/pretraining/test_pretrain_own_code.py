"""A model class and a transform of the user's own."""

import functools
import random
import shutil
import sys
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import torch
from parameterized import parameterized
from safetensors.torch import load_file

from tests.pretraining.pretrain_helper import (
    SIZES,
    PretrainCase,
    forget_packages,
    make_texts,
    read,
    weights,
    write_corpus,
)
from transformers import (
    AutoConfig,
    AutoModelForSeq2SeqLM,
    ByT5Tokenizer,
    T5Config,
    T5ForConditionalGeneration,
    set_seed,
)
from transformers.pretraining.fill import fill
from transformers.pretraining.model.carried_code import carry_code
from transformers.pretraining.objectives.span import SpanCorruption
from transformers.pretraining.settings.user_code import import_named
from transformers.pretraining.training.callbacks import AfterStep
from transformers.testing_utils import require_torch


GATED = """
import torch
from transformers import T5Config, T5ForConditionalGeneration

class GatedConfig(T5Config):
    model_type = "gated_t5"

class Gated(T5ForConditionalGeneration):
    def __init__(self, config):
        super().__init__(config)
        self.gate = torch.nn.Parameter(torch.ones(1))

    def forward(self, input_ids=None, attention_mask=None, labels=None, **kwargs):
        output = super().forward(input_ids=input_ids, attention_mask=attention_mask, labels=labels, **kwargs)
        output.logits = output.logits * self.gate
        if labels is not None:
            output.loss = 100 + torch.nn.functional.cross_entropy(output.logits.flatten(0, 1), labels.flatten())
        return output

class Remote(Gated):
    config_class = GatedConfig
"""
OBJECT = {"config_overrides": None}


@require_torch
class OwnModelTest(PretrainCase):
    def setUp(self):
        super().setUp()
        self.write_module("mine", GATED)
        sys.path.insert(0, str(self.folder))
        self.mine = __import__("mine")
        self.enterContext(patch("builtins.input", lambda _: "no"))
        self.addCleanup(forget_packages, "parts")

    def assert_loads_only_with_consent(self, folder, model):
        for trust in (None, False):
            self.assertRaises(ValueError, AutoModelForSeq2SeqLM.from_pretrained, folder, trust_remote_code=trust)
        loaded, ids = AutoModelForSeq2SeqLM.from_pretrained(folder, trust_remote_code=True), torch.arange(5, 15)[None]
        self.assertTrue(loaded(input_ids=ids, labels=ids).logits.equal(model(input_ids=ids, labels=ids).logits))
        return loaded

    def build(self):
        set_seed(42)
        return self.mine.Gated(T5Config(**SIZES))

    def assert_own(self, run):
        self.assertNotEqual(load_file(f"{run.output_dir}/model.safetensors")["gate"].item(), 1)
        self.assertGreater(run.metrics["train_loss"], 100)
        self.assertAlmostEqual(run.metrics["eval_loss"], run.metrics["eval_cross_entropy"] + 100, places=3)

    def test_an_object_a_class_and_a_name_train_alike(self):
        model = self.build()
        runs = [
            self.train(model=model, init="tuned", **OBJECT),
            self.train(model=self.mine.Gated, output_dir="class"),
            self.train(model_class="mine:Gated", output_dir="name"),
            self.train(model_class="mine.py:Gated", output_dir="file"),
        ]
        self.assertIs(runs[0].model, model)
        for run in runs:
            self.assert_own(run)
            self.assertEqual(weights(run.output_dir), weights("out"))

    def test_it_gets_the_rows_and_the_noise_that_t5_gets(self):
        def batches(**flags):
            seen, corrupt = [], SpanCorruption.corrupt
            with patch.object(SpanCorruption, "corrupt", lambda *args: seen.append(corrupt(*args)) or seen[-1]):
                self.train(**flags)
            return [{name: ids.tolist() for name, ids in batch.items()} for batch in seen]

        self.assertEqual(batches(model_class="mine:Gated"), batches(output_dir="plain"))

    def test_its_loss_is_weighed_under_accumulation(self):
        flags = {"model_class": "mine:Gated", "gradient_accumulation_steps": 3}
        self.assertAlmostEqual(self.train(**flags).metrics["train_loss"], 105, delta=2)

    def test_an_object_resumes_and_a_finished_one_gets_its_weights(self):
        self.train(model=self.build(), **OBJECT, output_dir="unbroken")
        self.train(model=self.build(), **OBJECT, kill_at=4)
        self.assert_refused("`model`", self.call, resume_from_checkpoint="out")
        plain = T5ForConditionalGeneration(T5Config(**SIZES))
        self.assert_refused("Gated", self.call, model=plain, resume_from_checkpoint="out")
        self.train(model=self.mine.Gated(T5Config(**SIZES)), **OBJECT)
        self.assertEqual((self.steps, weights("out")), ([3, 4, 5, 6], weights("unbroken")))
        self.train(model=(model := self.build()), **OBJECT, output_dir="unbroken")
        self.assertEqual((self.steps, model.gate.item()), ([], load_file("out/model.safetensors")["gate"].item()))

    def test_a_trained_object_goes_on_with_its_tokenizer_and_a_new_one_gets_a_new(self):
        first = self.train()
        write_corpus("other.txt", seed=1)
        loaded = T5ForConditionalGeneration.from_pretrained("out")
        new = T5ForConditionalGeneration(AutoConfig.from_pretrained("out"))
        for model, is_trained in [(first.model, True), (loaded, True), (new, False)]:
            run = self.train(model=model, **OBJECT, train_file="other.txt", output_dir=f"next-{id(model)}")
            self.assertEqual(run.tokenizer.get_vocab() == first.tokenizer.get_vocab(), is_trained)
            self.assertEqual(self.watcher.args.learning_rate, 0.01 if is_trained else 0.04)

    def test_its_folder_never_becomes_a_plain_t5(self):
        self.train(model_class="mine:Gated")
        for flag in ("config_name", "model_name_or_path"):
            self.assert_refused("--model_class", self.train, **OBJECT, **{flag: "out"}, output_dir="next")
        self.assert_own(self.train(**OBJECT, model_name_or_path="out", model_class="mine:Gated", output_dir="next"))
        plain = self.train(**OBJECT, config_name="out", model_class="transformers:T5ForConditionalGeneration")
        self.assertLess(plain.metrics["eval_loss"], 10)

    @parameterized.expand(["Gated", "Remote"])
    def test_its_folder_and_checkpoints_carry_the_code_that_was_trained(self, name):
        edit = AfterStep(lambda: Path("mine.py").write_text("raise SystemExit('This is another class.')", "utf-8"))
        run = self.train(model=getattr(self.mine, name), max_steps=2, callbacks=[edit])
        self.assert_loads_only_with_consent("out/checkpoint-2", run.model)
        loaded = self.assert_loads_only_with_consent("out", run.model)
        self.assertEqual(loaded.config.model_type, run.model.config.model_type)
        for folder, model in {"auto": loaded, "own": type(run.model).from_pretrained("out")}.items():
            model.save_pretrained(folder)
            carry_code(model, folder)
            self.assert_loads_only_with_consent(folder, run.model)
        self.assertRaises(ValueError, fill, "auto", "a <extra_id_0>")
        further = self.train(
            **OBJECT, model_name_or_path="out", trust_remote_code=True, max_steps=2, output_dir="next"
        )
        self.assert_own(further)
        self.assert_loads_only_with_consent("next", further.model)

    def test_a_plain_model_from_its_folder_is_saved_as_a_plain_one(self):
        self.build().save_pretrained("own")
        carry_code(self.build(), "own")
        (plain := T5ForConditionalGeneration.from_pretrained("own")).save_pretrained("plain")
        carry_code(plain, "plain")
        self.assertIs(type(AutoModelForSeq2SeqLM.from_pretrained("plain", trust_remote_code=True)), type(plain))

    @parameterized.expand(
        [
            ("from .sizes import SIZE", ["carried.py", "carried_model.py", "carried_sizes.py"]),
            ("from . import sizes", []),
            ("from parts.sizes import SIZE", []),
            ("import mine", []),
            ("if __name__ == '__main__':\n    token = 'secret'", []),
            ("def main():\n    pretrain(hub_token='secret')", []),
            ("def hide():\n    class Inner(Gated):\n        pass\n    return Inner\nGated = hide()", []),
        ]
    )
    def test_only_the_modules_that_it_needs_are_carried_and_never_a_script(self, ending, expected):
        Path("parts").mkdir()
        for name, code in {"model": GATED + ending, "sizes": "SIZE = 1", "unused": "token = 'secret'"}.items():
            Path(f"parts/{name}.py").write_text(code, encoding="utf-8")
        model = import_named("model_class", "parts.model:Gated")(T5Config(**SIZES, decoder_start_token_id=0)).eval()
        model.save_pretrained("saved")
        carry_code(model, "saved")
        self.assertEqual(sorted(path.name for path in Path("saved").glob("*.py")), expected)
        if expected:
            self.assert_loads_only_with_consent("saved", model)
        for trust in () if expected else (None, True):
            self.assertRaises(ValueError, AutoModelForSeq2SeqLM.from_pretrained, "saved", trust_remote_code=trust)

    def test_an_object_that_its_class_would_not_build_is_not_loaded_as_that_class(self):
        for index, model in enumerate([T5ForConditionalGeneration(T5Config(**SIZES)), self.build()]):
            model.encoder.block[0].layer[1].DenseReluDense.act = torch.nn.Tanh()
            self.train(model=model, **OBJECT, max_steps=1, do_eval=False, output_dir=f"out{index}")
            self.assertRaises(ValueError, AutoModelForSeq2SeqLM.from_pretrained, f"out{index}", trust_remote_code=True)
            self.assertRaises(ValueError, fill, f"out{index}", "a <extra_id_0>")

    def test_a_class_that_has_changed_its_weights_does_not_resume(self):
        self.train(model_class="mine:Gated", kill_at=4)
        self.write_module("mine", GATED.replace("self.gate", "self.door"))
        self.assert_refused("door", self.call, resume_from_checkpoint="out")

    def test_recorded_code_runs_only_for_the_user_who_named_it(self):
        self.train(model_class="mine:Gated", kill_at=4)
        shutil.copytree("out", "downloaded")
        self.write_module("mine", "raise SystemExit('This code was run.')")
        self.assert_refused("--model_class mine:Gated", self.call, resume_from_checkpoint="downloaded")
        self.assertRaisesRegex(ValueError, "--model_class", fill, "downloaded", "a <extra_id_0>")
        self.write_module("mine", GATED)
        self.assert_own(self.call(resume_from_checkpoint="out"))
        self.assertRegex(fill("out", "a <extra_id_0>"), r"^a \[")
        self.call(resume_from_checkpoint="downloaded", model_class="mine:Gated")
        self.assertEqual(weights("downloaded"), weights("out"))

    @parameterized.expand(["Gated", "Remote"])
    def test_remote_code_needs_trust_and_travels_with_the_result(self, name):
        auto_map = {"AutoModelForSeq2SeqLM": f"mine.{name}"} | (
            {"AutoConfig": "mine.GatedConfig"} if name == "Remote" else {}
        )
        getattr(self.mine, name).config_class(**SIZES, auto_map=auto_map).save_pretrained("remote")
        shutil.copy("mine.py", "remote")
        flags = {"config_name": "remote", "config_overrides": "d_ff=16"}
        self.assert_refused("--trust_remote_code", self.train, **flags)
        self.train(**flags, trust_remote_code=True, kill_at=4)
        self.assert_own(self.call(resume_from_checkpoint="out"))
        shutil.rmtree("remote")
        self.assertRegex(fill("out", "a <extra_id_0>"), r"^a \[")

    @parameterized.expand(
        [
            ("absent:Gated", "no module"),
            ("mine:Absent", "no Absent"),
            ("mine", "module:name"),
            ("mine:torch", "subclass"),
        ]
    )
    def test_a_class_that_cannot_be_had_is_refused(self, name, message):
        self.assert_refused(message, self.train, model_class=name)


class Shout:
    """Upper case, at times with a random mark, and a list of what it was given."""

    def __init__(self):
        self.seen = []

    def __call__(self, text):
        self.seen.append(text)
        return text.upper() + random.choice(["", "!"])


@require_torch
class TransformTest(PretrainCase):
    def test_it_gives_the_run_of_text_that_was_transformed_beforehand(self):
        self.write_module("loud", "def shout(text):\n    return text.upper()\n")
        Path("loud.txt").write_text("\n".join(make_texts()).upper(), encoding="utf-8")
        expected = self.train(train_file="loud.txt", output_dir="beforehand", hold_out="head")
        for transform in (str.upper, "loud:shout"):
            run = self.train(transform=transform, hold_out="head")
            self.assertEqual(weights(run.output_dir), weights("beforehand"))
            self.assertEqual(run.metrics["eval_loss"], expected.metrics["eval_loss"])
            self.assertEqual(run.tokenizer.get_vocab(), expected.tokenizer.get_vocab())

    def test_changed_code_or_settings_are_not_served_from_a_cache_or_a_finished_run(self):
        def alphabet(transform):
            return set("".join(self.train(transform=transform).tokenizer.get_vocab())) & set("XYZW")

        for letter in "XY":
            self.write_module("swap", f"def swap(text):\n    return text.replace('a', '{letter}')\n")
            self.assertEqual(alphabet("swap:swap"), {letter})
        for letter in "ZW":
            self.assertEqual(alphabet(functools.partial(lambda new, text: text.replace("a", new), letter)), {letter})

    @parameterized.expand([("in_place", {}), ("branch", {"resume_from_checkpoint": "out", "output_dir": "branch"})])
    def test_a_streams_resume_is_exact_and_transforms_nothing_that_was_trained_on(self, _, resume):
        write_corpus(count=3000)
        flags = {"streaming": True, "max_steps": 20, "save_steps": 10}
        self.train(**flags, transform=Shout(), output_dir="unbroken")
        self.assertFalse(
            set("abcdefgh")
            & {piece for piece in read("unbroken/tokenizer.json")["model"]["vocab"] for piece in piece[:1]}
        )
        self.train(**flags, transform=(first := Shout()), kill_at=11)
        run = self.train(**flags | resume, transform=(second := Shout()))
        self.assertEqual((self.steps, weights(run.output_dir)), (list(range(11, 21)), weights("unbroken")))
        self.assertEqual(run.metrics["eval_loss"], read("unbroken/eval_results.json")["eval_loss"])
        # With the tokenizer's sample aside, the first process transformed its ten steps and two batches ahead.
        trained = first.seen[-200:-24]
        self.assertLess(len(second.seen), 120)
        self.assertEqual(set(second.seen) & set(trained[-60:]), set())

    @parameterized.expand(
        [
            (order, extra)
            for order in ("portable", "trainer")
            for extra in ({}, {"dataloader_num_workers": 2}, {"max_train_samples": 10})
        ]
    )
    def test_a_transformed_stream_resumes_in_any_epoch(self, order, extra):
        write_corpus(count=12)
        write_corpus("valid.txt", count=12, seed=1)
        flags = {"streaming": True, "tokenizer_name": "bytes", "validation_file": "valid.txt", "max_steps": 11}
        flags |= {
            "save_steps": 1,
            "transform": Shout(),
            "per_device_train_batch_size": 3,
            "data_order": order,
            **extra,
        }
        self.train(**flags)
        # The text has 19 rows.
        for step in (7,) if extra else (2, 6, 7):
            run = self.train(**flags, resume_from_checkpoint=f"out/checkpoint-{step}", output_dir=f"from-{step}")
            self.assertEqual(weights(run.output_dir), weights("out"), step)

    def test_a_transformed_stream_loses_no_text_but_the_last_part_of_a_row(self):
        texts, rows, corrupt = make_texts(), [], SpanCorruption.corrupt
        tokens = Counter(byte + 3 for text in texts for byte in text.upper().encode()) + Counter({1: len(texts)})
        steps = tokens.total() // 34
        flags = {
            "train_file": None,
            "train_dataset": texts,
            "eval_dataset": make_texts(seed=1),
            "tokenizer": ByT5Tokenizer(),
        }
        flags |= {"streaming": True, "per_device_train_batch_size": steps, "max_steps": 1, "do_eval": False}
        flags |= {"data_order": "trainer"}
        with patch.object(
            SpanCorruption, "corrupt", lambda self, batch, rng: rows.append(batch) or corrupt(self, batch, rng)
        ):
            self.train(**flags, transform=str.upper)
        seen = Counter(int(token) for row in max(rows, key=len) for token in row)
        self.assertEqual((seen - tokens, (tokens - seen).total()), (Counter(), tokens.total() % 34))

    def test_what_is_not_text_is_refused(self):
        self.assert_refused("must return text", self.train, transform=str.split)
        self.assert_refused("function", self.train, transform=torch.ones(2))
