"""The runs that release 23336f7 stored go on, and are held to today's rules as far as their records allow."""

import json
import os
import shutil
import sys
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.fork.release.record_format_2 import ARCHIVE, RUNS, flags_of
from tests.pretraining.pretrain_helper import Watcher
from transformers import pretrain


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HOME", tmp_path / "home")
    yield
    sys.modules.pop("loud", None)


def run(**flags):
    result = pretrain(**flags, callbacks=[watcher := Watcher()])
    return result, watcher.steps


def finish(name):
    shutil.rmtree(name)
    return json.loads(Path(shutil.move(f"finished/{name}", name), "all_results.json").read_bytes())


@pytest.mark.parametrize("name", RUNS)
def test_the_same_command_ends_on_the_stored_weights_and_rotates_the_stored_checkpoint(name):
    result, steps = run(**flags_of(name))
    assert (steps, [path.name for path in Path(name).glob("checkpoint-*")]) == ([3, 4], ["checkpoint-4"])
    # The stored run was made on another processor, which may round differently.
    weights = [load_file(f"{folder}/model.safetensors") for folder in (name, f"finished/{name}")]
    torch.testing.assert_close(*weights, rtol=0, atol=2e-3)
    stored_loss = json.loads(Path(f"finished/{name}/eval_results.json").read_bytes())["eval_loss"]
    # That loss was of the documents that it had trained on.
    assert (result.metrics["eval_loss"] == pytest.approx(stored_loss, abs=1e-3)) == ("repeats" not in name)
    assert run(**flags_of(name))[1] == []


@pytest.mark.parametrize("name", RUNS)
def test_a_finished_run_is_returned_until_its_corpus_is_written_to(name):
    metrics = finish(name)
    result, steps = run(**flags_of(name))
    assert (result.metrics, steps) == (metrics, [])
    os.utime("corpus.txt")
    result, steps = run(**flags_of(name))
    assert (Path(result.output_dir).name, steps) == (f"{name}-2", [1, 2, 3, 4])
    assert run(resume_from_checkpoint=name)[0].metrics == metrics


def test_an_unfinished_run_notices_an_edited_transform():
    Path("loud.py").write_text("def shout(text):\n    return text.title()\n", encoding="utf-8")
    with pytest.raises(ValueError, match="transform"):
        run(**flags_of("transformed"))


def test_a_byt5_is_scored_with_the_sentinels_that_it_learned():
    metrics = finish("streamed-bytes")
    flags = {"train_file": "corpus.txt", "streaming": True, "max_eval_samples": 4, "cache_dir": "cache"}
    score = pretrain("streamed-bytes", do_eval=True, **flags).metrics["eval_loss"]
    assert score == pytest.approx(metrics["eval_loss"], abs=1e-4)
