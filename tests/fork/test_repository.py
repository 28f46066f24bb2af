"""The patches account for the checkout, and type checking sees our modules."""

import ast
import shutil
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import check_types
from composer.compose import compose
from composer.editable import pristine_package
from composer.patches import PACKAGE, exported_patches, load_patches, with_needs
from exporter.imports import imported_names, module_name
from judge.table import ODDS

from transformers.testing_utils import slow


ROOT = Path(__file__).parents[2]
PATCHES = load_patches(ROOT)


def python_files(folder):
    return {path.relative_to(ROOT).as_posix() for path in (ROOT / folder).rglob("*.py")}


def test_each_source_file_belongs_to_one_patch():
    owners = Counter(file for patch in PATCHES.values() for file in patch.files if file.startswith("src/"))
    assert owners.keys() == python_files("src")
    # A package's `__init__.py` goes with each patch that adds to the package, so it can hold only a docstring.
    for file in (file for file, count in owners.items() if count > 1):
        assert file.endswith("/__init__.py") and len(ast.parse((ROOT / file).read_bytes()).body) == 1, file
    # It would shadow the composed package under PYTHONPATH=src, which upstream's tests set.
    assert f"{PACKAGE}__init__.py" not in owners


def test_each_patch_has_tests_and_each_test_and_example_a_patch():
    listed = {file for patch in PATCHES.values() for file in patch.files}
    assert [file for file in listed if not (ROOT / file).is_file()] == []
    assert (python_files("tests") | python_files("examples")) - python_files("tests/fork") - listed == set()
    assert [name for name, patch in PATCHES.items() if not any("/test_" in file for file in patch.files)] == []
    exported = [patch for patch in PATCHES.values() if patch.is_exported]
    assert [patch.name for patch in exported if not (patch.reproducer and patch.odds.startswith(ODDS))] == []
    assert [patch.name for patch in exported if patch.kind == "fix" and not patch.tests_in] == []


def test_imports_point_down():
    """The map in CONTRIBUTING.md. `loss` and `utils` are at the bottom, and only the commands know `pretraining`."""
    below = {
        "cli": {"finetuning", "pretraining"},
        "finetuning": {"pretraining", "data", "trainer_resume", "trainer_non_finite"},
        "pretraining": {"data", "trainer_resume", "trainer_non_finite", "trainer_weights", "integrations", "loss"},
        "trainer_non_finite": {"trainer_resume"},
        "trainer_resume": {"data"},
        "trainer_weights": set(),
        "trainer_accumulation": set(),
        "integrations": {"loss"},
        "data": set(),
        "loss": set(),
    }
    graph = {}
    for file in python_files("src"):
        names = imported_names((ROOT / file).read_text("utf-8"), file)
        graph[module_name(file)] = names
        layer = module_name(file).split(".")[1]
        used = {name.split(".")[1] for name in names if name.startswith("transformers.")} & below.keys()
        assert used - {layer} <= below.get(layer, set()), file
    # Raises if two of our modules import each other, even inside a function or by way of others.
    TopologicalSorter(graph).prepare()


def unused_imports(text):
    tree = ast.parse(text)
    imports = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    names = {alias.asname or alias.name.partition(".")[0] for node in imports for alias in node.names}
    return names - {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def assert_no_dead_import(names):
    pristine = pristine_package(ROOT)
    composed = compose(with_needs(names, PATCHES), ROOT, pristine)
    for file in composed.keys() & {"trainer.py", "trainer_utils.py"}:
        assert unused_imports(composed[file]) <= unused_imports((pristine / file).read_text("utf-8")), names


def test_trainer_has_no_dead_import():
    assert_no_dead_import(PATCHES)


@slow
def test_no_exports_trainer_has_a_dead_import():
    for name in exported_patches(ROOT):
        assert_no_dead_import([name])


@slow
def test_mypy_finds_a_planted_misuse_of_upstream(tmp_path, capsys):
    package = Path(shutil.copytree(ROOT / PACKAGE, tmp_path / "transformers"))
    planted = package / "planted.py"
    planted.write_text('from .trainer_utils import set_seed\n\nset_seed("one")\n', encoding="utf-8")
    assert check_types.check([planted], package) == 1
    assert f'{PACKAGE}planted.py:3: error: Argument 1 to "set_seed"' in capsys.readouterr().out


def test_test_helpers_are_imported_by_their_full_paths():
    """Upstream's test folders are packages, so a bare name is not found in an export."""
    imported = {
        name for file in python_files("tests") for name in imported_names((ROOT / file).read_text("utf-8"), file)
    }
    assert [name for name in imported if name.split(".")[0].endswith("_helper")] == []
