import json
from pathlib import Path
from unittest.mock import patch

import torch
from parameterized import parameterized

from tests.pretraining.pretrain_helper import MODEL, SHORT, PretrainCase, make_texts, read, weights
from transformers import AutoTokenizer, ByT5Tokenizer
from transformers.pretraining.fill import fill
from transformers.pretraining.training.trainer import PretrainingTrainer


SOURCES = {"train_file": ["corpus.txt", "upper.txt"], "max_eval_samples": 8}
STREAMED = {"streaming": True, "shuffle_buffer_size": 16}
CODE = "def {0}(x):\n    if x:\n\treturn {0}(x - 1)\n\n    return  {1}\n"


def double_upper_case(text):
    return f"{text} {text}" if text.isupper() else text


class MixtureTest(PretrainCase):
    def setUp(self):
        super().setUp()
        Path("upper.txt").write_text("\n".join(make_texts(60, seed=1)).upper(), encoding="utf-8")

    @parameterized.expand(
        [
            ("packed", {"source_weights": [1, 3]}),
            ("streamed", {"sampling_alpha": 0.3, **STREAMED}),
            ("workers", {"source_weights": [1, 3], "dataloader_num_workers": 2, **STREAMED}),
            ("transformed", {"source_weights": [1, 3], "transform": double_upper_case, **STREAMED}),
        ]
    )
    def test_a_resume_is_exact_after_a_source_has_started_again(self, _, extra):
        Path("upper.txt").write_text("\n".join(make_texts(100, seed=1)).upper(), encoding="utf-8")
        flags = SOURCES | extra | {"tokenizer_name": "bytes", "per_device_train_batch_size": 48, "max_steps": 12}
        flags |= {"save_steps": 9, "validation_split_percentage": 20}
        unbroken = self.train(**flags, output_dir="unbroken")
        self.train(**flags, kill_at=10)
        with self.assertNoLogs("transformers.trainer_resume", "WARNING"):
            run = self.train(**flags)
        self.assertEqual((self.steps, weights("out")), ([10, 11, 12], weights("unbroken")))
        self.assertEqual(run.metrics["eval_upper_loss"], unbroken.metrics["eval_upper_loss"])

    @parameterized.expand([("packed", {}), ("streamed", STREAMED)])
    def test_shares_are_those_of_the_tokens_after_a_transform(self, _, extra):
        flags = {"tokenizer_name": "bytes", "per_device_train_batch_size": 100, "transform": double_upper_case}
        step = PretrainingTrainer.training_step
        with patch.object(PretrainingTrainer, "training_step", autospec=True, side_effect=step) as steps:
            self.train(**SOURCES, **flags, **extra, source_weights=[1, 3], max_steps=10)
        seen = torch.cat([call.args[2]["input_ids"] for call in steps.call_args_list]) - ByT5Tokenizer().offset
        lower, upper = (((seen >= ord(first)) & (seen < ord(first) + 8)).sum().item() for first in "aA")
        self.assertAlmostEqual(upper / (lower + upper), 0.75, delta=0.05)

    def test_each_source_scores_as_it_does_alone(self):
        Path("first.txt").write_text("\n".join(make_texts(8, seed=2)), encoding="utf-8")
        Path("second.txt").write_text("\n".join(make_texts(5, seed=3)).upper(), encoding="utf-8")
        flags = {"train_file": SOURCES["train_file"], "per_device_eval_batch_size": 3}
        with patch("matplotlib.axes.Axes.plot") as plot:
            run = self.train(**flags, validation_file=["first.txt", "second.txt"], max_eval_samples=None)
        drawn = [value for call in plot.call_args_list for value in call.args[1]]
        for name in ("first", "second"):
            alone = self.call("out", **flags, do_eval=True, validation_file=f"{name}.txt", output_dir=name).metrics
            for metric in ("loss", "bits_per_byte"):
                self.assertAlmostEqual(run.metrics[f"eval_{name}_{metric}"], alone[f"eval_{metric}"], places=5)
                self.assertIn(read("out/eval_results.json")[f"eval_{name}_{metric}"], drawn)

    def test_the_shares_can_change_in_a_resume_but_the_held_out_text_cannot(self):
        self.train(**SOURCES, source_weights=[1, 3], kill_at=3)
        self.assert_refused("hold_out", self.call, resume_from_checkpoint="out", hold_out="head")
        self.call(resume_from_checkpoint="out", sampling_alpha=0.5)
        self.assertEqual(self.steps, [3, 4, 5, 6])
        self.assertNotIn("source_weights", read("out/run_flags.json")["plan"])

    @parameterized.expand([("packed", {}), ("streamed", STREAMED)])
    def test_a_transform_may_drop_a_whole_source(self, _, extra):
        run = self.train(**SOURCES, **extra, transform=lambda text: text if text.islower() else "")
        self.assertEqual(("eval_corpus_loss" in run.metrics, "eval_upper_loss" in run.metrics), (True, False))

    def test_a_record_that_names_no_hold_out_keeps_the_head(self):
        self.train(**SOURCES, hold_out="head", output_dir="unbroken")
        self.train(**SOURCES, hold_out="head", kill_at=3)
        record = read("out/run_flags.json")
        for flags in (record["flags"], record["plan"], record["command"], record["history"][0][1]):
            del flags["hold_out"]
        Path("out/run_flags.json").write_text(json.dumps(record), encoding="utf-8")
        self.train(**SOURCES)
        self.assertEqual((self.steps, weights("out")), ([3, 4, 5, 6], weights("unbroken")))

    def test_special_tokens_are_trained(self):
        Path("tagged.txt").write_text("\n".join(f"<de> {text}" for text in make_texts()), encoding="utf-8")
        step = PretrainingTrainer.training_step
        with patch.object(PretrainingTrainer, "training_step", autospec=True, side_effect=step) as steps:
            run = self.train(train_file="tagged.txt", special_tokens=["<de>"])
        [tag] = run.tokenizer.encode("<de>", add_special_tokens=False)
        self.assertIn(tag, steps.call_args.args[2]["input_ids"])


class CodeTest(PretrainCase):
    def test_layout_reaches_the_model_and_comes_back_in_a_blank(self):
        Path("code").mkdir()
        for index, text in enumerate(make_texts(40)):
            Path(f"code/m{index}.py").write_text(CODE.format(*text.split()) * 3, encoding="utf-8")
        sizes = MODEL["config_overrides"].replace("150", "400")
        self.call(**SHORT, config_overrides=sizes, train_file="code", document="file", lossless_tokenizer=True)
        tokenizer = AutoTokenizer.from_pretrained("out")
        answer = torch.tensor([[0, *tokenizer.encode("<extra_id_0> if x:\n\treturn")]])
        with patch("transformers.T5ForConditionalGeneration.generate", return_value=answer) as generate:
            filled = fill("out", "def f(x):\n    <extra_id_0> 1\n")
        self.assertEqual(filled, "def f(x):\n    [if x:\n\treturn] 1\n")
        asked = tokenizer.decode(generate.call_args.kwargs["input_ids"][0])
        self.assertEqual(asked, "def f(x):\n   <extra_id_0> 1\n</s>")

    def test_flags_for_a_new_tokenizer_are_refused_with_a_given_one(self):
        self.assert_refused("lossless_tokenizer", self.train, tokenizer_name="bytes", lossless_tokenizer=True)
