"""Under the switch that CI sets, only a test that lacks hardware may skip."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


ROOT = Path(__file__).parents[2]
FILES = {
    "test_module.py": "import pytest\n\npytest.importorskip('a_package_that_is_not_installed')\n",
    "test_cases.py": """
import unittest

import pytest


def test_download():
    pytest.skip("the download failed")


class Cases(unittest.TestCase):
    @unittest.skip("test requires PEFT")
    def test_package(self): ...

    @unittest.skip("test requires CUDA")
    def test_gpu(self): ...
""",
}


@pytest.mark.parametrize("switch, failed", [("0", set()), ("1", {"test_module.py", "test_download", "test_package"})])
def test_which_skips_fail(tmp_path, switch, failed):
    shutil.copy(ROOT / "conftest.py", tmp_path)
    for name, text in FILES.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    command = [sys.executable, "-m", "pytest", "--continue-on-collection-errors"]
    environment = os.environ | {"FAIL_ON_SKIP": switch, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    output = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    assert set(re.findall(r"^(?:FAILED|ERROR) (?:\S+::)?(\S+)", output, re.MULTILINE)) == failed
    assert f"{4 - len(failed)} skipped" in output
