"""Reads `patches/*/*.toml`, and the pin in `pyproject.toml`."""

import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from .errors import ComposeError


PACKAGE = "src/transformers/"
SPLICE_SUFFIX = "_splice.py"
FORK_ONLY = "patches/fork/"


@dataclass(frozen=True)
class Patch:
    """One upstream pull request. `patches/README.md` describes the fields."""

    name: str
    path: str
    title: str
    kind: str
    why: str
    files: list[str]
    reproducer: str = ""
    odds: str = ""
    needs: list[str] = field(default_factory=list)
    requires: list[str] = field(default_factory=list)
    threads: list[int] = field(default_factory=list)
    series: str = ""
    tests_in: str = ""
    contradicts: list[dict[str, str]] = field(default_factory=list)
    autodoc: dict[str, list[str]] = field(default_factory=dict)
    edit: list[dict[str, Any]] = field(default_factory=list)

    @property
    def is_exported(self) -> bool:
        return not self.path.startswith(FORK_ONLY)

    @property
    def modules(self) -> list[str]:
        """The files that the patch adds to the package, relative to it."""
        sources = (path.removeprefix(PACKAGE) for path in self.files if path.startswith(PACKAGE))
        return [path for path in sources if not path.endswith(SPLICE_SUFFIX)]


def pinned_version(root: Path) -> str:
    """The upstream release that the fork is built on."""
    requires = tomllib.loads((root / "pyproject.toml").read_text("utf-8"))["build-system"]["requires"]
    return next(line.partition("===")[2] for line in requires if line.startswith("transformers==="))


def load_patches(root: Path) -> dict[str, Patch]:
    """Every patch of the checkout at `root`, each after those that it needs."""
    patches: dict[str, Patch] = {}
    for file in sorted((root / "patches").rglob("*.toml"), key=lambda file: file.name):
        path = file.relative_to(root).as_posix()
        try:
            patch = Patch(name=file.stem, path=path, **tomllib.loads(file.read_text("utf-8")))
        except (TypeError, tomllib.TOMLDecodeError) as error:
            raise ComposeError(f"{path}: {error}. See patches/README.md.") from error
        if patch.kind not in ("fix", "feature"):
            raise ComposeError(f'{path}: kind must be "fix" or "feature", not {patch.kind!r}.')
        if patch.name in patches:
            raise ComposeError(f"{path} has the name of {patches[patch.name].path}. Rename one.")
        patches[patch.name] = patch
    return {patch.name: patch for patch in with_needs(patches, patches)}


def exported_patches(root: Path) -> dict[str, Patch]:
    """The patches that can become pull requests."""
    return {name: patch for name, patch in load_patches(root).items() if patch.is_exported}


def with_needs(names: Iterable[str], patches: Mapping[str, Patch]) -> list[Patch]:
    """The named patches and all that they need, in an order in which they apply."""
    graph: dict[str, list[str]] = {}
    pending = [(name, "") for name in names]
    for name, needed_by in pending:
        if name not in patches:
            raise ComposeError(f"There is no patch named {name!r}{needed_by}. Choose from: {', '.join(patches)}.")
        if name not in graph:
            graph[name] = patches[name].needs
            pending += [(need, f", which {patches[name].path} needs") for need in graph[name]]
    try:
        return [patches[name] for name in TopologicalSorter(graph).static_order()]
    except CycleError as error:
        raise ComposeError(f"These patches need each other: {' -> '.join(error.args[1])}.") from error
