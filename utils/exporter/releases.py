"""Fetches a release's source archive from PyPI, and makes a stand-in for a clone of upstream out of it."""

import re
import shutil
import sys
import tarfile
import tempfile
from collections.abc import Iterable
from pathlib import Path

from composer.patches import PACKAGE, Patch
from filelock import FileLock

from .commands import ExportError, git, run
from .layout import is_section
from .pages import DOCS, TOCTREE


PIP = (sys.executable, "-m", "pip")
# What a clone has and the archive lacks, as far as the export and the tests depend on it.
STAND_INS = {
    ".gitignore": "__pycache__/\n",
    "tests/__init__.py": "",
    TOCTREE: "- sections:\n  - local: trainer\n    title: Trainer\n  title: Training\n",
}


def latest_version() -> str:
    return re.findall(r"transformers \((.+)\)", run(*PIP, "index", "versions", "transformers"))[0]


def commit_all(repository: Path, message: str) -> None:
    for key, value in {"user.name": "Test", "user.email": "test@example.com", "commit.gpgSign": "false"}.items():
        git(repository, "config", key, value)
    git(repository, "add", "--all", "--force")
    git(repository, "commit", "--quiet", "--no-verify", "--message", message)


def fetch_release(version: str, root: Path) -> Path:
    """The unpacked source archive of `version`, as a git repository. It is downloaded once; do not change it."""
    if not re.fullmatch(r"\d[\w.]*", version):
        raise ExportError(f"{version!r} is not a version. Name a release on PyPI, such as 5.27.0.")
    release = root / ".composed" / "releases" / version
    release.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{release}.lock"), tempfile.TemporaryDirectory(dir=release.parent) as scratch:
        if not release.exists():
            run(*PIP, "download", "--no-deps", "--no-binary=transformers", f"transformers==={version}", "-d", scratch)
            with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
                archive.extractall(scratch, filter="data")
            unpacked = Path(scratch, f"transformers-{version}")
            git(unpacked, "init", "--quiet", "--initial-branch=main")
            commit_all(unpacked, f"Release {version}")
            unpacked.rename(release)
    return release


def make_clone(release: Path, patches: Iterable[Patch], clone: Path) -> Path:
    """Clones `release` into `clone`, and commits small stand-ins for the files that `patches` are exported into."""
    git(release, "clone", "--quiet", "--shared", ".", clone.resolve())
    files = dict(STAND_INS)
    for patch in patches:
        files |= {f"{DOCS}{page}.md": f"# {page}\n" for page in patch.autodoc}
        files |= dict.fromkeys(filter(is_section, patch.files), "# Examples\n")
        if patch.tests_in and not (clone / patch.tests_in).exists():
            files[patch.tests_in] = "import unittest\n\n\nCASE = unittest.TestCase\n"
            folders = [folder for folder in Path(patch.tests_in).parents if folder.parts[:1] == ("tests",)]
            files |= {f"{folder}/__init__.py": "" for folder in folders}
    for path, text in files.items():
        (clone / path).parent.mkdir(parents=True, exist_ok=True)
        (clone / path).write_text(text, "utf-8")
    commit_all(clone, "Add stand-ins")
    return clone


def make_checkout(release: Path, checkout: Path, clone: Path) -> Path:
    """Makes `clone` a repository with the tests, docs and tools of upstream's `checkout` and the code of `release`."""
    if not all((checkout / path).exists() for path in (".git", "tests/trainer", "utils/checkers.py")):
        raise ExportError(f"{checkout} is not a full clone of transformers. Name the top folder of one.")
    git(checkout, "clone", "--quiet", "--shared", "--no-checkout", ".", clone.resolve())
    git(clone, "checkout", "--quiet", "-B", "main", git(checkout, "rev-parse", "HEAD"))
    shutil.rmtree(clone / PACKAGE)
    shutil.copytree(
        release,
        clone,
        dirs_exist_ok=True,
        ignore=shutil.ignore_patterns(".git", "__pycache__", "*-INFO", "*.egg-info"),
    )
    with (clone / "conftest.py").open("ab") as conftest:
        conftest.write(b"\n\n" + Path(__file__).with_name("removed_names.py").read_bytes())
    commit_all(clone, f"Take the code of release {release.name}")
    return clone


def python_environment(checkout: Path) -> dict[str, str]:
    """The variables under which Python imports transformers from `checkout`, whatever is installed."""
    return {"PYTHONPATH": str(checkout / "src")}
