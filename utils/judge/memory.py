"""Keeps slow results, so that a second run repeats only what has changed."""

import hashlib
import json
from collections.abc import Callable
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from composer.tree import write_atomically
from exporter.commands import git


class Memory:
    """Results in `folder`. Each holds for one content of a repository, these tools, and the packages installed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        tools = [path.read_text("utf-8") for path in sorted(Path(__file__).parent.glob("run_*.py"))]
        self._setting = [tools, sorted(f"{each.name} {each.version}" for each in distributions())]

    def recall(self, clone: Path, question: list[str], compute: Callable[[], Any]) -> Any:
        key = json.dumps([self._setting, git(clone, "rev-parse", "HEAD^{tree}"), question])
        file = self.folder / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"
        if not file.exists():
            write_atomically(file, json.dumps(compute(), indent=1).encode())
        return json.loads(file.read_bytes())
