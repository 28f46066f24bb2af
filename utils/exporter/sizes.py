"""Measures an exported branch, and holds it to what a maintainer will review."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from composer.patches import Patch

from .commands import git


FIX_LINES, STEP_LINES = 250, 700


@dataclass(frozen=True)
class Size:
    """`lines` are those that the whole branch adds, and `own_lines` those of its last commit."""

    commits: int
    files: int
    lines: int
    own_lines: int

    def __str__(self) -> str:
        return f"commits {self.commits}, files {self.files}, lines {self.lines}, of which its own {self.own_lines}"


def _added(checkout: Path, commits: int) -> list[int]:
    counts = git(checkout, "diff", "--numstat", f"HEAD~{commits}", "HEAD").splitlines()
    return [int(line.split()[0].replace("-", "0")) for line in counts]


def measure(checkout: Path, commits: int) -> Size:
    added = _added(checkout, commits)
    return Size(commits, len(added), sum(added), sum(_added(checkout, 1)))


def excess(patch: Patch, size: Size) -> Iterator[str]:
    if patch.series:
        if size.own_lines > STEP_LINES:
            yield f"it adds {size.own_lines} lines, and a step of a series may add {STEP_LINES}"
    elif patch.kind == "fix" and (size.commits > 1 or size.lines > FIX_LINES):
        yield f"a fix is one commit of at most {FIX_LINES} lines, and this has {size.commits} with {size.lines}"
