"""The setting in which upstream's tests and tools run."""

import os
import sysconfig
from pathlib import Path

from exporter.releases import python_environment


def offline(clone: Path) -> dict[str, str]:
    """Variables for the code in `clone`, the tools beside this Python, no network and repeatable output."""
    return python_environment(clone) | {
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "PYTHONHASHSEED": "0",
        "COLUMNS": "400",
        "RUFF_OUTPUT_FORMAT": "concise",
        "TY_OUTPUT_FORMAT": "concise",
    }
