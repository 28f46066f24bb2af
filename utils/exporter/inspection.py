"""Finds what is wrong with an exported branch without running any of it."""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import resolve_name
from pathlib import Path

from composer.patches import Patch

from . import pages
from .branch import ruff
from .commands import ExportError, git
from .layout import patch_tests


TRACE = re.compile(r"composer|\.composed|_splice\b|\bpatches/|run_stock|stock_env|tests[./]fork|\bbenchmark/|\+fork")


def module_name(path: str) -> str:
    """The dotted name under which the file at `path` in a checkout is imported."""
    return path.removeprefix("src/").removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def imported_names(code: str, path: str) -> set[str]:
    """The full dotted name of each module and member that `code`, the file at `path`, imports."""
    package = module_name(path.rpartition("/")[0])
    names = set()
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names |= {module, *(f"{module}.{alias.name}" for alias in node.names)}
    return names


def _provided(patch: Patch) -> set[str]:
    modules = {module_name(path) for path in patch.files if path.endswith(".py")}
    return modules | {f"transformers.{name}" for edit in patch.edit for name in edit.get("names", [])}


def inspect(exported: Sequence[Patch], known: Mapping[str, Patch], checkout: Path) -> Iterator[str]:
    """The faults of the last of the `exported` patches, whose branch is checked out."""
    patch = exported[-1]
    if not patch_tests(patch):
        yield "it lists no test file"
    if git(checkout, "status", "--short"):
        yield "the export left uncommitted files"
    changed = git(checkout, "diff", "--name-only", "HEAD~").splitlines()
    modules = [path for path in changed if path.endswith(".py")]
    try:
        ruff(checkout, "check", "--output-format=concise", *modules)
    except ExportError as error:
        yield "upstream's ruff settings refuse it:\n" + str(error).partition("\n")[2]
    for line in git(checkout, "show", "--unified=0", "--format=%B").splitlines():
        if not line.startswith(("-", "@@")) and TRACE.search(line):
            yield f"a trace of the fork: {line}"

    code = {"the reproducer": patch.reproducer}
    for path in changed:
        if path.endswith(".py") or pages.is_page(path):
            text = (checkout / path).read_text("utf-8")
            code[path] = pages.snippets(text) if pages.is_page(path) else text
    present = {name for each in exported for name in _provided(each)}
    absent = {name: other.name for other in known.values() for name in _provided(other) - present}
    for place, text in code.items():
        for name in sorted(imported_names(text, place) & absent.keys()):
            yield f"{place} imports {name}, so the patch needs {absent[name]}"
