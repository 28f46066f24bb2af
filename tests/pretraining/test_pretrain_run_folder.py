"""What a command does with the runs and the files that it finds."""

import contextlib
import json
import os
import re
import shutil
import signal
import time
import unittest.mock
from pathlib import Path

from parameterized import parameterized

from tests.pretraining.pretrain_helper import FLAGS, PretrainCase, read, snapshot, weights, write_corpus
from transformers import EarlyStoppingCallback, TrainerCallback, pretrain
from transformers.pretraining.folder.run_folder import RunFolder
from transformers.testing_utils import CaptureLogger, require_torch
from transformers.utils import logging


class At(TrainerCallback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            self.action(control)


def checkpoints(folder):
    return sorted(int(path.name.split("-")[1]) for path in Path(folder).glob("checkpoint-*"))


@require_torch
class ResumeTest(PretrainCase):
    def setUp(self):
        super().setUp()
        self.unbroken = self.train(output_dir="unbroken")

    def assert_unbroken(self, run, steps):
        self.assertEqual(self.steps, steps)
        for name in ("model.safetensors", "config.json", "generation_config.json", "tokenizer.json"):
            self.assertEqual(Path(run.output_dir, name).read_bytes(), Path("unbroken", name).read_bytes(), name)
        for name in ("train_loss", "train_tokens", "eval_loss"):
            self.assertAlmostEqual(run.metrics[name], self.unbroken.metrics[name], places=5, msg=name)

    def test_the_flag_alone_takes_the_recorded_flags_from_any_working_folder(self):
        self.train(kill_at=4)
        flags = read("out/run_flags.json")["flags"]
        write_corpus("elsewhere/corpus.txt", seed=1)
        with contextlib.chdir("elsewhere"):
            run = self.call(resume_from_checkpoint="../out")
        self.assert_unbroken(run, [3, 4, 5, 6])
        self.assertEqual(read("out/run_flags.json")["flags"], flags)

    def test_the_ordinary_step_resumes_to_the_same_bits(self):
        flags = {"fast_training": False, "config_overrides": "d_model=32"}
        self.train(**flags, output_dir="ordinary")
        self.train(**flags, kill_at=4)
        self.assertTrue(weights(self.train(**flags).output_dir) == weights("ordinary"))

    def test_a_recorded_plan_outlives_a_change_of_the_defaults(self):
        self.train(kill_at=4)
        with unittest.mock.patch.dict("transformers.pretraining.settings.recipe.RECIPES", muon={"learning_rate": 1.0}):
            self.assert_unbroken(self.train(), [3, 4, 5, 6])

    def test_a_finished_run_is_left_as_it_is(self):
        before = snapshot("unbroken")
        for flags in (
            {**FLAGS, "output_dir": "unbroken"},
            {"resume_from_checkpoint": "unbroken"},
            {"resume_from_checkpoint": "unbroken/checkpoint-6"},
            {**FLAGS, "output_dir": "unbroken", "resume_from_checkpoint": True, "logging_steps": 1},
        ):
            run = self.call(**flags)
            self.assertEqual((self.steps, run.metrics, snapshot("unbroken")), ([], self.unbroken.metrics, before))
        self.assertTrue(run.model.shared.weight.equal(self.unbroken.model.shared.weight))
        self.assert_refused("all its steps", self.call, resume_from_checkpoint="unbroken", learning_rate=0.5)

    def test_a_new_rate_and_decay_are_used_also_after_a_kill_before_the_next_checkpoint(self):
        self.train(kill_at=4)
        rates = self.watcher.rates
        self.call(resume_from_checkpoint="out", learning_rate=0.01, weight_decay=0.5, save_steps=5, kill_at=4)
        self.assertIn("--learning_rate was 0.04 and is now 0.01", self.printed.getvalue())
        self.call(resume_from_checkpoint="out")
        self.assertAlmostEqual(self.watcher.rates[0], rates[2] / 4)
        self.assertEqual((self.watcher.group["weight_decay"], checkpoints("out")), (0.5, [2, 5, 6]))

    def test_each_change_is_said_once_and_a_plateau_schedule_can_take_over(self):
        self.train(kill_at=4)
        flags = {
            "learning_rate": 0.0123,
            "lr_scheduler_type": "reduce_lr_on_plateau",
            "eval_steps": 1,
            "save_steps": 5,
        }
        with CaptureLogger(logging.get_logger()) as logged:
            self.call(resume_from_checkpoint="out", **flags)
        self.assertEqual(self.watcher.rates, [0.0123] * 4)
        said = self.printed.getvalue() + logged.out
        self.assertEqual([len(re.findall(f"{name}\\W+(was|\\d+ .from)", said)) for name in flags], [1] * len(flags))

    def test_a_finished_run_is_made_longer_and_its_first_result_kept(self):
        first = weights("unbroken")
        self.call(resume_from_checkpoint="unbroken", max_steps=8, config_overrides="dropout_rate=0")
        self.assertEqual((self.steps, weights("unbroken/_earlier/1")), ([7, 8], first))
        self.assertAlmostEqual(self.watcher.rates[0], 0.04 * 2 / 7)
        self.assertRegex(self.printed.getvalue(), r"step 7 has a rate of 0.01143, not 0\b")
        self.assertEqual(read("unbroken/config.json")["dropout_rate"], 0)

    @parameterized.expand(
        [
            ({"optim": "adamw_rms"}, "optimizer's state"),
            ({"optim_args": "momentum=0.5"}, "optimizer's state"),
            ({"config_overrides": "d_model=16"}, "shapes"),
            ({"tokenizer_name": "bytes"}, "embeddings"),
            ({"model_name_or_path": "unbroken"}, "comes from the checkpoint"),
            ({"max_steps": 3}, "at step 4"),
            ({"num_train_epochs": 0.01}, "at step 4"),
        ]
    )
    def test_what_cannot_change_is_refused(self, flags, reason):
        self.train(kill_at=6)
        self.assert_refused(reason, self.call, resume_from_checkpoint="out", **flags)

    def test_naming_the_checkpoint_as_the_model_too_changes_nothing(self):
        self.train(kill_at=4)
        checkpoint = "out/checkpoint-2"
        run = self.call(checkpoint, resume_from_checkpoint=checkpoint, train_file="./corpus.txt")
        self.assert_unbroken(run, [3, 4, 5, 6])
        self.assertNotIn(" and is now ", self.printed.getvalue())

    def test_a_final_evaluation_that_failed_is_repeated_with_other_flags(self):
        with unittest.mock.patch("transformers.Trainer.evaluate", side_effect=MemoryError):
            self.assertRaises(MemoryError, self.train)
        shutil.rmtree("out/checkpoint-6")
        self.assert_unbroken(self.call(resume_from_checkpoint="out", per_device_eval_batch_size=1), [])

    def test_going_back_makes_that_line_the_current_one(self):
        shutil.copytree("unbroken", "out")
        back = {"resume_from_checkpoint": "out/checkpoint-2", "learning_rate": 0.01, "save_total_limit": 1}
        self.call(**back | {"output_dir": "expected"})
        self.call(**back, kill_at=6)
        self.assertEqual((checkpoints("out"), checkpoints("out/_earlier/1")), ([4], [4, 6]))
        self.call(**back)
        self.assertEqual((self.steps, weights("out")), ([5, 6], weights("expected")))
        self.assertEqual(weights("out/_earlier/1"), weights("unbroken"))
        self.assert_unbroken(self.call(resume_from_checkpoint="out/_earlier/1/checkpoint-4", output_dir="old"), [5, 6])

    def test_a_branch_that_is_killed_before_its_first_checkpoint_goes_on_from_the_branching(self):
        flags = {"resume_from_checkpoint": "unbroken/checkpoint-2", "output_dir": "branch"}
        self.call(**flags, kill_at=4)
        self.assert_unbroken(self.call(**flags), [3, 4, 5, 6])

    def test_a_checkpoint_on_its_own_is_not_taken_for_a_run(self):
        shutil.copytree("unbroken/checkpoint-4", "last-checkpoint")
        before = snapshot("last-checkpoint")
        self.assert_unbroken(self.call(resume_from_checkpoint="last-checkpoint"), [5, 6])
        self.assertEqual(snapshot("last-checkpoint"), before)

    def test_a_checkpoint_without_a_record_resumes_under_the_flags(self):
        self.train(kill_at=4, logging_steps=1)
        for path in [*Path("out").rglob("run_flags.json"), *Path("out").rglob("checksums.json")]:
            path.unlink()
        self.assert_unbroken(self.train(resume_from_checkpoint=True), [3, 4, 5, 6])

    @parameterized.expand(["model.safetensors", "optimizer.pt", "tokenizer.json", "data_state_0.json"])
    def test_a_damaged_checkpoint_is_named_passed_over_and_kept(self, name):
        self.train(kill_at=6)
        with open(f"out/checkpoint-4/{name}", "r+b") as file:
            file.seek(os.path.getsize(file.name) - 300)
            file.write(b"7" * 16)
        self.assert_refused(f"{name}.*checkpoint-2", self.call, resume_from_checkpoint="out/checkpoint-4")
        with self.assertLogs("transformers", "WARNING") as logs:
            self.assert_unbroken(self.train(), [3, 4, 5, 6])
        self.assertRegex("".join(logs.output), f"checkpoint-4.*{name}")
        self.assertEqual(checkpoints("out/_earlier/1"), [4])

    def test_a_callbacks_stop_can_be_resumed_but_not_an_early_stop(self):
        self.train(callbacks=[At(3, lambda control: setattr(control, "should_training_stop", True))])
        self.assert_unbroken(self.call(resume_from_checkpoint="out"), [3, 4, 5, 6])
        early = {"eval_steps": 2, "metric_for_best_model": "loss", "output_dir": "early"}
        self.train(**early, callbacks=[EarlyStoppingCallback(early_stopping_threshold=100)])
        self.call(resume_from_checkpoint="early")
        self.assertEqual((self.steps, checkpoints("early")), ([], [2, 4]))

    @unittest.skipIf(os.name == "nt", "needs SIGTERM")
    def test_a_run_that_sigterm_stops_is_not_finished(self):
        flags = {"enable_jit_checkpoint": True, "save_steps": 100}
        with self.assertRaisesRegex(SystemExit, "143"):
            self.train(**flags, callbacks=[At(3, lambda _: signal.raise_signal(signal.SIGTERM))])
        self.assertFalse(Path("out/model.safetensors").exists())
        self.assert_unbroken(self.train(**flags), [4, 5, 6])

    @unittest.skipIf(os.name == "nt", "needs SIGTERM")
    def test_a_step_that_sigterm_interrupts_counts_once(self):
        class Signals(TrainerCallback):
            def on_step_begin(self, args, state, control, **kwargs):
                if state.global_step == 3:
                    signal.raise_signal(signal.SIGTERM)

        flags = {"enable_jit_checkpoint": True, "save_steps": 100}
        self.assertRaises(SystemExit, self.train, **flags, callbacks=[Signals()])
        self.assertEqual(self.train(**flags).metrics["train_tokens"], self.unbroken.metrics["train_tokens"])

    def test_a_saved_run_is_scored_at_its_own_length_and_noise(self):
        flags = {"max_seq_length": 20, "mlm_probability": 0.3}
        own = self.train(**flags).metrics["eval_loss"]
        before = snapshot("out")
        score = {"do_eval": True, "train_file": "corpus.txt", "max_eval_samples": 4, "use_cpu": True}
        for source in ("out", "out/checkpoint-6"):
            run = self.call(source, **score, output_dir="out")
            self.assertAlmostEqual(run.metrics["eval_loss"], own, places=5)
            self.assertEqual((Path(run.output_dir).name, snapshot("out")), ("out-2", before))
        run = self.call("out/checkpoint-2", **score, output_dir="out", overwrite_output_dir=True)
        self.assertEqual(read("out/eval_results.json"), run.metrics)
        self.assertEqual((checkpoints("out"), read("out/_earlier/1/eval_results.json")["eval_loss"]), ([2, 4, 6], own))

    def test_a_record_cannot_name_files_outside_its_folder(self):
        self.train(kill_at=4)
        record = read("out/run_flags.json") | {"pending": {"delete": ["../corpus.txt"]}}
        Path("out/run_flags.json").write_text(json.dumps(record), encoding="utf-8")
        self.assert_refused("damaged", self.call, resume_from_checkpoint="out")
        self.assert_unbroken(self.call(resume_from_checkpoint="out/checkpoint-2"), [3, 4, 5, 6])


@require_torch
class NothingIsLostTest(PretrainCase):
    def test_another_run_goes_beside_and_is_found_there_again(self):
        self.train(kill_at=4)
        before = snapshot("out")
        self.train(seed=1, kill_at=4)
        self.assertEqual(snapshot("out"), before)
        shutil.rmtree("out")
        self.assertEqual((Path(self.train(seed=1).output_dir).name, self.steps), ("out-2", [3, 4, 5, 6]))

    def test_the_same_command_on_other_text_is_another_run(self):
        self.train()
        write_corpus(seed=1)
        self.assertEqual(Path(self.train().output_dir).name, "out-2")

    def test_a_resume_does_not_replace_another_run(self):
        self.train(output_dir="A")
        self.train(seed=7)
        before = snapshot("out")
        run = self.call(resume_from_checkpoint="A/checkpoint-2", output_dir="out")
        self.assertEqual((snapshot("out"), weights(run.output_dir)), (before, weights("A")))

    @parameterized.expand([(".", "t5-mlm"), ("mine", "mine-2")])
    def test_the_users_files_stay(self, asked, used):
        Path(asked).mkdir(exist_ok=True)
        for name in ("README.md", "config.json", "tokenizer.json"):
            Path(asked, name).write_text("mine", encoding="utf-8")
        self.assertEqual(self.train(output_dir=asked).output_dir, str(self.folder / used))
        self.assertEqual(
            {Path(asked, name).read_text(encoding="utf-8") for name in ("README.md", "config.json")}, {"mine"}
        )

    def test_files_that_the_user_writes_during_a_run_are_kept(self):
        def write(_):
            for name in ("README.md", "config.json"):
                Path("out", name).write_text("mine", encoding="utf-8")

        self.train(callbacks=[At(3, write)])
        self.assertEqual(
            {Path("out", name).read_text(encoding="utf-8") for name in ("README.md", "_earlier/1/config.json")},
            {"mine"},
        )
        self.assertTrue(Path("out/run_README.md").exists() and read("out/config.json")["d_model"] == 8)

    @parameterized.expand(
        [
            ({"optim_args": "momentun=0.9"},),
            ({"train_file": "corpsu.txt"},),
            ({"optim_target_modules": "nothing"},),
            ({"prediction_loss_only": True},),
            ({"lr_scheduler_type": "cosine_with_min_lr"},),
            ({"model_name_or_path": "out/checkpoint-2"},),
        ]
    )
    def test_a_mistyped_overwrite_deletes_nothing(self, mistake):
        self.train()
        self.assert_refused("", self.train, overwrite_output_dir=True, **mistake)

    def test_an_overwrite_deletes_after_its_first_step_and_never_its_own_checkpoints(self):
        self.train(do_predict=True)
        Path("out/notes.txt").write_text("mine", encoding="utf-8")
        flags = {"seed": 1, "save_steps": 3, "overwrite_output_dir": True}
        old = weights("out")
        self.train(**flags, kill_at=1)
        self.assertEqual(checkpoints("out"), [2, 4, 6])
        self.train(**flags, kill_at=5)
        self.assertEqual((checkpoints("out"), weights("out")), ([3], old))
        self.train(**flags)
        self.assertEqual((self.steps, Path("out/_earlier").exists()), ([4, 5, 6], False))
        self.train(**flags)
        self.assertEqual((len(self.steps), Path("out/notes.txt").exists()), (6, True))
        self.assertEqual(weights("out"), weights(self.train(seed=1, output_dir="fresh").output_dir))

    def test_a_requeued_overwrite_stops_if_its_corpus_has_grown_and_can_go_on(self):
        self.train(overwrite_output_dir=True, kill_at=6)
        write_corpus(count=151)
        self.assert_refused("train_file", self.train, overwrite_output_dir=True)
        self.train(overwrite_output_dir=True, resume_from_checkpoint="out")
        self.assertEqual((self.steps, checkpoints("out")), ([5, 6], [2, 4, 6]))

    @parameterized.expand([({"seed": 1},), ({},)])
    def test_an_overwrite_keeps_an_unfinished_run_which_can_still_be_resumed(self, flags):
        self.train(output_dir="unbroken")
        self.train(kill_at=6)
        self.train(**flags, overwrite_output_dir=True, save_steps=3)
        self.assertEqual((checkpoints("out"), checkpoints("out/_earlier/1")), ([3, 6], [2, 4]))
        self.call(resume_from_checkpoint="out/_earlier/1")
        self.assertEqual((self.steps, weights("out/_earlier/1")), ([5, 6], weights("unbroken")))

    @parameterized.expand(
        [
            ({"resume_from_checkpoint": "out/checkpoint-2", "save_total_limit": 1},),
            ({"resume_from_checkpoint": "out", "max_steps": 10, "save_total_limit": 1},),
            ({**FLAGS, "overwrite_output_dir": True, "save_total_limit": 1},),
        ]
    )
    def test_only_files_that_the_run_wrote_and_nobody_has_picked_from_are_deleted(self, flags):
        self.train()
        Path("out/checkpoint-4/trainer_state.json").unlink()
        slimmed = weights("out/checkpoint-4")
        mine = ["checkpoint-1/a", "checkpoint-2/b", "checkpoint-8/c", "checkpoint-1000/d", "checkpoint-best/e"]
        for path in (Path("out", name) for name in mine):
            path.parent.mkdir(exist_ok=True)
            path.write_text(path.name, encoding="utf-8")
        self.call(**flags)
        kept = [content for content, _ in snapshot("out").values()]
        self.assertEqual([each for each in (slimmed, b"a", b"b", b"c", b"d", b"e") if each not in kept], [])
        self.assertEqual(len(list(Path("out").glob("checkpoint-*/trainer_state.json"))), 1)

    def test_a_folder_that_appears_under_a_checkpoints_name_is_kept(self):
        def write(_):
            Path("out/checkpoint-4").mkdir()
            Path("out/checkpoint-4/model.safetensors").write_bytes(b"mine")

        self.train(callbacks=[At(3, write)], save_total_limit=1)
        self.assertEqual((checkpoints("out"), weights("out/_earlier/1/checkpoint-4")), ([6], b"mine"))

    def test_the_limit_keeps_the_best_checkpoint_and_takes_callbacks_files_along(self):
        class Adds(TrainerCallback):
            def on_save(self, args, state, control, **kwargs):
                Path(f"out/checkpoint-{state.global_step}/samples.txt").touch()

        # The first evaluation has the highest loss.
        flags = {"eval_steps": 2, "load_best_model_at_end": True, "greater_is_better": True, "max_steps": 8}
        self.train(**flags, save_total_limit=1, callbacks=[Adds()], kill_at=7)
        self.assertEqual(checkpoints("out"), [2, 6])
        self.train(**flags, save_total_limit=1)
        self.assertEqual((checkpoints("out"), weights("out")), ([2], weights("out/checkpoint-2")))

    @parameterized.expand([({},), ({"overwrite_output_dir": True},), ({"resume_from_checkpoint": True},)])
    def test_a_folder_in_use_keeps_a_second_run_out(self, flags):
        second = []
        self.train(callbacks=[At(3, lambda _: second.append(pretrain(**FLAGS | flags | {"max_steps": 4})))])
        self.assertEqual((Path(second[0].output_dir).name, checkpoints("out")), ("out-2", [2, 4, 6]))

    @unittest.skipUnless(hasattr(os, "fork"), "needs fork")
    def test_a_worker_that_outlives_its_killed_run_does_not_hold_the_lock(self):
        if (run := os.fork()) == 0:
            os.setsid()
            folder = RunFolder(Path("out"))
            folder.lock()
            if os.fork() == 0:
                Path("forked").touch()
                time.sleep(60)
            while not Path("forked").exists():
                time.sleep(0.01)
            os._exit(0)
        os.waitpid(run, 0)
        self.addCleanup(os.killpg, run, signal.SIGKILL)
        self.assertEqual(Path(self.train().output_dir).name, "out")

    @parameterized.expand([("data", "data"), ("data", "data/out"), ("data/**/*.*", "data/out")])
    def test_a_run_never_reads_its_own_output_or_cache(self, pattern, folder):
        write_corpus("data/corpus.txt")
        flags = {"train_file": pattern, "output_dir": folder, "cache_dir": "data/cache"}
        self.train(**flags, kill_at=4)
        self.train(**flags)
        self.train(**flags | {"output_dir": "data/next"})
        self.train()
        self.assertEqual([weights(folder), weights("data/next")], [weights("out")] * 2)
        self.assert_refused("--dataset_name", self.train, train_file=None, dataset_name="data", output_dir="data/new")
