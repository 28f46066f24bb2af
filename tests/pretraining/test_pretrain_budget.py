"""`--size`, `--max_minutes` and `--dry_run`. Where time counts, the clock is one that only a run's work moves."""

import re
import shlex
from pathlib import Path
from unittest.mock import patch

import torch
from parameterized import parameterized

from tests.pretraining.pretrain_helper import FLAGS, SIZES, PretrainCase, read, snapshot, weights, write_corpus
from transformers import T5Config, T5ForConditionalGeneration
from transformers.pretraining import command_line
from transformers.pretraining.budget import auto_size
from transformers.pretraining.families import FAMILIES
from transformers.pretraining.model.build import ModelBuilder
from transformers.pretraining.model.config import all_configs
from transformers.pretraining.settings.arguments import ModelArguments
from transformers.pretraining.settings.sizes import SIZES as NAMED_SIZES
from transformers.pretraining.training.trainer import PretrainingTrainer
from transformers.testing_utils import require_torch


TIMED = {"max_steps": None, "max_minutes": 0.5}
PLAIN = {"train_file": "corpus.txt", "use_cpu": True, "disable_tqdm": True, "max_eval_samples": 4, "output_dir": "out"}


def outline(model_type, size):
    builder = ModelBuilder(ModelArguments(size=size))
    return builder.outline(builder.config(model_type))


class ClockCase(PretrainCase):
    def setUp(self):
        super().setUp()
        self.now, self.costs = 0, {"training_step": 1, "prediction_step": 0, "_save_checkpoint": 0}
        for module in ("run", "budget.timing", "budget.minutes"):
            self.enterContext(patch(f"transformers.pretraining.{module}.time", monotonic=lambda: self.now))
        self.enterContext(patch("transformers.pretraining.budget.timing._DRY_SECONDS", 5))
        for name in self.costs:
            self.enterContext(patch.object(PretrainingTrainer, name, self.charged(name)))

    def charged(self, name):
        method = getattr(PretrainingTrainer, name)

        def at_a_cost(*args, **kwargs):
            self.now += self.costs[name]
            if name == "training_step":
                self.last_step_at = self.now
            return method(*args, **kwargs)

        return at_a_cost


@require_torch
class SizeTest(PretrainCase):
    @parameterized.expand(FAMILIES)
    def test_every_part_of_every_family_gets_the_size(self, model_type):
        model = outline(model_type, "mini")
        layers = {match[0] for name, _ in model.named_parameters() if (match := re.match(r"\D*\.\d+\.", name))}
        self.assertEqual(len(layers), 8 if model.config.is_encoder_decoder else 4)
        sides = {side for each in model.parameters() if each.ndim == 2 for side in each.shape if side > 32}
        positions = {each + offset for each in (512, 1024, 4096) for offset in (0, 2)}
        self.assertLessEqual(sides - positions, {256, 768, 1024, 672, 2 * 672, 8000})
        self.assertEqual({each.p for each in model.modules() if isinstance(each, torch.nn.Dropout)} - {0.0}, set())
        for part in all_configs(model.config):
            self.assertEqual(getattr(part, "num_attention_heads", 4), 4)

    @parameterized.expand([("t5", "base", 223), ("t5", "large", 738), ("bert", "base", 111), ("gpt2", "base", 110)])
    def test_a_name_means_what_it_does_in_the_field(self, model_type, size, millions):
        self.assertAlmostEqual(outline(model_type, size).num_parameters() / 1e6, millions, delta=1)

    @parameterized.expand(["t5", "bart", "bert", "llama", "t5gemma"])
    def test_it_trains_and_overrides_come_after_it(self, model_type):
        run = self.call(**PLAIN, model_type=model_type, size=64, config_overrides="vocab_size=300", max_steps=2)
        table = run.model.get_input_embeddings().weight
        self.assertEqual(table.shape, (len(run.tokenizer), 64))
        self.assertLessEqual(len(run.tokenizer), 300)
        self.assertEqual(self.watcher.args.per_device_train_batch_size, 16)

    @parameterized.expand(
        [
            ({"size": "huge"}, "--size must be"),
            ({"size": "tiny", "config_name": "bytes"}, "Drop it"),
            ({"size": "tiny", "recipe": "small"}, "--recipe"),
            ({"size": "tiny", "model_type": "qwen2"}, "--config_overrides"),
            ({"size": "auto"}, "Add --max_minutes"),
            ({"max_minutes": 1, "prepare_only": True}, "--size"),
            ({"max_minutes": 1, "max_steps": 5}, "--max_steps"),
            ({"max_minutes": 0}, "--max_minutes must be"),
            ({"dry_run": True, "prepare_only": True}, "--prepare_only"),
            ({"dry_run": True, "do_train": False}, "--do_train"),
        ]
    )
    def test_refusals(self, flags, message):
        T5Config().save_pretrained("bytes")
        self.assert_refused(message, self.call, **PLAIN, **flags)


@require_torch
class MinutesTest(ClockCase):
    @parameterized.expand([(1, 0, 0), (0.5, 0, 3), (0.5, 2, 0)])
    def test_the_last_step_comes_when_the_time_is_up(self, step, evaluation, save):
        self.costs |= {"training_step": step, "prediction_step": evaluation, "_save_checkpoint": save}
        self.train(**TIMED | {"max_minutes": 0.75}, save_steps=10, eval_steps=10)
        self.assertAlmostEqual(self.last_step_at, 45, delta=4.5)
        self.assertLess(self.watcher.rates[-1], 0.15 * max(self.watcher.rates))

    @parameterized.expand(
        [({},), ({"streaming": True},), ({"streaming": True, "data_order": "trainer"},), ({"objective": "ul2"},)]
    )
    def test_the_run_is_that_of_so_many_steps_also_after_a_kill_on_a_slower_machine(self, flags):
        self.train(**TIMED, **flags, kill_at=8)
        steps = read("out/run_flags.json")["plan"]["max_steps"]
        self.costs["training_step"] = 5
        self.train(**TIMED, **flags)
        self.assertEqual(self.steps, list(range(7, steps + 1)))
        self.train(max_steps=steps, output_dir="counted", **flags)
        self.assertEqual(weights("out"), weights("counted"))
        self.assertEqual(snapshot("out/_run").keys(), snapshot("counted/_run").keys())

    def test_a_model_object_is_trained_only_by_the_run_itself(self):
        def train(**flags):
            torch.manual_seed(0)
            model = T5ForConditionalGeneration(T5Config(**SIZES))
            self.call(model, **FLAGS | {"config_overrides": None} | flags)

        train(**TIMED)
        train(max_steps=len(self.steps), output_dir="counted")
        self.assertEqual(weights("out"), weights("counted"))

    def test_another_time_makes_the_run_longer_from_now(self):
        flags = {"lr_scheduler_type": "warmup_stable_decay", "warmup_steps": 2, "save_steps": 100}
        self.train(**TIMED, **flags)
        first = len(self.steps)
        self.assert_refused("Raise --max_minutes", self.call, resume_from_checkpoint="out", max_minutes=0.1)
        self.now = 0
        self.call(resume_from_checkpoint="out", max_minutes=0.6)
        self.assertEqual((self.steps[0], self.last_step_at), (first - round(0.4 * first) + 1, 36))
        last = self.steps[-1]
        self.call(resume_from_checkpoint="out", max_minutes=0.6)
        self.assertEqual(self.steps, [])
        self.train(max_steps=last, output_dir="counted", **flags)
        self.assertEqual(weights("out"), weights("counted"))


@require_torch
class AutoSizeTest(ClockCase):
    def choice(self, speed, minutes, text_bytes):
        """`speed` is the tokens a second of a model with a million weights."""
        timed = []

        def tokens_per_second(model, settings):
            timed.append(settings.model.size)
            return speed * 1e6 / model.num_parameters()

        class Chosen(Exception):
            pass

        def stop(job, settings):
            raise Chosen(settings.model.size)

        with (
            patch.object(auto_size, "_tokens_per_second", tokens_per_second),
            patch.object(ModelBuilder, "from_config", lambda _, config: self.hollow(config)),
            patch("transformers.data.corpus.sources.Source.text_bytes", text_bytes),
            patch("transformers.pretraining.run.load_config", stop),
            self.assertRaises(Chosen) as chosen,
        ):
            self.call(**PLAIN, max_minutes=minutes)
        names = list(NAMED_SIZES)
        self.assertLessEqual(len(timed), names.index(str(chosen.exception)) + 2)
        return str(chosen.exception)

    def hollow(self, config):
        with torch.device("meta"):
            return T5ForConditionalGeneration(config)

    def test_it_grows_with_the_time_and_the_speed_as_far_as_the_text_allows(self):
        budgets = [(1e4, 1, 1e12), (1e4, 600, 1e12), (3e7, 600, 1e12), (3e7, 600, 1e7), (3e7, 600, 1e3)]
        self.assertEqual([self.choice(*each) for each in budgets], ["tiny", "mini", "large", "192", "tiny"])

    def test_a_corpus_and_a_time_make_a_run_that_resumes_and_that_its_card_repeats(self):
        flags = PLAIN | {"max_minutes": 0.2, "save_steps": 2}
        self.call(**flags, kill_at=4)
        with patch.object(auto_size, "_choose", side_effect=AssertionError):
            run = self.call(**flags)
        self.assertEqual((self.steps[0], run.model.config.model_type, run.model.config.d_model), (3, "t5", 128))
        self.assertEqual(read("out/run_flags.json")["plan"]["objective"], "bart")
        self.costs["training_step"] = 5
        command = re.search("^transformers pretrain (.*)", Path("out/README.md").read_text("utf-8"), re.M)[1]
        command_line.main(shlex.split(command))
        self.assertEqual(weights("repeated"), weights("out"))
        self.call(resume_from_checkpoint="out", max_steps=12)
        self.assertEqual(self.steps[-1], 12)


@require_torch
class DryRunTest(ClockCase):
    def test_it_saves_no_model_and_tells_what_the_run_then_takes(self):
        self.costs |= {"prediction_step": 2, "_save_checkpoint": 3}
        flags = {"max_steps": None, "num_train_epochs": 2, "max_train_samples": 40, "eval_steps": 4, "save_steps": 5}
        told = self.train(**flags, dry_run=True).metrics
        self.assertEqual((self.steps, [path.name for path in Path("out").iterdir()]), ([], ["_run"]))
        self.assertEqual(list(Path("out").rglob("*.safetensors")), [])
        self.now = 0
        run = self.train(**flags)
        self.assertAlmostEqual(told["training_seconds"] + told["scoring_seconds"], self.now, delta=2)
        self.assertEqual((told["steps"], told["passes"], told["weights"]), (20, 2, run.model.num_parameters()))
        self.assertEqual(told["embedding_share"], run.model.shared.weight.numel() / told["weights"])
        self.assertAlmostEqual(told["tokens"] / run.metrics["train_tokens"], 1, delta=0.15)
        on_disk = sum(path.stat().st_size for path in Path("out").glob("checkpoint-*/*"))
        self.assertAlmostEqual(told["checkpoint_bytes"] / on_disk, 1, delta=0.2)
        self.train(**flags, output_dir="plain")
        self.assertEqual(weights("out"), weights("plain"))

    def test_it_leaves_an_earlier_run_as_it_is(self):
        self.train(kill_at=6)
        before = snapshot("out")
        self.assertEqual(self.train(dry_run=True).metrics["training_seconds"], 2)
        self.train(dry_run=True, seed=1, overwrite_output_dir=True)
        self.assertLessEqual(before.items(), snapshot("out").items())
        self.train()
        self.assertEqual(self.steps, [5, 6])

    def test_a_local_streams_passes_are_estimated(self):
        write_corpus(count=600)
        table, stream = (self.train(dry_run=True, max_steps=100, streaming=each).metrics for each in (False, True))
        self.assertAlmostEqual(stream["passes"] / table["passes"], 1, delta=0.1)
