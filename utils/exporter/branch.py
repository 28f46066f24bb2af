"""Commits patches to a new branch. The working tree is touched only in the last step, when all commits exist."""

import json
import shutil
import sysconfig
import tempfile
import textwrap
from functools import cache
from pathlib import Path

from composer.patches import PACKAGE, Patch, exported_patches, with_needs

from .commands import ExportError, git, run
from .layout import lay_out


def ruff(checkout: Path, *arguments: str, stdin: bytes = b"") -> str:
    """Runs ruff with the settings of `checkout`."""
    # The program beside this Python is the pinned one, and starts ten times as fast as `python -m ruff`.
    program = shutil.which("ruff", path=sysconfig.get_path("scripts")) or "ruff"
    return run(program, *arguments, "--no-cache", cwd=checkout, stdin=stdin)


@cache
def _restyled(checkout: Path, path: str, content: bytes, root: Path) -> bytes:
    # Ruff sorts an import by whether it finds the module, and our test helpers are not in the checkout yet.
    sources = "src=" + json.dumps([str(folder) for folder in (checkout, checkout / "src", root)], ensure_ascii=False)
    for command in (["check", "--fix-only", "--config", sources], ["format"]):
        content = ruff(checkout, *command, "--stdin-filename", path, stdin=content).encode()
    return content


def _formatted(checkout: Path, path: str, content: bytes, root: Path) -> bytes:
    """`content` in upstream's style, but without the changes that ruff would also make to upstream's own file."""
    if not path.endswith(".py") or not content:
        return content
    content = _restyled(checkout, path, content, root)
    pristine = (checkout / path).read_text("utf-8").encode() if (checkout / path).exists() else b""
    if not pristine or _restyled(checkout, path, pristine, root) == pristine:
        return content
    with tempfile.TemporaryDirectory() as folder:
        sides = {"pristine": pristine, "restyled": _restyled(checkout, path, pristine, root), "patched": content}
        for name, text in sides.items():
            Path(folder, name).write_bytes(text)
        return run("git", "merge-file", "--stdout", "--theirs", *sides, cwd=Path(folder)).encode()


def _check_checkout(checkout: Path, branch: str, features: list[str]) -> None:
    if not (checkout / PACKAGE / "__init__.py").is_file() or not (checkout / ".git").exists():
        raise ExportError(f"{checkout} is not a clone of transformers. Name the top folder of one.")
    if changes := git(checkout, "status", "--short", "--untracked-files=normal"):
        raise ExportError(f"{checkout} has uncommitted changes. Commit or stash them first:\n{changes}")
    if git(checkout, "branch", "--list", branch):
        raise ExportError(f"{checkout} has a branch {branch} already. Rename or delete it first.")
    if (current := git(checkout, "branch", "--show-current")) in features:
        raise ExportError(f"{checkout} is on the export of {current}. Run `git switch main` there first.")


def _message(patch: Patch) -> bytes:
    changed = [f"Changes {entry['test'].partition('::')[2]}. {entry['reason']}" for entry in patch.contradicts]
    paragraphs = [
        textwrap.fill(each, 72, break_long_words=False, break_on_hyphens=False)
        for each in [*patch.why.strip().split("\n\n"), *changed]
    ]
    return "\n\n".join([patch.title, *paragraphs]).encode() + b"\n"


def export(feature: str, root: Path, checkout: Path) -> list[Patch]:
    """Checks out a new branch `feature` in `checkout`, and returns the patches that it holds, one for each commit."""
    known = exported_patches(root)
    patches = with_needs([feature], known)
    _check_checkout(checkout, feature, list(known))
    commit = git(checkout, "rev-parse", "HEAD")
    executable = {path for patch in patches for path in patch.files if _is_executable(root / path)}
    with tempfile.TemporaryDirectory() as folder:
        index = str(Path(folder, "index"))
        git(checkout, "read-tree", commit, GIT_INDEX_FILE=index)
        before: dict[str, bytes] = {}
        for patch, files in zip(patches, lay_out(patches, root, checkout)):
            entries = ""
            for path, content in files.items() - before.items():
                blob = git(checkout, "hash-object", "-w", "--stdin", stdin=_formatted(checkout, path, content, root))
                mode = "100755" if path in executable or _is_executable(checkout / path) else "100644"
                entries += f"{mode} {blob}\t{path}\n"
            git(checkout, "update-index", "--index-info", stdin=entries.encode(), GIT_INDEX_FILE=index)
            tree = git(checkout, "write-tree", GIT_INDEX_FILE=index)
            commit, before = git(checkout, "commit-tree", tree, "-p", commit, stdin=_message(patch)), files
    try:
        git(checkout, "switch", "--quiet", "--create", feature, commit)
    except ExportError:
        # Git also reports a post-checkout hook's failure, after it has switched.
        if git(checkout, "branch", "--show-current") == feature:
            git(checkout, "-c", f"core.hooksPath={folder}", "checkout", "--quiet", "-")
            git(checkout, "branch", "-D", feature)
        raise
    return patches


def _is_executable(path: Path) -> bool:
    return path.exists() and bool(path.stat().st_mode & 0o100)
