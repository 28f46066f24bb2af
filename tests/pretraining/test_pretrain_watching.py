"""What a run shows on its way, Ctrl-C, and the object that it returns."""

import multiprocessing
import os
import signal
from pathlib import Path
from unittest.mock import patch

import datasets
from parameterized import parameterized

from tests.pretraining.pretrain_helper import FLAGS, PretrainCase, make_texts, read, weights, write_corpus
from transformers import Objective, PretrainingRun, TrainerCallback
from transformers.pretraining.fill import fill
from transformers.pretraining.objectives.span import SpanCorruption
from transformers.pretraining.settings.schedule import intervals
from transformers.testing_utils import CaptureStderr, require_torch


class CtrlC(TrainerCallback):
    """Presses it so many `times` in the middle of a step. A terminal signals the data loader's workers too."""

    def __init__(self, step, times=1):
        self.step, self.times = step, times

    def on_pre_optimizer_step(self, args, state, control, **kwargs):
        for _ in range(self.times if state.global_step + 1 == self.step else 0):
            signal.raise_signal(signal.SIGINT)
            for worker in multiprocessing.active_children():
                os.system(f"kill -INT {worker.pid}")


def steps_of(history, key):
    return [entry["step"] for entry in history if key in entry]


@require_torch
class OnTheWayTest(PretrainCase):
    def test_any_length_has_twenty_points_or_more_and_a_long_one_is_evaluated(self):
        for steps in (1, 19, 20, 39, 40, 499, 500, 999, 12_345, 10**7):
            found = intervals({"do_eval": True}, steps, 8)
            self.assertGreaterEqual(steps // found["logging_steps"], min(steps, 20))
            self.assertEqual(steps // found.get("eval_steps", steps + 1) >= 5, steps >= 500)

    def test_a_short_run_has_a_curve_unless_its_flags_say_otherwise(self):
        self.assertEqual(steps_of(self.train(max_steps=45, save_steps=99).history, "loss"), list(range(2, 45, 2)))
        self.assertEqual(steps_of(self.train(logging_steps=3, output_dir="own").history, "loss"), [3, 6])

    @parameterized.expand([({"eval_strategy": "no"}, [10]), ({"do_eval": False}, []), ({}, [2, 4, 6, 8, 10])])
    def test_a_long_run_scores_a_sample_on_the_way_and_all_at_its_end(self, flags, steps):
        sizes = []

        class Sizes(TrainerCallback):
            def on_evaluate(self, *args, eval_dataloader, **kwargs):
                sizes.append(len(eval_dataloader.dataset))

        write_corpus("valid.txt", seed=1)
        flags = flags | {"max_steps": 10, "validation_file": "valid.txt", "max_eval_samples": 20}
        whole = self.train(**flags, output_dir="short")
        with patch.multiple("transformers.pretraining.settings.schedule", _LONG_RUN=10, _LEAST_SCORED=5):
            run = self.train(**flags, callbacks=[Sizes()])
        self.assertEqual((steps_of(run.history, "eval_loss"), sizes), (steps, ([5] * 4 + [20])[5 - len(steps) :]))
        self.assertEqual(
            (weights("out"), run.metrics.get("eval_loss")), (weights("short"), whole.metrics.get("eval_loss"))
        )

    def test_the_plot_and_the_examples_are_refreshed_at_each_evaluation(self):
        def save(figure, path, **_):
            Path(path).write_text(str(list(figure.axes[0].lines[1].get_xdata())), encoding="utf-8")

        seen = []

        class Look(TrainerCallback):
            def on_step_begin(self, *args, **kwargs):
                seen.extend(path.read_text("utf-8") for path in Path("out").glob("loss.png"))

        with (
            patch("matplotlib.figure.Figure.savefig", save),
            patch.object(SpanCorruption, "show", return_value="") as show,
        ):
            self.train(eval_steps=2, callbacks=[Look()], kill_at=4)
            self.train(eval_steps=2, callbacks=[Look()])
        self.assertEqual([each.count(",") + 1 for each in seen], [1, 1, 1, 2, 2])
        self.assertEqual((show.call_count, Path("out/loss.png").read_text("utf-8").count(",")), (3, 2))
        self.assertEqual([path.name for path in Path("out").rglob("*.png")], ["loss.png"])

    def test_a_plot_of_the_users_own_stays_and_the_runs_own_keeps_no_other_run_out(self):
        self.train(eval_steps=2, save_steps=6, kill_at=4)
        self.train(seed=1, eval_steps=2, kill_at=4)
        self.assertFalse(Path("out-2").exists())
        Path("out/loss.png").write_bytes(b"mine")
        self.train(seed=1, eval_steps=2)
        self.assertEqual(Path("out/loss.png").read_bytes(), b"mine")

    def test_a_small_text_is_prepared_without_bars(self):
        with CaptureStderr(replay=False) as small:
            self.train(disable_tqdm=None)
        with (
            patch("transformers.pretraining.data.progress_bars._LARGE_BYTES", 10),
            CaptureStderr(replay=False) as large,
        ):
            write_corpus(seed=1)
            self.train(disable_tqdm=None)
        bars = [{line.partition(":")[0] for line in each.err.splitlines() if "%|" in line} for each in (small, large)]
        self.assertEqual(bars[0], {"Training"})
        self.assertGreater(len(bars[1] - bars[0]), 2)
        self.assertTrue(datasets.is_progress_bar_enabled())


@require_torch
class CtrlCTest(PretrainCase):
    def setUp(self):
        super().setUp()
        self.addCleanup(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))

    def interrupted(self, *press, **flags):
        with self.assertRaises(KeyboardInterrupt):
            self.train(save_steps=100, lr_scheduler_type="linear", callbacks=[CtrlC(*press)], **flags)
        self.assertIs(signal.getsignal(signal.SIGINT), signal.default_int_handler)
        return [path.name for path in Path("out").glob("checkpoint-*")]

    @parameterized.expand([(0,), (2,)])
    def test_it_saves_and_the_same_call_goes_on(self, workers):
        self.assertEqual(self.interrupted(3, dataloader_num_workers=workers), ["checkpoint-3"])
        self.train(save_steps=100, lr_scheduler_type="linear", dataloader_num_workers=workers)
        self.assertEqual(self.steps, [4, 5, 6])
        self.train(lr_scheduler_type="linear", output_dir="whole")
        self.assertEqual(weights("out"), weights("whole"))

    @parameterized.expand([(3, 2), (1, 1)])
    def test_a_second_one_or_one_before_any_work_leaves_at_once(self, step, times):
        self.assertEqual(self.interrupted(step, times), [])


@require_torch
class ReturnedRunTest(PretrainCase):
    TEXT = f"{make_texts()[0][:20]} <extra_id_0> abc"

    def test_it_is_the_same_from_the_call_from_a_second_call_and_from_its_folder(self):
        first = self.train(eval_steps=4)
        for run in (self.train(eval_steps=4), PretrainingRun.from_folder("out")):
            self.assertEqual((run.history, run.metrics), (first.history, first.metrics))
            self.assertEqual(run.fill(self.TEXT), first.fill(self.TEXT))
        self.assertEqual(first.fill(self.TEXT), fill("out", self.TEXT))
        training, validation = first.plot().axes[0].lines
        self.assertEqual(list(training.get_ydata()), [each["loss"] for each in first.history if "loss" in each])
        self.assertEqual(
            (list(validation.get_xdata()), validation.get_ydata()[-1]), ([4, 6], first.metrics["eval_loss"])
        )

    def test_an_unfinished_run_is_taken_at_its_newest_checkpoint(self):
        self.train(kill_at=6)
        run = PretrainingRun.from_folder("out")
        self.assertEqual((steps_of(run.history, "loss"), run.metrics), ([1, 2, 3, 4], {}))
        self.assertEqual(run.fill(self.TEXT), fill("out/checkpoint-4", self.TEXT))

    def test_fill_uses_the_objects_that_the_call_was_given(self):
        seen = []

        class Own(Objective):
            def lengths(self, input_length):
                return input_length, input_length

            def corrupt(self, rows, generator):
                return {"input_ids": rows, "labels": rows}

            def fill(self, model, parts, max_new_tokens):
                seen.append(parts)

        flags = FLAGS | {"objective": Own, "transform": str.upper}
        self.call(**flags).fill("ab <mask> cd")
        PretrainingRun.from_folder("out", objective=Own, transform=str.upper).fill("ef <mask> g")
        self.assertEqual(seen, [["AB", " CD"], ["EF", " G"]])

    def test_what_is_no_trained_run_is_refused(self):
        run = self.train(prepare_only=True)
        for call in (lambda: run.fill(self.TEXT), run.plot, lambda: PretrainingRun.from_folder("bytes")):
            self.assertRaises(ValueError, call)

    def test_a_folders_name_stays_text_in_the_table(self):
        run = self.train(output_dir="<b>&")
        self.assertIn("&lt;b&gt;&amp;", run._repr_html_())
        self.assertIn(f"{read('<b>&/eval_results.json')['eval_loss']:.4g}", run._repr_html_())
