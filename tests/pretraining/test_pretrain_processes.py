"""A run on several processes, stopped by a signal and continued on another number of them."""

import functools
import os
import signal
import time
from datetime import timedelta
from itertools import cycle
from pathlib import Path
from unittest.mock import Mock, patch

import pytest
import torch
from parameterized import parameterized

from tests.pretraining.families_helper import FAMILIES
from tests.pretraining.pretrain_helper import read, weights, write_corpus
from tests.pretraining.processes_helper import PORTABLE, ProcessesCase, run_each, without_dropout
from tests.trainer.ranks_helper import on_ranks
from transformers import (
    AutoModelForSeq2SeqLM,
    T5ForConditionalGeneration,
    TrainerCallback,
    pretrain,
    train_t5_tokenizer,
)
from transformers.integrations.t5_fast import step as fast_step
from transformers.pretraining.fill import fill
from transformers.testing_utils import slow


MIXTURE = {"train_file": ["corpus.txt", "other.txt"], "source_weights": [3, 1]}
RUNS = {
    "table": {},
    "stream": {"streaming": True, "objective": "prefix_lm", "optim": "adamw_rms"},
    "mixture": {"streaming": True, "objective": "ul2", "optim": "adafactor", **MIXTURE},
}
STOPPED, REST = ([1, 2, 3], 143), ([4, 5, 6], 0)


def steady(family, optim):
    """Some of BART's gradients are only rounding. Like `adam_epsilon`, `eps1` keeps them from becoming whole steps."""
    return without_dropout(family) | {"optim": optim} | ({"optim_args": "eps1=1e-8"} if optim == "adafactor" else {})


def tokenizer_trained_by(function):
    return patch("transformers.pretraining.data.tokenizer_training.train_t5_tokenizer", function)


def prepare_slowly(flags):
    """How often this rank trains the tokenizer, which takes longer than the ranks would wait in a step."""
    # accelerate passes no timeout on to gloo.
    torch.distributed.init_process_group("gloo", timeout=timedelta(seconds=flags["ddp_timeout"]))
    train = train_t5_tokenizer
    slowly = Mock(side_effect=lambda *args, **kwargs: time.sleep(flags["ddp_timeout"] + 1) or train(*args, **kwargs))
    with tokenizer_trained_by(slowly):
        run_each([flags])
    return slowly.call_count


def count_fast_steps(commands):
    counts = []
    for flags in commands:
        with patch.object(fast_step, "run_stack", wraps=fast_step.run_stack) as stacks:
            run_each([flags])
        counts.append(stacks.call_count // 2)
    return counts


def fail_in_the_first_rank(flags):
    try:
        run_each([flags])
    except ValueError as error:
        return str(error)


class ProcessesTest(ProcessesCase):
    def setUp(self):
        super().setUp()
        write_corpus("other.txt", count=60, seed=1)

    def check_moves(self, runs, before, after, first=None, then=None, tolerance=1e-4):
        """Each of `runs` is stopped on `before` processes, and goes on with `after`."""
        self.on(1, *(flags | {"output_dir": f"whole-{name}"} for name, flags in runs.items()))
        commands = [flags | {"output_dir": name} for name, flags in runs.items()]
        stopped = self.on(before, *(flags | (first or {}) | {"signal_at": 3} for flags in commands))
        self.assertEqual(stopped, [STOPPED] * len(runs))
        self.assertEqual(self.on(after, *(flags | (then or {}) for flags in commands)), [REST] * len(runs))
        for name in runs:
            self.assert_same_model(name, f"whole-{name}", tolerance)
            found, expected = (read(f"{folder}/all_results.json") for folder in (name, f"whole-{name}"))
            self.assertEqual(found["train_tokens"], expected["train_tokens"])
            for metric in ("train_loss", "eval_loss"):
                self.assertAlmostEqual(found[metric], expected[metric], delta=tolerance, msg=(name, metric))

    def test_two_processes_agree_on_a_size_and_a_number_of_steps_and_all_save_on_ctrl_c(self):
        timed = {"max_steps": None, "max_minutes": 0.001, "config_overrides": None, "model_type": "t5", "size": "auto"}
        runs = {"plain": {}, "sharded": {"fsdp": True, "streaming": True}}
        commands = [flags | timed | {"output_dir": f"{name}-0"} for name, flags in runs.items()]
        *ended, interrupted = self.on(2, *commands, {"signal_at": 3, "signal": signal.SIGINT})
        self.assertEqual(([status for _, status in ended], interrupted), ([0, 0], ([1, 2, 3], 130)))
        # How many steps fit into the time depends on the machine.
        counted = [
            flags | {"max_minutes": None, "max_steps": len(steps), "size": "tiny", "output_dir": f"{name}-1"}
            for flags, name, (steps, _) in zip(commands, runs, ended)
        ]
        self.on(2, *counted)
        for name in runs:
            self.assert_same_model(f"{name}-0", f"{name}-1", 0)
        self.assertTrue(Path("out/checkpoint-3/model.safetensors").exists())

    def test_from_two_to_one(self):
        self.check_moves(RUNS, 2, 1, {"signal": signal.SIGUSR1}, {"per_device_train_batch_size": 3})

    def test_from_one_to_two(self):
        self.check_moves(RUNS, 1, 2, then={"dataloader_num_workers": 1})

    def test_from_two_sharded_to_one(self):
        self.check_moves(RUNS, 2, 1, {"fsdp": True, "per_device_train_batch_size": 2})
        self.assertEqual(fill("table/checkpoint-3", "ab <mask> c").count("["), 1)
        further = self.on(1, {"model_name_or_path": "table/checkpoint-3", "config_overrides": None, "max_steps": 1})
        self.assertEqual(further, [([1], 0)])

    def test_from_one_to_two_sharded(self):
        self.check_moves(
            {"switch": without_dropout("switch"), "bart": without_dropout("bart")}, 1, 2, then={"fsdp": "true"}
        )
        self.assertEqual(
            type(AutoModelForSeq2SeqLM.from_pretrained("bart")).__name__, *read("bart/config.json")["architectures"]
        )

    @parameterized.expand([(4, 2, True), (4, 2, False), (2, 4, True), (2, 4, False)])
    @slow
    def test_with_four(self, before, after, is_sharded):
        self.check_moves(RUNS, before, after, {"fsdp": is_sharded}, {"fsdp": is_sharded})

    @slow
    def test_every_family_sharded_under_each_optimizer_in_turn(self):
        optimizers = cycle(["adafactor", "adamw_rms", "muon"])
        runs = {name: steady(name, optim) for name, optim in zip(FAMILIES, optimizers)}
        runs |= {f"ordinary-{name}": steady(name, "muon") | {"fast_training": False} for name in ("bert", "gpt2")}
        self.check_moves(runs, 2, 2, {"fsdp": True}, {"fsdp": True}, 1e-3)

    @parameterized.expand(
        [(optim, is_sharded) for optim in ("muon", "adamw_rms", "adafactor") for is_sharded in (True, False)]
    )
    @slow
    @pytest.mark.sweep
    def test_every_family(self, optim, is_sharded):
        runs = {name: steady(name, optim) for name in FAMILIES}
        self.check_moves(runs, 2, 2, {"fsdp": is_sharded}, {"fsdp": is_sharded}, 1e-3)

    def test_on_as_many_processes_a_resume_is_exact_in_either_order(self):
        flags = FAMILIES["bart"] | {"objective": "ul2", "streaming": True, "max_steps": 4}
        for order, is_sharded in (("portable", True), ("trainer", False)):
            resume = {"resume_from_checkpoint": f"{order}/checkpoint-2", "output_dir": f"again-{order}"}
            own = flags | {"data_order": order, "fsdp": is_sharded, "output_dir": order}
            self.assertEqual(self.on(2, own, own | resume), [([1, 2, 3, 4], 0), ([3, 4], 0)])
            self.assertEqual(weights(f"again-{order}"), weights(order))

    def test_big_birds_idle_pooler_does_not_stop_ddp_under_checkpointing(self):
        flags = steady("big_bird", "muon") | {"activation_checkpointing": True, "max_steps": 3}
        self.on(2, flags)
        self.on(1, flags | {"output_dir": "one", "per_device_train_batch_size": 2})
        self.assert_same_model("out", "one", 1e-3)

    def test_the_fast_step_stays_on(self):
        changes = [{}, {"fsdp": True}, {"fsdp": True, "bf16": True, "fsdp_config": {"activation_checkpointing": True}}]
        commands = [
            PORTABLE | {"max_steps": 2, "output_dir": f"out{index}"} | each for index, each in enumerate(changes)
        ]
        self.assertEqual(on_ranks(2, count_fast_steps, commands), [[2] * len(changes)] * 2)

    def test_one_rank_trains_the_tokenizer_however_long_that_takes(self):
        self.assertEqual(on_ranks(2, prepare_slowly, PORTABLE | {"ddp_timeout": 10, "max_steps": 1}), [1, 0])

    def test_an_error_while_preparing_ends_every_rank(self):
        Path("corpus.txt").write_text("one document", encoding="utf-8")
        errors = on_ranks(2, fail_in_the_first_rank, PORTABLE)
        self.assertIn(errors[0], errors[1])

    @slow
    def test_nodes_without_a_shared_disk_under_ddp(self):
        self.test_nodes_without_a_shared_disk(is_sharded=False)

    def test_nodes_without_a_shared_disk(self, is_sharded=True):
        flags = {"streaming": True, "fsdp": is_sharded}
        self.on(1, flags | {"output_dir": "whole"})
        for node in ("a", "b", "new"):
            write_corpus(f"{node}/corpus.txt")
        self.assertEqual(self.on(2, flags | {"signal_at": 3}, node_folders="ab", per_node=1), [STOPPED])
        # The first node is lost, and a new one takes its place.
        self.assertEqual(self.on(2, flags, flags, node_folders=["new", "b"], per_node=1), [REST, ([], 0)])
        os.chdir("a")
        self.assertEqual(self.on(1, flags), [REST])
        for node in ("a", "b", "new"):
            self.assert_same_model(f"../{node}/out", "../whole")

    def test_a_batch_that_the_processes_do_not_divide_is_refused(self):
        self.assertIn(
            "--total_batch_size 6 or 8", on_ranks(2, fail_in_the_first_rank, PORTABLE | {"total_batch_size": 7})[0]
        )


class OneProcessTest(ProcessesCase):
    def test_prepare_only_leaves_nothing_to_tokenize(self):
        flags = PORTABLE | {"transform": str.upper}
        run = pretrain(**flags | {"use_cpu": None, "tf32": True, "fsdp": True}, prepare_only=True)
        self.assertEqual((run.model, os.listdir("out")), (None, ["_run"]))
        cached = {path: path.stat().st_mtime_ns for path in Path("cache").rglob("*.arrow")}
        with tokenizer_trained_by(Mock(side_effect=AssertionError)):
            self.assertEqual(Path(pretrain(**flags).output_dir).name, "out")
        self.assertEqual({path: path.stat().st_mtime_ns for path in Path("cache").rglob("*.arrow")}, cached)

    @parameterized.expand([({}, [3, 6, 7]), ({"save_steps": 5}, [3, 5, 7])])
    def test_save_minutes(self, flags, steps):
        with patch("transformers.pretraining.training.trainer.time") as clock:
            # A step takes a minute.
            clock.monotonic = lambda: 60 * len(self.steps)
            self.train(**{"save_steps": None, "max_steps": 7, "save_minutes": 2.5} | flags)
        self.assertEqual(sorted(int(path.name[-1]) for path in Path("out").glob("checkpoint-*")), steps)

    @parameterized.expand([({"eval_steps": 3}, [4, 5, 6]), ({}, [])])
    def test_a_signal_in_an_evaluation_does_not_wait_for_its_end(self, flags, steps):
        class Signals(TrainerCallback):
            def on_prediction_step(self, *args, **kwargs):
                signal.raise_signal(signal.SIGTERM)

        flags = flags | {"per_device_eval_batch_size": 1, "logging_steps": 3}
        self.train(**flags, output_dir="whole")
        with self.assertRaises(SystemExit) as stop:
            self.train(**flags, callbacks=[Signals()])
        self.train(**flags)
        self.assertEqual((stop.exception.code, self.steps), (143, steps))
        logs = [read(f"{name}/trainer_state.json")["log_history"] for name in ("out", "whole")]
        self.assertEqual(*([(each["step"], each.get("loss"), each.get("eval_loss")) for each in log] for log in logs))
        self.assertEqual(signal.getsignal(signal.SIGTERM), signal.SIG_DFL)

    def test_running_out_of_memory_keeps_the_rows_of_a_step(self):
        forward = T5ForConditionalGeneration.forward

        def small_device(model, **inputs):
            if model.training and len(inputs["input_ids"]) > 3:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return forward(model, **inputs)

        self.on(1, {"output_dir": "whole"})
        with patch.object(T5ForConditionalGeneration, "forward", functools.wraps(forward)(small_device)):
            self.on(1, {"auto_find_batch_size": True, "fast_training": False})
        self.assert_same_model("out", "whole")

    def test_flags_that_would_not_be_followed_are_refused(self):
        for flags in (
            {"gradient_accumulation_steps": 2},
            {"train_sampling_strategy": "sequential"},
            {"accelerator_config": {"split_batches": True}},
            {"stream_lanes": 4},
        ):
            self.assert_refused(f"--{next(iter(flags))}", self.call, **PORTABLE | flags)
