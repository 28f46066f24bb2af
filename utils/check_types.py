"""Runs mypy on the fork's source, or on the files named. Our modules are checked inside the composed package."""

import os
import subprocess
import sys
from pathlib import Path

from composer.editable import composed_package, pristine_package, refresh
from composer.patches import PACKAGE
from composer.tree import package_files, write_package


ROOT = Path(__file__).resolve().parents[1]
SOURCE = ("src", "utils", "examples", "benchmark")
# mypy skips the star import of every model (see pyproject.toml), so their names have to be `Any`.
UNREAD_MODELS = "\nfrom typing import Any\ndef __getattr__(name: str) -> Any: ...\n"


def check(files: list[Path], package: Path = ROOT / PACKAGE) -> int:
    """Prints mypy's report on `files`, taking the fork's modules from `package`, and returns its exit status."""
    refresh(ROOT)
    # A tree of its own, because splices are checked too, and they are not part of the installed package.
    tree = pristine_package(ROOT).parents[1] / "types" / "transformers"
    ours = {name: path for name, path in package_files(package).items() if path.suffix == ".py"}
    exports = (composed_package(ROOT) / "__init__.py").read_text("utf-8") + UNREAD_MODELS
    write_package(composed_package(ROOT), {**ours, "__init__.py": exports}, tree)
    targets = [tree / file.relative_to(package) if file.is_relative_to(package) else file for file in files]
    search = [tree.parent, ROOT / "utils", ROOT / "benchmark"]
    result = subprocess.run(
        [sys.executable, "-m", "mypy", "--explicit-package-bases", *map(str, targets)],
        cwd=ROOT,
        env={**os.environ, "MYPYPATH": os.pathsep.join(map(str, search))},
        stdout=subprocess.PIPE,
        text=True,
    )
    print(result.stdout.replace(f"{tree.relative_to(ROOT)}{os.sep}", PACKAGE), end="")
    return result.returncode


if __name__ == "__main__":
    named = [Path(name).resolve() for name in sys.argv[1:]]
    sys.exit(check(named or [path for folder in SOURCE for path in sorted((ROOT / folder).rglob("*.py"))]))
