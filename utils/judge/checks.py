"""Finds what upstream's style and consistency checks say of a branch, and not of the commit under it."""

import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from exporter.commands import git, run

from . import run_checkers
from .environment import offline
from .memory import Memory


# For each checker, the lines that it printed if it failed.
Complaints = dict[str, list[str]]


def _run(clone: Path, changed: list[str]) -> Complaints:
    output = run(
        sys.executable, "-u", run_checkers.__file__, *changed, cwd=clone, stdin=b"", merge=True, **offline(clone)
    )
    git(clone, "reset", "--quiet", "--hard")
    results = re.findall(rf"(.*?)^{run_checkers.MARK} (\S+) (\w+)$", output.replace(str(clone), "."), re.S | re.M)
    return {
        name: [] if passed == "True" else text.strip().splitlines() or ["failed"] for text, name, passed in results
    }


def complaints(clone: Path, memory: Memory) -> Complaints:
    """Of the branch that is checked out."""
    changed = git(clone, "diff", "--name-only", "main", "HEAD").splitlines()
    return memory.recall(clone, ["checks", *changed], lambda: _run(clone, changed))


def usual_complaints(clone: Path, files: Iterable[str], memory: Memory) -> Complaints:
    """
    Those that are not a patch's doing, as when the clone's tools are of another release than the code.

    Most checkers read only what differs from `main`, so this runs them on a branch that adds a comment to `files`.
    """
    git(clone, "switch", "--quiet", "--create", "untouched")
    for path in (clone / file for file in files):
        with path.open("a", encoding="utf-8") as stream:
            stream.write("\n\n# Touched\n" if path.suffix == ".py" else "\n")
    git(clone, "commit", "--quiet", "--all", "--no-verify", "--message=Touch")
    found = complaints(clone, memory)
    git(clone, "switch", "--quiet", "main")
    git(clone, "branch", "-D", "untouched")
    return found


def _without_numbers(line: str) -> str:
    # Lines move, and totals and times differ. A rule's number stays.
    return re.sub(r"(?<![A-Z\d])\d+", "0", line)


def new_complaints(found: Complaints, usual: Complaints) -> Iterator[str]:
    for name, lines in found.items():
        known = Counter(map(_without_numbers, usual.get(name, [])))
        new = []
        for line in lines:
            known[_without_numbers(line)] -= 1
            if known[_without_numbers(line)] < 0 and line.strip():
                new.append(line[:400])
        if new:
            yield "\n    ".join([f"{name} fails:", *new[-20:]])
