import gc
import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest


ROOT = Path(__file__).parent
# What CI cannot supply by installing or downloading something. Slow tests get a run of their own there.
EXCUSED_SKIPS = re.compile(r"test is slow|CUDA|GPU|to the device|Linux's count|without oneDNN|glibc")

if "PYTEST_XDIST_WORKER" in os.environ:
    # The workers already fill the cores, and torch's threads would only wait for each other.
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_finish():
    # Each `Trainer.train` collects garbage, which would go through all that has been imported.
    gc.freeze()


def fail_if_not_excused(report):
    """With FAIL_ON_SKIP=1, a test cannot pass CI by lacking a download, a model or a package."""
    if os.environ.get("FAIL_ON_SKIP") == "1" and report.skipped and not hasattr(report, "wasxfail"):
        *_, reason = report.longrepr
        if not EXCUSED_SKIPS.search(reason):
            report.outcome, report.longrepr = "failed", f"{reason}\nUnder FAIL_ON_SKIP=1, this test has to run."
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_if_not_excused((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_if_not_excused((yield))


@pytest.fixture(autouse=True)
def keep_verbosity():
    """Trainer and the examples set the library's log level, which would decide what later tests find in the log."""
    logger = logging.getLogger("transformers")
    level = logger.level
    yield
    logger.setLevel(level)


@pytest.fixture(scope="session")
def run_stock():
    """Runs Python code, or a script, on pristine upstream, and returns what it printed."""

    def run(program, *args):
        is_script = isinstance(program, Path) or program.endswith(".py")
        command = [sys.executable, *([] if is_script else ["-c"]), str(program), *map(str, args)]
        path = os.pathsep.join([str(ROOT / ".composed" / "upstream"), str(ROOT)])
        result = subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run
