"""What `finetune` trains, scores and saves, and what it does after a kill or a change."""

import math
import statistics
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import transformers
from tests.finetuning.finetune_helper import QUICK, FinetuneCase, make_rows, read_rows, write_rows
from tests.pretraining.families_helper import FAMILIES
from tests.pretraining.pretrain_helper import read, snapshot, weights
from tests.trainer.ranks_helper import on_ranks
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, ProphetNetConfig, ProphetNetForConditionalGeneration
from transformers.cli.transformers import app
from transformers.finetuning.recipe import RATES, search_rate, training_order
from transformers.pretraining.settings.flags import spell
from transformers.testing_utils import slow


GATED = """
import torch
from transformers import T5ForConditionalGeneration


class Gated(T5ForConditionalGeneration):
    def __init__(self, config):
        super().__init__(config)
        self.gate = torch.nn.Parameter(torch.zeros(config.vocab_size))
        self.lm_head.register_forward_hook(lambda _, inputs, logits: logits + self.gate)
"""


def answers_of(folder, inputs):
    """As a user of the saved model gets them."""
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForSeq2SeqLM.from_pretrained(folder)
    ids = model.generate(**tokenizer(inputs, padding=True, return_tensors="pt", return_token_type_ids=False))
    return [text.strip() for text in tokenizer.batch_decode(ids, skip_special_tokens=True)]


@pytest.mark.parametrize("best", [RATES[0], 3e-5, 0.01, 0.03, 0.3, 1.0])
def test_the_search_widens_until_the_best_rate_is_inside(best):
    tried = []
    assert search_rate(0.02, lambda rate: tried.append(rate) or -abs(math.log(rate / best))) == best
    place = RATES.index(best)
    assert {*RATES[max(place - 1, 0) : place + 2]} <= {*tried}
    assert len(tried) == len({*tried}) <= max(abs(place - RATES.index(0.03)), 1) + 3


def test_the_search_goes_down_from_rates_that_diverge():
    assert search_rate(0.02, lambda rate: -math.inf if rate > 1e-3 else rate) == 1e-3


@pytest.mark.parametrize("rows", [3, 64, 1000])
def test_the_order_has_each_row_as_often_and_steps_of_like_lengths_without_a_trend(rows):
    order = training_order(range(rows), steps=3 * rows, step_rows=4, seed=0)
    assert sorted(order) == sorted([*range(rows)] * 12)
    assert order != training_order(range(rows), 3 * rows, 4, seed=1)
    if rows > 3:
        steps = [order[first : first + 4] for first in range(0, len(order), 4)]
        assert statistics.fmean(max(step) - min(step) for step in steps) < rows / 6
        assert 0.4 < statistics.fmean(one[0] < other[0] for one, other in zip(steps, steps[1:])) < 0.6


def finetune_on_a_rank(flags):
    return transformers.finetune("base", **flags).metrics["test_scores"]


class FinetuneTest(FinetuneCase):
    def test_it_learns_and_saves_what_it_scored(self):
        run = self.finetune(max_steps=40, learning_rate=0.06, seeds=2, seed=7, config_overrides="dropout_rate=0")
        self.assertEqual(self.seen.begun, [(0.06, 7), (0.06, 8)])
        rows = read_rows("tuned/test_predictions.jsonl")
        self.assertEqual([{name: row[name] for name in ("input", "target")} for row in rows], read_rows("test.jsonl"))
        scores = [
            100 * statistics.fmean(row["predictions_by_seed"][n] == row["target"] for row in rows) for n in (0, 1)
        ]
        self.assertEqual((run.metrics["test_scores"], run.metrics["test_score"]), (scores, statistics.fmean(scores)))
        self.assertGreater(run.metrics["test_score"], 85)
        self.assertEqual(answers_of("tuned", [row["input"] for row in rows]), [row["prediction"] for row in rows])
        self.assertEqual(read("tuned/all_results.json"), run.metrics)
        torch.testing.assert_close(run.model.shared.weight, load_file("tuned/model.safetensors")["shared.weight"])
        self.assertEqual([path.name for path in Path("tuned/_run").iterdir()], ["lock"])

    def test_the_validation_rows_choose_the_rate_and_the_test_rows_nothing(self):
        def metric(predictions, targets):
            """Best at a rate below the first three."""
            return -abs(math.log(self.seen.begun[-1][0] / 0.003))

        first = self.finetune(learning_rate=None, metric=metric)
        self.assertEqual(sorted(rate for rate, _ in self.seen.begun), [0.001, 0.003, 0.01, 0.03, 0.1])
        self.assertEqual(first.metrics["learning_rate"], 0.003)
        write_rows("test.jsonl", [{"input": "a" * 40, "target": "b" * 30}, *make_rows(3)])
        self.finetune(learning_rate=0.003, output_dir="other")
        self.assertEqual(weights("other"), weights("tuned"))
        self.assertEqual(read("other/generation_config.json"), read("tuned/generation_config.json"))

    def test_a_small_training_set_gets_enough_steps_unless_told(self):
        for flags, steps in (({}, range(300, 1000)), ({"num_train_epochs": 3}, [6])):
            self.finetune(max_steps=None, **flags, kill_in=1, kill_at=2, output_dir=f"steps{len(flags)}")
            self.assertIn(self.seen.args.max_steps, steps)

    def test_the_control_starts_from_its_classs_own_values(self):
        self.finetune(untrained=True, seed=3)
        transformers.set_seed(3)
        expected = AutoModelForSeq2SeqLM.from_config(transformers.AutoConfig.from_pretrained("base"))
        torch.testing.assert_close(self.seen.first_weights, expected.state_dict(), rtol=0, atol=0)
        self.finetune(output_dir="other", seed=3, with_control=True)
        self.assertEqual(weights("other-untrained"), weights("tuned"))
        base = AutoModelForSeq2SeqLM.from_pretrained("base")
        torch.testing.assert_close(self.seen.first_weights, base.state_dict(), rtol=0, atol=0)

    def test_after_a_kill_the_same_command_does_what_is_left(self):
        flags = {"seeds": 3, "max_steps": 4, "save_steps": 2}
        unbroken = self.finetune(**flags, output_dir="unbroken")
        self.finetune(**flags, kill_in=2, kill_at=4)
        # Another command leaves the unfinished run alone.
        self.assertEqual(Path(self.finetune().output_dir).name, "tuned-2")
        resumed = self.finetune(**flags)
        self.assertEqual((self.seen.begun, self.seen.steps), ([(0.02, 43), (0.02, 44)], [3, 4, 1, 2, 3, 4]))
        self.assertEqual(weights("tuned"), weights("unbroken"))
        self.assertEqual(resumed.metrics | {"runtime": 0}, unbroken.metrics | {"runtime": 0})
        before = snapshot("tuned")
        self.assertEqual(self.finetune(**flags).metrics, resumed.metrics)
        self.assertEqual((self.seen.begun, snapshot("tuned")), ([], before))

    def test_a_changed_input_gets_no_old_result(self):
        self.write_module("mine", "def score(predictions, targets): return 1")
        folders = [self.finetune(metric="mine:score").output_dir]
        self.write_module("mine", "def score(predictions, targets): return 2")
        folders.append(self.finetune(metric="mine:score").output_dir)
        write_rows("test.jsonl", make_rows(8, seed=5))
        folders.append(self.finetune(metric="mine:score").output_dir)
        Path("base/model.safetensors").write_bytes(weights("tuned"))
        folders.append(self.finetune(metric="mine:score").output_dir)
        self.assertEqual([Path(each).name for each in folders], ["tuned", "tuned-2", "tuned-3", "tuned-4"])
        self.assertEqual([read(f"{each}/all_results.json")["test_score"] for each in folders], [1, 2, 2, 2])

    def test_it_replaces_a_run_only_when_told_and_never_its_own_start(self):
        before = snapshot("base")
        self.assertEqual(Path(self.finetune(output_dir="base").output_dir).name, "base-2")
        self.assert_refused("would remove", self.finetune, output_dir="base", overwrite_output_dir=True)
        self.assertEqual(snapshot("base"), before)
        self.finetune(output_dir="base-2", overwrite_output_dir=True, test_file=None)
        self.assertNotIn("test_score", read("base-2/all_results.json"))
        self.assertFalse(Path("base-2/test_predictions.jsonl").exists())
        self.assert_refused("fine-tuning run", self.call, resume_from_checkpoint="base-2")

    def test_a_flag_that_cannot_be_followed_is_refused(self):
        for flags in (
            {"eval_steps": 5},
            {"push_to_hub": True},
            {"objective": "bart"},
            {"seeds": 0},
            {"metric": "bleu"},
            {"src_lang": "de_DE"},
            {"config_overrides": "d_model=8"},
        ):
            with self.subTest(flags):
                self.assert_refused(f"--{next(iter(flags))}", self.finetune, **flags)
        self.assertFalse(Path("tuned").exists())

    def test_a_given_rate_that_diverges_is_an_error(self):
        with self.assertRaises(FloatingPointError):
            self.finetune(learning_rate=1e30, max_steps=6)
        self.assertFalse(Path("tuned/model.safetensors").exists())

    def test_the_command_takes_a_file_of_flags_and_keeps_the_token_out(self):
        self.finetune(output_dir="called", seeds=2)
        Path("task.yaml").write_text("model_name_or_path: base\nseeds: 2\nmax_steps: 9\n", "utf-8")
        app(["finetune", "task.yaml", *spell(QUICK).split(), "--token", "hf_secret"], standalone_mode=False)
        self.assertEqual(weights("tuned"), weights("called"))
        self.assertEqual([name for name, (content, _) in snapshot("tuned").items() if b"hf_secret" in content], [])

    def test_a_run_keeps_its_transform_and_its_ul2_prefix(self):
        self.write_module("mine", "def shout(text): return text.upper()")
        self.pretrain(transform="mine:shout", objective="ul2", save_strategy="steps", max_seq_length=48)
        seen = []
        hook = torch.nn.modules.module.register_module_forward_pre_hook(
            lambda module, inputs: seen.append(inputs[0]) if isinstance(module, torch.nn.Embedding) else None
        )
        self.addCleanup(hook.remove)
        texts = [{"input": row["input"], "target": row["input"]} for row in make_rows(8)]
        for start, rows, prefix in (("out", make_rows(8), "[NLU]"), ("out/checkpoint-2", texts, "[S2S]")):
            seen.clear()
            write_rows("train.jsonl", rows)
            run = self.finetune(start, overwrite_output_dir=True)
            given = {tuple(ids[ids > 0].tolist()) for ids in seen[0]}
            self.assertEqual(given, {tuple(run.tokenizer.encode(f"{prefix} {row['input'].upper()}")) for row in rows})
        # Someone else's run names code that this user has not asked for.
        Path("out").rename("theirs")
        self.assert_refused("--transform", self.finetune, model="theirs")

    def test_a_returned_run_brings_the_code_that_was_passed_as_objects(self):
        class Halved(transformers.T5ForConditionalGeneration):
            pass

        run = self.finetune(self.pretrain(Halved, transform=lambda text: text.upper()))
        self.assertIs(type(self.seen.model), Halved)
        self.assertIs(type(run.model), Halved)
        self.assertEqual({row["target"] for row in read_rows("tuned/test_predictions.jsonl")}, {"A", "B"})
        self.assert_refused("Halved", self.finetune, model="out")

    def test_a_class_of_ones_own_stays_itself_and_its_gate_learns(self):
        self.write_module("gated", GATED)
        self.pretrain(model_class="gated:Gated")
        run = self.finetune("out", max_steps=10)
        self.assertGreater((run.model.gate - self.seen.first_weights["gate"]).abs().max(), 0.005)
        with self.assertRaises(ValueError):
            AutoModelForSeq2SeqLM.from_pretrained("tuned", trust_remote_code=False)
        # Elsewhere, the code that it carries runs only when that is asked for.
        Path("gated.py").unlink()
        Path("tuned").rename("theirs")
        self.assert_refused("--trust_remote_code", self.finetune, model="theirs")
        self.finetune("theirs", trust_remote_code=True)
        torch.testing.assert_close(self.seen.first_weights, run.model.state_dict(), rtol=0, atol=0)

    def check_families(self, *names):
        for name in names:
            with self.subTest(name):
                self.pretrain(**{"config_overrides": None} | FAMILIES[name], output_dir=name)
                run = self.finetune(
                    name, max_steps=40, learning_rate=0.01 if "bart" in name else 0.03, output_dir=f"{name}-tuned"
                )
                rows = read_rows(f"{run.output_dir}/test_predictions.jsonl")
                self.assertTrue(all(row["prediction"] for row in rows))
                self.assertEqual(
                    answers_of(run.output_dir, [row["input"] for row in rows]), [row["prediction"] for row in rows]
                )

    def test_bart_and_t5gemma(self):
        self.check_families("bart", "t5gemma")

    @slow
    def test_the_other_families(self):
        self.check_families("mt5", "longt5", "switch", "mbart")

    def test_long_texts_are_cut_to_prophetnets_positions(self):
        sizes = {f"{side}_ffn_dim": 8 for side in ("encoder", "decoder")} | {"hidden_size": 16, "vocab_size": 384}
        sizes |= {f"num_{side}_{part}": 1 for side in ("encoder", "decoder") for part in ("layers", "attention_heads")}
        ProphetNetForConditionalGeneration(ProphetNetConfig(**sizes, max_position_embeddings=16)).save_pretrained(
            "base"
        )
        write_rows("train.jsonl", [{"input": "a" * length, "target": "b" * length} for length in range(10, 20)])
        metrics = self.finetune(metric="chrf", learning_rate=1e-4).metrics
        self.assertEqual((metrics["train_cut_input_rows"], metrics["train_cut_target_rows"]), (4, 6))
        self.assert_refused("at most 14", self.finetune, max_target_length=15)
        self.assert_refused("--max_target_length", self.finetune, metric="exact_match")

    @slow
    def test_two_processes_train_the_model_that_one_does(self):
        write_rows("train.jsonl", make_rows(16))
        write_rows("test.jsonl", make_rows(7, seed=2))
        flags = QUICK | {"config_overrides": "dropout_rate=0.0", "adam_epsilon": 1e-4, "max_steps": 4, "seeds": 2}
        expected = self.finetune(**flags | {"output_dir": "alone"}).metrics["test_scores"]
        self.assertEqual(on_ranks(2, finetune_on_a_rank, flags), [expected] * 2)
        both = [load_file(f"{each}/model.safetensors") for each in ("tuned", "alone")]
        torch.testing.assert_close(*both, rtol=0, atol=1e-4)
        self.assertEqual(*(read_rows(f"{each}/test_predictions.jsonl") for each in ("tuned", "alone")))
