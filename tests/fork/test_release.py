"""What release f921d57 offered still works: its names, its flags, its script, and the runs that it stored."""

import importlib
import inspect
import json
import runpy
import shutil
import sys
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.fork.release.record import COMMANDS, HERE, run_released_script
from transformers import TrainerCallback, pretrain, trainer


EXAMPLE = Path(__file__).parents[2] / "examples/pytorch/run_t5_mlm.py"
NAMES = json.loads((HERE / "offered.json").read_text(encoding="utf-8"))
FLAGS = NAMES.pop("flags")


@pytest.fixture
def steps(tmp_path, monkeypatch):
    """Unpacks the stored runs into the working folder, and lists the steps that are trained from then on."""
    with tarfile.open(HERE / "runs.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    taken = []

    class Steps(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            taken.append(state.global_step)

    monkeypatch.setattr(trainer, "DEFAULT_CALLBACKS", [*trainer.DEFAULT_CALLBACKS, Steps])
    return taken


def run_example(flags):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.argv", [str(EXAMPLE), *flags])
        runpy.run_path(str(EXAMPLE), run_name="__main__")


def curve(folder):
    state = json.loads(Path(folder, "trainer_state.json").read_text(encoding="utf-8"))
    return [entry["loss"] for entry in state["log_history"] if "loss" in entry]


def assert_ends_as_released(name):
    # The stored run was made on another processor, which may round differently.
    assert curve(name) == pytest.approx(curve(f"finished/{name}"), abs=1e-3)
    weights = [load_file(f"{folder}/model.safetensors") for folder in (name, f"finished/{name}")]
    torch.testing.assert_close(*weights, rtol=0, atol=2e-3)


@pytest.mark.parametrize("module", NAMES)
def test_public_names_keep_their_paths_and_parameters(module):
    imported = importlib.import_module(module)
    for name, parameters in NAMES[module].items():
        owner, _, member = name.rpartition(".")
        owner = getattr(imported, owner) if owner else imported
        is_declared = any(member in getattr(base, "__annotations__", ()) for base in getattr(owner, "__mro__", ()))
        assert is_declared or hasattr(owner, member), name
        if parameters:
            assert list(inspect.signature(getattr(owner, member)).parameters)[: len(parameters)] == parameters, name


def test_the_script_has_every_flag(capsys):
    with pytest.raises(SystemExit):
        run_example(["--help_all"])
    assert FLAGS.keys() <= {word.strip(",[]") for word in capsys.readouterr().out.split()}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_stored_run_continues_in_its_folder_under_the_same_command(steps, name):
    run_example(COMMANDS[name])
    assert steps == [5, 6, 7, 8]
    assert_ends_as_released(name)


@pytest.mark.parametrize("name", ["packed-muon", "streamed-adafactor"])
def test_the_released_script_gives_the_released_run_and_todays_script_the_same_bits(steps, name):
    shutil.rmtree(name)
    flags = [*COMMANDS[name], "--hold_out", "head"]
    run_released_script(flags)
    assert_ends_as_released(name)
    iterations = ["--optim_args", "ns_steps=5"] if "muon" in name else []
    run_example([*flags, *iterations, "--init", "stock", "--data_order", "trainer", "--output_dir", "today"])
    assert curve("today") == curve(name)
    assert Path("today/model.safetensors").read_bytes() == Path(name, "model.safetensors").read_bytes()


def test_a_stored_checkpoint_that_was_taken_from_its_run_keeps_its_training_text(steps):
    shutil.move("packed-muon/checkpoint-4", "checkpoint-4")
    shutil.rmtree("packed-muon")
    run_example([*COMMANDS["packed-muon"], "--resume_from_checkpoint", "checkpoint-4"])
    assert steps == [5, 6, 7, 8]
    assert_ends_as_released("packed-muon")


def test_a_stored_run_resumes_by_the_flag_alone(steps):
    run_example(["--resume_from_checkpoint", "streamed-muon"])
    assert steps == [5, 6, 7, 8]
    assert_ends_as_released("streamed-muon")


def test_a_finished_stored_run_stays_as_it_is_and_can_be_scored_and_made_longer(steps):
    folder = Path("finished/packed-muon")
    before = {path: path.read_bytes() for path in folder.rglob("*.*")}
    run_example(["--resume_from_checkpoint", str(folder)])
    assert (steps, {path: path.read_bytes() for path in folder.rglob("*.*")}) == ([], before)
    score = pretrain(
        folder, do_eval=True, train_file="corpus.txt", max_eval_samples=4, use_cpu=True, cache_dir="cache"
    )
    assert score.metrics["eval_loss"] == pytest.approx(
        json.loads(before[folder / "eval_results.json"])["eval_loss"], abs=1e-4
    )
    run_example(["--resume_from_checkpoint", str(folder), "--max_steps", "10"])
    assert steps == [9, 10]


@pytest.mark.parametrize(
    "flags",
    [
        [*COMMANDS["streamed-muon"], "--data_seed", "0"],
        [*COMMANDS["streamed-muon"], "--overwrite_output_dir"],
        [
            *COMMANDS["packed-muon"][2:],
            "--hold_out",
            "head",
            "--config_overrides",
            "vocab_size=300,d_model=8,num_layers=1",
        ],
    ],
    ids=["seed 0", "overwriting", "no text"],
)
def test_flags_that_the_release_read_differently_still_continue_its_run(steps, flags):
    flags = [*flags, "--output_dir", "run"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer.Trainer, "save_state", lambda _: sys.exit())
        with pytest.raises(SystemExit):
            run_released_script(flags)
    shutil.rmtree("run/checkpoint-8")
    expected = Path("run/model.safetensors").read_bytes()
    Path("run/model.safetensors").unlink()
    run_example(flags)
    assert (steps[8:], Path("run/model.safetensors").read_bytes()) == ([5, 6, 7, 8], expected)
