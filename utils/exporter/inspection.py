"""Finds what is wrong with an exported branch without running any of it."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from composer.patches import Patch

from . import pages
from .branch import ruff
from .commands import git
from .imports import imported_names, module_name
from .layout import patch_tests


TRACE = re.compile(r"composer|\.composed|_splice\b|\bpatches/|run_stock|stock_env|tests[./]fork|\+fork")
# The value of `--init`, which means the same upstream.
FLAG_VALUE = re.compile(r'"stock"|--init stock')


def _provided(patch: Patch) -> set[str]:
    modules = {module_name(path) for path in patch.files if path.endswith(".py")}
    return modules | {f"transformers.{name}" for edit in patch.edit for name in edit.get("names", [])}


def _lint(checkout: Path, modules: list[str]) -> Iterator[str]:
    """What ruff finds in the lines that the last commit adds. A clone's tests may not meet a newer release's rules."""
    for found in json.loads(ruff(checkout, "check", "--exit-zero", "--output-format=json", *modules)):
        path, row = found["filename"], found["location"]["row"]
        hunks = re.findall(r"^@@ \S+ \+(\d+),?(\d*)", git(checkout, "diff", "--unified=0", "HEAD~", "--", path), re.M)
        if any(0 <= row - int(start) < int(count or 1) for start, count in hunks):
            yield f"upstream's ruff settings refuse {Path(path).name}:{row}: {found['code']} {found['message']}"


def inspect(exported: Sequence[Patch], known: Mapping[str, Patch], root: Path, checkout: Path) -> Iterator[str]:
    """The faults of the last of the `exported` patches, whose branch is checked out."""
    patch = exported[-1]
    if not patch_tests(patch, root):
        yield "it exports no test"
    if patch.kind == "fix" and any(map(pages.is_page, patch.files)):
        yield "a fix gets no page of its own"
    if git(checkout, "status", "--short"):
        yield "the export left uncommitted files"
    changed = git(checkout, "diff", "--name-only", "HEAD~").splitlines()
    yield from _lint(checkout, [path for path in changed if path.endswith(".py")])
    for line in [*git(checkout, "show", "--unified=0", "--format=%B").splitlines(), *patch.reproducer.splitlines()]:
        if not line.startswith(("-", "@@")) and (TRACE.search(line) or pages.OURS.search(FLAG_VALUE.sub("", line))):
            yield f"a trace of the fork: {line}"

    code = {"the reproducer": patch.reproducer}
    for path in changed:
        if path.endswith(".py") or (pages.is_page(path) and any(path in each.files for each in exported)):
            text = (checkout / path).read_text("utf-8")
            code[path] = pages.snippets(text) if pages.is_page(path) else text
    present = {name for each in exported for name in _provided(each)}
    absent = {name: other.name for other in known.values() for name in _provided(other) - present}
    for place, text in code.items():
        for name in sorted(imported_names(text, place) & absent.keys()):
            yield f"{place} imports {name}, so the patch needs {absent[name]}"
