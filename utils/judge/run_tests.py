"""Runs upstream's tests in a clone."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from exporter.commands import ExportError

from .environment import offline


def _node_id(case: ElementTree.Element, files: set[str]) -> str:
    dotted = ".".join(filter(None, [case.attrib["classname"], case.attrib["name"]]))
    for file in files:
        module = file.removesuffix(".py").replace("/", ".")
        if f"{dotted}.".startswith(f"{module}."):
            classes = case.attrib["classname"].removeprefix(module).split(".")
            return file if dotted == module else "::".join([file, *filter(None, classes), case.attrib["name"]])
    return dotted


def run_tests(clone: Path, tests: Sequence[str], jobs: int = 1) -> dict[str, str]:
    """For each test's id, nothing if it passed, and otherwise why it failed or was skipped."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        command = [sys.executable, "-m", "pytest", "--continue-on-collection-errors", "--timeout=300", "--tb=short"]
        command += ["-p", "no:cacheprovider", f"--numprocesses={jobs if jobs > 1 else 0}", f"--junitxml={report}"]
        result = subprocess.run([*command, *tests], cwd=clone, env=os.environ | offline(clone), capture_output=True)
        if result.returncode not in (0, 1) or not report.exists():
            raise ExportError(f"pytest could not run:\n{(result.stdout + result.stderr).decode()[-2000:]}")
        cases = list(ElementTree.parse(report).iter("testcase"))
    files = {test.partition("::")[0] for test in tests}
    outcomes: dict[str, str] = {}
    for case in cases:
        ends = [each for each in case if each.tag in ("failure", "error", "skipped")]
        test = _node_id(case, files)
        outcomes[test] = outcomes.get(test) or "".join(
            f"{each.tag}: {each.get('message', '')[:300]}" for each in ends[:1]
        )
    return outcomes
