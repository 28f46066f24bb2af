"""`make test-upstream`, on a made-up upstream with tests and checkers of its own."""

import shutil
from dataclasses import replace

import pytest
from composer.patches import Patch, load_patches
from exporter.commands import ExportError, git
from exporter.releases import make_checkout
from exporter.sizes import Size
from judge.comparison import tests_for as upstream_tests_for
from judge.memory import Memory
from judge.run_tests import run_tests
from judge.table import table
from judge_upstream import judge_exports, judge_tests

from tests.fork.test_export import EDITS, FIX, Project


TESTS = "tests/trainer/test_kitchen.py"
LOG_TEST = f"{TESTS}::OvenTest::test_log"
UPSTREAM = {
    "README.md": "# Kitchen\n",
    "conftest.py": "",
    TESTS: """\
import os
import unittest

from transformers import RemovedSinceThen
from transformers.kitchen import Oven


class OvenTest(unittest.TestCase):
    def test_offline(self):
        self.assertEqual(os.environ["HF_HUB_OFFLINE"], "1")

    def test_broken(self):
        RemovedSinceThen()

    def test_log(self):
        log = []
        Oven().bake(log)
        self.assertNotIn("toast", log)
""",
    "utils/checkers.py": """\
CHECKERS = {name: (name, "words.py", [name], []) for name in ("math", "toast", "sweep", "add_dates")}
CHECKER_CACHE_GLOBS = {"math": ["src/**/*.py"], "toast": ["src/**/*.py"], "sweep": ["benchmark/*"]}
""",
    # Each checker forbids its own name in one file. Untouched, that file breaks the rule about math.
    "utils/words.py": """\
import sys

lines = enumerate(open("src/transformers/kitchen.py", encoding="utf-8"))
found = [f"line {number}: {line.strip()}" for number, line in lines if sys.argv[1] in line]
sys.exit("\\n".join(found) or sys.argv[1] == "add_dates")
""",
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_PLUGINS", "xdist.plugin,pytest_timeout")
    project = Project(tmp_path)
    project.patch(*EDITS, **FIX)
    project.release = tmp_path / "1.0"
    shutil.copytree(project.clone / "src", project.release / "src")
    for path, text in UPSTREAM.items():
        project.write(project.clone / path, text)
    project.write(project.clone / "src/transformers/kitchen.py", "raise ImportError('of another release')\n")
    project.commit()
    project.memory = Memory(tmp_path / "memory")
    return project


def scratch(project, name):
    return make_checkout(project.release, project.clone, project.root.parent / name)


def test_a_test_that_passes_only_on_stock_is_a_fault_unless_a_patch_contradicts_it(project, capsys):
    def judge(run):
        patches = list(load_patches(project.root).values())
        clones = [scratch(project, f"{side}-{run}") for side in ("stock", "fork")]
        return judge_tests(
            [replace(each, edit=each.edit[:2]) for each in patches], project.root, clones, project.memory, 1
        )

    before = project.state()
    assert not judge(1)
    report = capsys.readouterr().out
    assert LOG_TEST in report and "test_broken" not in report and "test_offline" not in report
    kept = set(project.memory.folder.iterdir())

    project.patch(*EDITS, **FIX | {"contradicts": [{"test": LOG_TEST, "reason": "It is logged.", "code": ""}]})
    assert judge(2)
    assert LOG_TEST in capsys.readouterr().out
    assert set(project.memory.folder.iterdir()) == kept
    assert project.state() == before


def test_removed_names_do_not_hide_a_file_after_another_has_imported_the_package_anew(project):
    clone, first, second = scratch(project, "stock"), "tests/trainer/test_a.py", "tests/trainer/test_b.py"
    project.write(clone / first, "import sys\n\nsys.modules.pop('transformers', None)\n")
    imports = "from transformers import Gone\nfrom transformers.kitchen import ALSO_GONE\n"
    project.write(clone / second, f"{imports}\n\ndef test_other():\n    pass\n")
    assert run_tests(clone, [first, second]) == {f"{second}::test_other": ""}


def test_only_what_the_checkers_newly_say_of_a_branch_counts(project):
    project.patch(EDITS[0], **FIX)
    project.patch(EDITS[1], name="burn", **FIX | {"needs": [], "files": ["tests/kitchen/test_toast.py"]})
    project.patch(
        EDITS[1] | {"code": "math.floor(1)"},
        name="floor",
        **FIX | {"needs": [], "files": ["tests/kitchen/test_toast.py"]},
    )
    results = judge_exports(["toast", "burn", "floor"], project.root, [scratch(project, "one")], project.memory)
    faults = {
        name: [line.partition(": ")[2] or line for each in found for line in each.splitlines()]
        for name, (_, found) in results.items()
    }
    assert faults == {
        "toast": [],
        "burn": ["toast fails:", 'log.append("toast")'],
        "floor": ["math fails:", "math.floor(1)"],
    }
    assert git(project.clone, "branch") == "* main"


def test_an_edited_file_without_tests_and_a_folder_that_is_no_clone_are_refused(project):
    patch = load_patches(project.root)["toast"]
    assert upstream_tests_for([replace(patch, edit=EDITS[:2])], project.clone) == [TESTS]
    with pytest.raises(ExportError, match="yard.py"):
        upstream_tests_for([replace(patch, edit=[{"file": "yard.py"}])], project.clone)
    with pytest.raises(ExportError, match="not a full clone"):
        make_checkout(project.release, project.release, project.root / "scratch")


def test_the_table_begins_with_what_to_send_first():
    def patch(name, odds, **fields):
        return Patch(name, "", "", "fix", "", [], odds=odds, **fields)

    order = [
        patch("asked_for", "Good.", threads=[1]),
        patch("short", "Good."),
        patch("long", "Good."),
        patch("second_step", "Good.", needs=["short"]),
        patch("doubtful", "Low: no."),
        patch("after_a_doubtful_one", "Good.", needs=["doubtful"]),
    ]
    results = {each.name: (Size(1, 2, 9 if each.name == "long" else 3, 3), []) for each in reversed(order)}
    results["doubtful"] = (None, ["it does not apply"])
    rows = [line.strip("| ").split(" | ") for line in table(results, {each.name: each for each in order}).splitlines()]
    assert [row[0].strip("`") for row in rows[2:]] == [each.name for each in order]
    assert rows[2][3:] == ["1", "2", "3", "3", "pass"] and rows[-2][-1] == "FAIL"
