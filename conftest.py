import gc
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest


ROOT = Path(__file__).parent

if "PYTEST_XDIST_WORKER" in os.environ:
    # The workers already fill the cores, and torch's threads would only wait for each other.
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_finish():
    # Each `Trainer.train` collects garbage, which would go through all that has been imported.
    gc.freeze()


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
