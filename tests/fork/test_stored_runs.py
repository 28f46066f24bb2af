"""The runs that released commits stored go on to the same end, and are held to today's rules where their records allow."""

import json
import os
import shutil
import sys
import tarfile
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from tests.fork.stored_runs.record import RUNS, archive_of, as_command_line, fixed_language_reference, flags_of
from tests.trainer.ranks_helper import on_ranks
from transformers import TrainerCallback, pretrain, trainer
from transformers.pretraining.command_line import main
from transformers.testing_utils import slow


# Their records have formats 1 and 2.
FORMAT_1, FORMAT_2 = RUNS
ALL = [(commit, name) for commit in RUNS for name in RUNS[commit]]
SHARDED = [(commit, name) for commit, name in ALL if flags_of(commit, name).get("fsdp")]
REST = [5, 6, 7, 8]


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    for commit in RUNS:
        with tarfile.open(archive_of(commit)) as archive:
            archive.extractall(folder / commit, filter="data")
    return folder


@pytest.fixture
def restore(unpacked, tmp_path, monkeypatch):
    """Puts a stored run and its inputs into the working folder, and gives its flags."""

    def copy(commit, name):
        others = shutil.ignore_patterns(*RUNS[commit].keys() - {name})
        shutil.copytree(unpacked / commit, tmp_path, ignore=others, dirs_exist_ok=True)
        return flags_of(commit, name)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HOME", tmp_path / "home")
    yield copy
    sys.modules.pop("loud", None)


def steps_trained_by(flags):
    """Runs the command with these flags."""
    steps = []

    class Steps(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            steps.append(state.global_step)

    with patch.object(trainer, "DEFAULT_CALLBACKS", [*trainer.DEFAULT_CALLBACKS, Steps]), fixed_language_reference():
        main(as_command_line(flags))
    return steps


def read(path):
    return json.loads(Path(path).read_bytes())


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*.*")}


def curve(folder):
    return [entry["loss"] for entry in read(f"{folder}/trainer_state.json")["log_history"] if "loss" in entry]


def assert_ends_as_stored(name):
    # The stored run was made on another processor, which may round differently.
    assert curve(name) == pytest.approx(curve(f"finished/{name}"), abs=1e-3)
    weights = [load_file(f"{folder}/model.safetensors") for folder in (name, f"finished/{name}")]
    torch.testing.assert_close(*weights, rtol=0, atol=2e-3)


def finish(name):
    """Puts the finished run in place of the killed one, and gives its results."""
    shutil.rmtree(name)
    shutil.move(f"finished/{name}", name)
    return read(f"{name}/all_results.json")


@pytest.mark.parametrize("commit, name", [each for each in ALL if each not in SHARDED or each[0] == FORMAT_2])
def test_the_same_command_ends_on_the_stored_weights(restore, commit, name):
    flags = restore(commit, name)
    assert steps_trained_by(flags) == REST
    assert_ends_as_stored(name)
    loss, stored_loss = (read(f"{folder}/eval_results.json")["eval_loss"] for folder in (name, f"finished/{name}"))
    # With repeats, the stored loss was of documents that the run had trained on.
    assert (loss == pytest.approx(stored_loss, abs=1e-3)) == ("repeats" not in name)
    if commit == FORMAT_2:
        assert [path.name for path in Path(name).glob("checkpoint-*")] == ["checkpoint-8"]
    if name != "overwriting":
        assert steps_trained_by(flags) == []


@slow
@pytest.mark.parametrize("commit, name", SHARDED)
def test_a_sharded_run_ends_on_the_stored_weights_on_two_processes(restore, commit, name):
    assert on_ranks(2, steps_trained_by, restore(commit, name)) == [REST, REST]
    assert_ends_as_stored(name)


@pytest.mark.parametrize("name", [name for commit, name in SHARDED if commit == FORMAT_1])
def test_a_sharded_run_whose_noise_depends_on_the_processes_goes_on_in_one(restore, name):
    restore(FORMAT_1, name)
    assert steps_trained_by({"resume_from_checkpoint": name, "per_device_train_batch_size": 8}) == REST
    assert curve(name)[:4] == curve(f"finished/{name}")[:4]
    assert curve(name) == pytest.approx(curve(f"finished/{name}"), abs=0.3)


@pytest.mark.parametrize("name", ["packed-muon", "streamed-adafactor"])
def test_flags_can_ask_for_a_new_run_with_the_stored_ones_defaults(restore, name):
    flags = restore(FORMAT_1, name) | {"hold_out": "head", "init": "stock", "data_order": "trainer"}
    shutil.rmtree(name)
    assert steps_trained_by(flags | ({"optim_args": "ns_steps=5"} if "muon" in name else {})) == [1, 2, 3, 4, *REST]
    assert_ends_as_stored(name)


def test_a_checkpoint_that_was_taken_from_its_run_keeps_its_training_text(restore):
    flags = restore(FORMAT_1, "packed-muon")
    shutil.move("packed-muon/checkpoint-4", "checkpoint-4")
    shutil.rmtree("packed-muon")
    assert steps_trained_by(flags | {"resume_from_checkpoint": "checkpoint-4"}) == REST
    assert_ends_as_stored("packed-muon")


@pytest.mark.parametrize("commit", RUNS)
def test_a_run_resumes_by_its_name_alone(restore, commit):
    restore(commit, "streamed-muon")
    assert steps_trained_by({"resume_from_checkpoint": "streamed-muon"}) == REST
    assert_ends_as_stored("streamed-muon")


def test_a_finished_run_stays_as_it_is_and_can_be_scored_and_made_longer(restore):
    restore(FORMAT_1, "packed-muon")
    folder = "finished/packed-muon"
    before, stored_loss = contents(folder), read(f"{folder}/eval_results.json")["eval_loss"]
    assert (steps_trained_by({"resume_from_checkpoint": folder}), contents(folder)) == ([], before)
    flags = {"train_file": "corpus.txt", "max_eval_samples": 4, "use_cpu": True, "cache_dir": "cache"}
    assert pretrain(folder, do_eval=True, **flags).metrics["eval_loss"] == pytest.approx(stored_loss, abs=1e-4)
    assert steps_trained_by({"resume_from_checkpoint": folder, "max_steps": 10}) == [9, 10]


@pytest.mark.parametrize("name", ["transformed", "repeats", "streamed-repeats", "streamed-bytes"])
def test_a_finished_run_is_returned_until_its_corpus_is_written_to(restore, name):
    flags, metrics = restore(FORMAT_2, name), finish(name)
    assert (steps_trained_by(flags), pretrain(**flags).metrics) == ([], metrics)
    os.utime("corpus.txt")
    assert steps_trained_by(flags) == [1, 2, 3, 4, *REST]
    assert Path(f"{name}-2/model.safetensors").is_file()
    assert pretrain(resume_from_checkpoint=name).metrics == metrics


def test_an_unfinished_run_notices_an_edited_transform(restore):
    flags = restore(FORMAT_2, "transformed")
    Path("loud.py").write_text("def shout(text):\n    return text.title()\n", encoding="utf-8")
    with pytest.raises(ValueError, match="transform"):
        pretrain(**flags)


def test_a_byt5_is_scored_with_the_sentinels_that_it_learned(restore):
    restore(FORMAT_2, "streamed-bytes")
    metrics = finish("streamed-bytes")
    flags = {"train_file": "corpus.txt", "streaming": True, "max_eval_samples": 4, "cache_dir": "cache"}
    score = pretrain("streamed-bytes", do_eval=True, **flags).metrics["eval_loss"]
    assert score == pytest.approx(metrics["eval_loss"], abs=1e-4)
