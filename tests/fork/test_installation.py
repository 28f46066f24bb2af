"""Installs the fork as users do. Needs a package index, for the pinned release that the build requires."""

import json
import os
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from importlib.metadata import Distribution
from pathlib import Path

import pytest
from composer.editable import pristine_package
from composer.patches import load_patches, pinned_version

from transformers.testing_utils import slow


ROOT = Path(__file__).parents[2]
VERSION = pinned_version(ROOT)
SPAWNED_WORKER = """
import peft, torch, transformers
from transformers import ByT5Tokenizer, DataCollatorForT5MLM

if __name__ == "__main__":
    collator = DataCollatorForT5MLM(ByT5Tokenizer(), seed=0)
    loader = torch.utils.data.DataLoader([[5] * 40], num_workers=1, collate_fn=collator, multiprocessing_context="spawn")
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=384, num_layers=1, d_model=8))
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_2_SEQ_LM"))
    print(transformers.__file__, model(**next(iter(loader))).loss.isfinite().item())
"""


def run(*command, cwd):
    result = subprocess.run([str(each) for each in command], cwd=cwd, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class Environment:
    """A new virtual environment, which borrows this one's dependencies but not its `.pth` files."""

    def __init__(self, folder):
        venv.create(folder)
        self.folder, self.python = folder, folder / ("Scripts" if os.name == "nt" else "bin") / "python"
        self.packages = Path(self.run("-c", "import site; print(site.getsitepackages()[-1])").strip())
        borrowed = [path for path in [*site.getsitepackages(), *sys.path] if path.endswith("site-packages")]
        (self.packages / "zz_borrowed.pth").write_text("\n".join(borrowed), encoding="utf-8")

    def run(self, *arguments):
        return run(self.python, *arguments, cwd=self.folder)

    def install(self, *source):
        self.run("-m", "pip", "install", "--no-deps", "--ignore-installed", "--no-compile", *source)

    def files(self):
        return {path for path in self.folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts}


@pytest.fixture
def repository(tmp_path):
    """A git repository of the working tree, committed or not."""
    folder = tmp_path / "fork"
    for name in ("patches", "src", "utils", "examples"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Add everything"]):
        run(*git, *command, cwd=folder)
    return folder


@slow
def test_a_wheel_built_from_a_git_url_is_complete_runs_the_example_and_uninstalls(repository, tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", f"git+{repository.as_uri()}", cwd=tmp_path)
    [wheel] = tmp_path.glob(f"transformers-{VERSION}+fork.*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
        assert "trainer.py" in archive.read("transformers/NOTICE").decode().split()
        assert b"Hugging Face" in archive.read("transformers/LICENSE.upstream")
    pristine = pristine_package(ROOT)
    expected = {path.relative_to(pristine).as_posix() for path in pristine.rglob("*.py")}
    expected |= {module for patch in load_patches(ROOT).values() for module in patch.modules}
    assert {name for name in names if name.endswith((".py", ".pth"))} == {f"transformers/{name}" for name in expected}

    environment = Environment(tmp_path / "environment")
    before = environment.files()
    environment.install(wheel)
    [installed] = Distribution.discover(name="transformers", path=[str(environment.packages)])
    assert {"torch", "vision", "testing", "fork-dev"} <= set(installed.metadata.get_all("Provides-Extra"))
    required = " ".join(line for line in installed.requires if "extra ==" not in line)
    assert all(name in required for name in "torch tokenizers sentencepiece safetensors datasets accelerate".split())
    assert run(environment.python.with_name("transformers"), "version", cwd=tmp_path).strip() == VERSION

    example = shutil.copy(ROOT / "examples/pytorch/run_t5_mlm.py", tmp_path)
    environment.run(example, "--max_steps", "2", "--use_cpu", "--output_dir", tmp_path / "run")
    assert json.loads((tmp_path / "run/config.json").read_text(encoding="utf-8"))["transformers_version"] == VERSION

    command = environment.python.with_name("transformers")
    run(command, "pretrain", "--max_steps", "2", "--use_cpu", cwd=tmp_path)
    assert (tmp_path / "t5-mlm/model.safetensors").read_bytes() == (tmp_path / "run/model.safetensors").read_bytes()

    environment.run("-m", "pip", "uninstall", "-y", "transformers")
    assert environment.files() == before


@slow
def test_an_editable_install_works_in_spawned_workers_beside_peft_and_uninstalls(repository, tmp_path):
    environment = Environment(tmp_path / "environment")
    before = environment.files()
    environment.install("-e", repository)
    (tmp_path / "script.py").write_text(SPAWNED_WORKER, encoding="utf-8")
    expected = repository / ".composed/site/transformers/__init__.py"
    assert environment.run(tmp_path / "script.py").split() == [str(expected), "True"]
    environment.run("-m", "pip", "uninstall", "-y", "transformers")
    assert environment.files() == before
