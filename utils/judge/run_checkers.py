"""
Runs upstream's checkers in the current folder, a clone of transformers, for a branch that changed the files given.

They share this process, since importing every model takes longer than most of them do. Each one's output ends with a
line of `MARK`, its name and whether it passed.
"""

import gc
import runpy
import subprocess
import sys
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any


MARK = "@@checker"
NEED_NETWORK = {"add_dates", "update_metadata"}
# These read more than the patterns by which upstream decides whether to run them.
ALWAYS = {"docstrings", "imports", "repo"}


def _script(path: str, arguments: list[str]) -> None:
    sys.argv = [path, *arguments]
    runpy.run_path(path, run_name="__main__")


def _import_all() -> None:
    # The collector would scan what is imported again and again, and none of it is garbage.
    gc.disable()
    try:
        exec("from transformers import *", {})
    finally:
        gc.freeze()
        gc.enable()


def _has_copies(changed: list[str]) -> bool:
    """Whether a changed file holds a marked copy, or code that is marked as copied elsewhere."""
    modules = [Path(path).stem for path in changed if path.endswith(".py")]
    marks = subprocess.run(["git", "grep", "-E", r"^\s*#\s*Copied from"], capture_output=True, text=True).stdout
    return any(f"{path}:" in marks for path in changed) or any(f".{module}." in marks for module in modules)


def _checkers(changed: list[str]) -> Iterator[tuple[str, Callable[[], Any]]]:
    registry = runpy.run_path("utils/checkers.py")
    for name, (_, script, arguments, _) in sorted(registry["CHECKERS"].items(), key=lambda item: item[0] != "imports"):
        patterns = [each.replace("**/", "*") for each in registry["CHECKER_CACHE_GLOBS"].get(name, ["*"])]
        if name in NEED_NETWORK or not (
            name in ALWAYS or any(fnmatch(path, each) for path in changed for each in patterns)
        ):
            continue
        # This one and `check_models_have_kwargs` take as long as all the others, so they run only if they can differ.
        if name == "copies" and not _has_copies(changed):
            continue
        if name == "imports":
            yield name, _import_all
        elif name == "modeling_structure":
            # With the linter's own rules: a clone's copy of them suits only the version that the clone pins.
            command = ["mlinter", "--changed-only", "--base-ref=main", "--no-progress", "--no-cache"]
            yield "mlinter", partial(subprocess.run, command, check=True)
        elif name == "modular_conversion":
            # Each of its workers holds the syntax trees of many models.
            yield name, partial(subprocess.run, [sys.executable, f"utils/{script}", "--num_workers=1"], check=True)
        elif name == "repo":
            # It stops at the first of its parts that fails, which would hide the others.
            parts = runpy.run_path(f"utils/{script}")["check_repo_quality"]
            for part in parts.__code__.co_names:
                if part.startswith("check_") and (part != "check_models_have_kwargs" or "/modeling_" in str(changed)):
                    yield f"repo.{part}", parts.__globals__[part]
        elif script:
            yield name, partial(_script, f"utils/{script}", arguments)
        else:
            yield name, partial(_script, "utils/checkers.py", [name, "--no-cache"])


def main() -> None:
    sys.path[0] = "utils"
    for name, check in _checkers(sys.argv[1:]):
        passed = False
        try:
            check()
            passed = True
        except SystemExit as error:
            passed = not error.code
            print(error.code or "")
        except Exception as error:
            print(f"{type(error).__name__}: {error}")
        print(f"\n{MARK} {name} {passed}")


if __name__ == "__main__":
    main()
