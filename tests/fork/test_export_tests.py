"""How the export changes upstream's test files, on a made-up upstream."""

import subprocess
import sys

import pytest
from exporter.commands import git

from tests.fork.test_export import EDITS, FIX, Project


THEIRS = "tests/kitchen/test_oven.py"
OVEN_TESTS = """\
import unittest

from transformers.kitchen import Oven


HEAT = 1


class OvenTest(unittest.TestCase):
    def test_heat(self):
        self.assertEqual(Oven.heat, HEAT)

    @unittest.skipIf(False, "never")
    def test_log(self):
        log = []
        Oven().bake(log)
        self.assertNotIn("toast", log)
"""
HELPER = """\
import json
import os

from transformers.kitchen import Oven


EMPTY = "[]"


def baked():
    log = json.loads(EMPTY)
    Oven().bake(log)
    return log


def unused():
    return os.sep
"""
TOAST_TESTS = '''\
"""Toast."""

import unittest

from tests.kitchen.toast_helper import baked


class ToastTest(unittest.TestCase):
    def test_toast(self):
        self.assertIn("toast", baked())
'''
CONTRADICTS = {
    "test": f"{THEIRS}::OvenTest::test_log",
    "reason": "Toast is logged now.",
    "code": 'def test_log(self):\n    self.assertIn("toast", baked())\n',
}
JOINING = FIX | {"tests_in": THEIRS, "files": [*FIX["files"], "tests/kitchen/toast_helper.py"]}


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    project.write(project.clone / THEIRS, OVEN_TESTS)
    project.write(project.clone / "tests/kitchen/__init__.py", "")
    project.commit()
    project.write("tests/kitchen/toast_helper.py", HELPER)
    project.write("tests/kitchen/test_toast.py", TOAST_TESTS)
    project.patch(*EDITS, **JOINING)
    return project


def outcomes(project):
    command = [sys.executable, "-m", "unittest", "--verbose", THEIRS]
    report = subprocess.run(command, cwd=project.clone, env={"PYTHONPATH": "src"}, capture_output=True, text=True)
    return {line.split()[0]: line.split()[-1] for line in report.stderr.splitlines() if " ... " in line}


def changed_tests(project):
    return git(project.clone, "show", "--name-only", "--format=", "--", "tests").split()


def test_our_tests_join_upstreams_with_what_they_use_of_a_helper(project, capsys):
    project.export()
    assert changed_tests(project) == [THEIRS]
    assert outcomes(project) == {"test_heat": "ok", "test_log": "FAIL", "test_toast": "ok"}
    assert "unused" not in project.read(THEIRS) and "import os" not in project.read(THEIRS)
    assert git(project.clone, "show", "--numstat", "--format=", "--", THEIRS).split()[1] == "0"
    assert f"pytest {THEIRS}::ToastTest\n" in capsys.readouterr().out


def test_a_contradicted_test_is_replaced_and_the_reason_given(project, capsys):
    project.patch(*EDITS, **JOINING | {"contradicts": [CONTRADICTS]})
    project.export()
    assert outcomes(project) == {"test_heat": "ok", "test_log": "ok", "test_toast": "ok"}
    assert project.read(THEIRS).count("def test_log") == 1 and "skipIf" not in project.read(THEIRS)
    assert CONTRADICTS["reason"] in git(project.clone, "log", "-1")
    assert CONTRADICTS["reason"] in capsys.readouterr().out


def test_a_test_that_other_processes_run_stays_a_file_and_keeps_its_helper(project):
    project.write("tests/kitchen/test_toast.py", f'{TOAST_TESTS}\n\nif __name__ == "__main__":\n    baked()\n')
    project.export()
    assert changed_tests(project) == ["tests/kitchen/test_toast.py", "tests/kitchen/toast_helper.py"]


@pytest.mark.parametrize("line, name", [("HEAT = 2", "HEAT"), ("from bakery import Oven\nOVEN = Oven", "Oven")])
def test_a_name_that_means_something_else_there_is_refused(project, line, name):
    project.write("tests/kitchen/test_toast.py", f"{line}\n\n\ndef test_toast():\n    pass\n")
    project.refuses(f"`{name}` means something else")


def test_a_test_file_that_upstream_has_dropped_is_refused(project):
    project.patch(*EDITS, **JOINING | {"tests_in": "tests/kitchen/test_stove.py"})
    project.refuses("has no tests/kitchen/test_stove.py")
