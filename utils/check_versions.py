"""Runs the core tests in new environments: at the oldest versions that the fork allows, and at the newest."""

import argparse
import os
import subprocess
import sys
import tempfile
from importlib.metadata import requires
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version


ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ("torch", "accelerate", "datasets", "sentencepiece")
# Those that lean most on these packages.
CORE_TESTS = [
    "tests/finetuning/test_finetune.py",
    "tests/fork/test_five_users.py",
    "tests/fork/test_stored_runs.py",
    "tests/models/t5",
    "tests/optimization",
    *(f"tests/pretraining/test_pretrain_{name}.py" for name in ("order", "outages", "processes", "rehearsal")),
    *(f"tests/trainer/test_trainer_{name}.py" for name in ("accumulation_loss", "exact_resume", "resume_streams")),
    "tests/utils/test_chunked_loss.py",
]


def floors() -> list[str]:
    """A pin of each package to the oldest version that the installed fork allows."""
    needed = [each for each in map(Requirement, requires("transformers") or ()) if not each.marker]
    bounds = [(each.name, bound.version) for each in needed for bound in each.specifier if bound.operator == ">="]
    return [f"{name}=={max(Version(bound) for each, bound in bounds if each == name)}" for name in PACKAGES]


def passes(pins: list[str]) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        python = [str(Path(folder, "bin", "python")), "-m"]
        subprocess.run([*python, "pip", "install", "-q", "--no-compile", "-e", f"{ROOT}[fork-dev]", *pins], check=True)
        installed = subprocess.check_output([*python, "pip", "list", "--format", "freeze"], text=True).split()
        print(*(line for line in installed if line.partition("==")[0] in PACKAGES), flush=True)
        command = [*python, "pytest", "-q", "-n", "auto", "--dist", "worksteal", *CORE_TESTS]
        return not subprocess.run(command, cwd=ROOT, env={**os.environ, "FAIL_ON_SKIP": "1"}).returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["oldest", "newest"])
    only = parser.parse_args().only
    results = [passes(pins) for name, pins in {"oldest": floors(), "newest": []}.items() if only in (None, name)]
    raise SystemExit(not all(results))


if __name__ == "__main__":
    main()
