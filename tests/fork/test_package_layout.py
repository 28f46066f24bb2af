"""The packages stay as CONTRIBUTING.md's map shows them."""

from pathlib import Path

import pytest
from exporter.imports import imported_names, module_name


ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "src/transformers"
# Each may import those after it.
PRETRAINING = (
    "command_line run budget sharing stages result fill training report data model job distributed folder settings "
    "objectives tuned_init families console __init__"
).split()


def test_imports_within_pretraining_point_down():
    upward = []
    for path in (SOURCE / "pretraining").rglob("*.py"):
        file, part = path.relative_to(ROOT).as_posix(), path.relative_to(SOURCE).parts[1].removesuffix(".py")
        names = imported_names(path.read_text("utf-8"), file)
        used = {name.split(".")[2] for name in names if name.startswith("transformers.pretraining.")}
        upward += [(module_name(file), each) for each in used if PRETRAINING.index(each) < PRETRAINING.index(part)]
    assert upward == []


@pytest.mark.parametrize("package", ["pretraining", "trainer_resume"])
def test_a_package_has_at_most_ten_loose_files(package):
    assert len(list((SOURCE / package).glob("*.py"))) <= 10
