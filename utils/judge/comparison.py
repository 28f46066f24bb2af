"""Finds the tests of upstream's that pass on stock and not on the fork."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from composer.patches import Patch
from exporter.commands import ExportError
from huggingface_hub.constants import HF_HUB_CACHE

from .memory import Memory
from .run_tests import run_tests


TRAINER = "trainer/test_*.py peft_integration/test_*.py"
# For each pattern of a file in the package, patterns of its tests.
TESTS_OF = {
    r"models/(\w+)/(modeling|configuration)_\w+\.py": r"models/\1/test_modeling_*.py",
    r"models/(\w+)/tokenization_\w+\.py": r"models/\1/test_tokenization_*.py",
    r"(trainer\w*|training_args|integrations/integration_utils|utils/notebook)\.py": TRAINER,
    r"data/data_collator\.py": "trainer/test_data_collator.py",
    r"optimization\.py": "optimization/test_*.py",
    r"tokenization_utils_\w+\.py": "tokenization/test_*.py utils/test_tokenization_utils.py",
    r"cli/\w+\.py": "cli/test_*.py",
    r"__init__\.py": "utils/test_import_structure.py",
    r"(?:\w+/)*(\w+)\.py": r"**/test_\1.py",
}


def edited_files(patches: Iterable[Patch]) -> list[str]:
    return sorted({edit.get("file", "__init__.py") for patch in patches for edit in patch.edit})


def tests_for(patches: list[Patch], clone: Path) -> list[str]:
    """Upstream's test files for all that `patches` edit, and those that they add to or contradict."""
    found = {each["test"].partition("::")[0] for patch in patches for each in patch.contradicts}
    found |= {patch.tests_in for patch in patches if patch.edit and patch.tests_in}
    for file in edited_files(patches):
        match = next(filter(None, (re.fullmatch(pattern, file) for pattern in TESTS_OF)))
        paths = [
            path for each in match.expand(TESTS_OF[match.re.pattern]).split() for path in clone.glob(f"tests/{each}")
        ]
        if not paths:
            raise ExportError(f"The clone has no tests for {file}. Add their place to TESTS_OF in {__file__}.")
        found |= {path.relative_to(clone).as_posix() for path in paths}
    return sorted(file for file in found if (clone / file).exists())


@dataclass
class Comparison:
    """`on_stock` has each test's outcome, and `only_on_stock` the fork's outcome of those that it alone does not pass."""

    on_stock: dict[str, str]
    only_on_stock: dict[str, str]


def compare(stock: Path, fork: Path, files: list[str], memory: Memory, jobs: int) -> Comparison:
    # A test that needs a model runs once that model has been downloaded.
    models = sorted(path.name for path in Path(HF_HUB_CACHE).glob("*--*"))

    def outcomes(clone: Path) -> dict[str, str]:
        return memory.recall(clone, ["tests", *files, *models], lambda: run_tests(clone, files, jobs))

    def lost(before: dict[str, str], after: dict[str, str]) -> dict[str, str]:
        passed = [test for test, problem in before.items() if not problem]
        return {test: after.get(test, "not collected") for test in passed if after.get(test) != ""}

    on_stock, on_fork = outcomes(stock), outcomes(fork)
    suspects = lost(on_stock, on_fork)
    # Some tests draw unseeded inputs, so one that ran and failed gets a second turn.
    if again := [test for test in suspects if test in on_fork]:
        on_fork |= memory.recall(fork, ["tests", *again], lambda: run_tests(fork, again))
    return Comparison(on_stock, lost(on_stock, on_fork))
