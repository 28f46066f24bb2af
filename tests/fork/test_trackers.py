"""TensorBoard, wandb and trackio themselves, offline, and a notebook's kernel."""

import base64
import json
import os
import sys
from pathlib import Path
from unittest.mock import patch

import nbclient
import nbformat
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.finetuning.finetune_helper import FinetuneCase
from tests.pretraining.pretrain_helper import FLAGS, PretrainCase, read


SECRETS = {"hub_token": "hf_" + "towrite" * 5, "token": "hf_" + "toread" * 5}


class TrackerCase(FinetuneCase):
    def two_runs_and_a_resume(self, tracker):
        """The first is killed after step 5, and goes on from step 4. Both have one name."""
        flags = {"report_to": tracker, "run_name": "mine", "objective": "ul2", **SECRETS}
        with patch.object(
            sys, "argv", ["pretrain", "--token", SECRETS["token"], f"--hub_token={SECRETS['hub_token']}"]
        ):
            self.train(**flags, kill_at=6)
            self.train(**flags)
            self.train(**flags, seed=1, output_dir="other")

    def four_fine_tunings_and_a_resume(self, tracker):
        """Two calls of two seeds each. The second training is killed after step 5, and goes on from step 4."""
        flags = {"report_to": tracker, "run_name": "mine", "seeds": 2, "max_steps": 6, "save_steps": 2}
        flags["token"] = SECRETS["token"]
        with patch.object(sys, "argv", ["finetune", "--token", SECRETS["token"]]):
            self.finetune(**flags, kill_in=2, kill_at=6)
            self.finetune(**flags)
            self.finetune(**flags, overwrite_output_dir=True)

    def assert_no_secret(self):
        written = b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file())
        self.assertEqual([secret for secret in SECRETS.values() if secret.encode() in written], [])


class TensorBoardTest(TrackerCase):
    def test_a_run_has_one_folder_and_each_step_once(self):
        self.two_runs_and_a_resume("tensorboard")
        for folder in ("out", "other"):
            (logs,) = Path(folder, "runs").iterdir()
            events = EventAccumulator(str(logs)).Reload()
            self.assertEqual([each.step for each in events.Scalars("train/loss")], [1, 2, 3, 4, 5, 6])
            self.assertEqual([each.step for each in events.Scalars("eval/loss")], [6])
            flags = json.loads(events.Tensors("flags/text_summary")[-1].tensor_proto.string_val[0])
            self.assertEqual((flags["train_file"], flags["objective"]), (["corpus.txt"], "ul2"))
        self.assert_no_secret()

    def test_each_fine_tuning_keeps_its_curve_and_its_score(self):
        self.four_fine_tunings_and_a_resume("tensorboard")
        scores, found = read("tuned/all_results.json")["validation_scores"], []
        for logs in Path("tuned/runs").iterdir():
            events = EventAccumulator(str(logs)).Reload()
            self.assertEqual([each.step for each in events.Scalars("train/loss")], [1, 2, 3, 4, 5, 6])
            flags = json.loads(events.Tensors("flags/text_summary")[-1].tensor_proto.string_val[0])
            (score,) = events.Scalars("eval/score")
            self.assertAlmostEqual(score.value, scores[flags["seed"] - 42], places=4)
            found.append(flags["seed"])
        self.assertEqual(sorted(found), [42, 42, 43, 43])
        self.assert_no_secret()

    def test_a_score_is_logged_in_its_own_folder(self):
        self.train()
        self.call("out", train_file="corpus.txt", do_eval=True, report_to="tensorboard", output_dir="score")
        self.assertEqual((len(list(Path("score/runs").iterdir())), Path("runs").exists()), (1, False))


class WandbTest(TrackerCase):
    def setUp(self):
        super().setUp()
        places = dict.fromkeys(
            ["WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"], str(self.folder)
        )
        self.enterContext(patch.dict(os.environ, places, WANDB_MODE="offline", WANDB_ERROR_REPORTING="false"))
        import wandb

        self.wandb = wandb
        self.addCleanup(wandb.teardown)

    def assert_runs(self, count, wanted, unwanted):
        self.assertIsNone(self.wandb.run)
        self.wandb.teardown()
        logs = {}
        for path in Path("wandb").glob("offline-run-*/*.wandb"):
            logs[path.name] = logs.get(path.name, b"") + path.read_bytes()
        self.assertEqual(len(logs), count)
        for content in logs.values():
            self.assertEqual([each for each in (*wanted, unwanted) if each.encode() in content], wanted)
        self.assert_no_secret()

    def test_a_run_has_one_id_with_its_flags_and_its_final_scores(self):
        self.two_runs_and_a_resume("wandb")
        self.assert_runs(2, ["corpus.txt", '"ul2"', "eval/loss", "mine"], unwanted="Held-out")

    def test_each_fine_tuning_has_one_id(self):
        self.four_fine_tunings_and_a_resume("wandb")
        self.assert_runs(4, ["train.jsonl", "train/loss", "eval/score", "mine"], unwanted="test/loss")

    def test_a_run_of_the_users_own_is_used_and_left_open(self):
        with self.wandb.init() as own:
            self.train(report_to="wandb")
            self.assertIs(self.wandb.run, own)
            self.assertEqual(own.config["objective"], "span")


class TrackioTest(TrackerCase):
    def test_a_run_or_a_fine_tuning_has_one_name_with_its_flags_and_its_final_scores(self):
        # trackio reads that only once in a process, so this is one test.
        self.enterContext(patch.dict(os.environ, TRACKIO_DIR=str(self.folder / "trackio")))
        from trackio import SQLiteStorage, utils

        self.assertEqual(utils.TRACKIO_DIR, self.folder / "trackio")
        self.two_runs_and_a_resume("trackio")
        first, second = names = sorted(SQLiteStorage.get_runs("huggingface"))
        self.assertEqual(first, "mine")
        for name in names:
            logs, flags = (
                SQLiteStorage.get_logs("huggingface", name),
                SQLiteStorage.get_run_config("huggingface", name),
            )
            self.assertEqual({each["train/global_step"] for each in logs if "train/loss" in each}, {*range(1, 7)})
            self.assertEqual(sum("eval/loss" in each for each in logs), 1)
            self.assertEqual((flags["train_file"], flags["objective"]), (["corpus.txt"], "ul2"))

        self.four_fine_tunings_and_a_resume("trackio")
        self.assertEqual(len(names := set(SQLiteStorage.get_runs("huggingface")) - {first, second}), 4)
        for name in names:
            logs = SQLiteStorage.get_logs("huggingface", name)
            self.assertEqual({each["train/global_step"] for each in logs if "train/loss" in each}, {*range(1, 7)})
            self.assertEqual(sum("eval/score" in each for each in logs), 1)
        self.assert_no_secret()


class NotebookTest(PretrainCase):
    @pytest.mark.slow
    def test_a_kernel_shows_the_run_and_an_interrupt_saves_it(self):
        start = f"""
import signal, transformers

class Stop(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == 4:
            signal.raise_signal(signal.SIGINT)

flags = {FLAGS | {"eval_steps": 2, "save_steps": 100, "cache_dir": "cache"}!r}
transformers.pretrain(**flags, callbacks=[Stop()])
"""
        cells = [
            start,
            "(run := transformers.pretrain(**flags))",
            "transformers.PretrainingRun.from_folder(run).plot()",
        ]
        notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)])
        with patch.dict(os.environ, IPYTHONDIR="ipython", JUPYTER_RUNTIME_DIR="jupyter"):
            nbclient.execute(notebook, cwd=".", allow_errors=True, kernel_name="python3")
        stopped, finished, plotted = (cell.outputs for cell in notebook.cells)

        self.assertEqual([each.ename for each in stopped if "ename" in each], ["KeyboardInterrupt"])
        self.assertTrue(Path("out/checkpoint-5").is_dir())
        (live,) = [each.data["image/png"] for each in stopped if "image/png" in each.get("data", ())]
        for png in (live, plotted[-1].data["image/png"]):
            self.assertTrue(base64.b64decode(png).startswith(b"\x89PNG"))
        loss = json.loads(Path("out/eval_results.json").read_bytes())["eval_loss"]
        self.assertRegex(finished[-1].data["text/html"], f"<table>.*{loss:.4g}.*<img")
