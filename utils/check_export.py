"""
Proves each patch alone on a release's source archive: it exports cleanly, its tests, reproducer and snippets pass
there, and a fix's tests and reproducer fail without it.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from xml.etree import ElementTree

from composer.errors import ComposeError
from composer.patches import PACKAGE, Patch, exported_patches, pinned_version, with_needs
from exporter import pages
from exporter.branch import export
from exporter.commands import ExportError, git
from exporter.inspection import inspect
from exporter.layout import patch_tests
from exporter.releases import fetch_release, make_checkout, make_clone, python_environment
from exporter.sizes import Size, excess, measure


ROOT = Path(__file__).resolve().parents[1]
# Yields the faults of a patch, given the fork's folder and a clone that is on its branch.
Check = Callable[[Patch, Path, Path], Iterator[str]]
# Scripts run as tests, so that one process imports torch for all of a patch's checks.
SCRIPT_TEST = "\n\ndef test_{name}():\n    exec(compile({code!r}, {name!r}, 'exec'), {{'__name__': '__main__'}})\n"
# Upstream's test file for the examples imports them all, and with them torchvision, evaluate and more. Ours run by path.
WITHOUT_EXAMPLES = """
import pathlib, sys, types
sys.modules.update({path.stem: types.ModuleType(path.stem) for path in pathlib.Path().glob("examples/*/*/run_*.py")})
"""


def _run_tests(clone: Path, scripts: Mapping[str, str], *arguments: str) -> dict[str, str]:
    """Runs `scripts` and then pytest's `arguments`. Returns the error of each test that ran, empty if it passed."""
    tests = "".join(SCRIPT_TEST.format(name=name, code=code) for name, code in scripts.items())
    (clone / "test_scripts.py").write_text(WITHOUT_EXAMPLES + tests, "utf-8")
    command = [sys.executable, "-m", "pytest", "--continue-on-collection-errors", "--junitxml=report.xml"]
    # As a plugin it is imported before any other test file.
    command += ["-p", "test_scripts", "test_scripts.py", *arguments]
    environment = os.environ | python_environment(clone)
    # Plugins are slow to load, but upstream's conftest.py has hooks for some.
    if not (clone / "conftest.py").exists():
        environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    result = subprocess.run(command, cwd=clone, env=environment, capture_output=True)
    if result.returncode not in (0, 1):
        raise ExportError(f"pytest could not run:\n{(result.stdout + result.stderr).decode()[-2000:]}")
    return {
        case.attrib["name"]: "".join(each.attrib["message"][:300] for each in case if each.tag in ("failure", "error"))
        for case in ElementTree.parse(clone / "report.xml").iter("testcase")
        if case.find("skipped") is None
    }


def run_patch(patch: Patch, root: Path, clone: Path) -> Iterator[str]:
    reproducer = {"reproducer": patch.reproducer}
    tests = patch_tests(patch, root)
    texts = {Path(path).stem: (clone / path).read_text("utf-8") for path in filter(pages.is_page, patch.files)}
    scripts = reproducer | {f"page_{name}": pages.snippets(text) for name, text in texts.items()}
    errors = _run_tests(clone, scripts, *tests)
    yield from (f"{name} fails: {error}" for name, error in errors.items() if error)
    if len(errors) == len(scripts):
        yield "all its tests are skipped"
    if patch.kind == "fix":
        # New modules stay, unwired: tests that merely fail to import them would show nothing.
        edited = {PACKAGE + edit["file"] for edit in patch.edit if "file" in edit}
        git(clone, "clean", "--force", "-d")
        git(clone, "restore", "--source=HEAD~", *edited)
        errors = _run_tests(clone, reproducer, "--maxfail=2", *tests)
        if not errors.pop("test_reproducer", ""):
            yield "its reproducer raises nothing without the fix"
        if not set(errors.values()) - {"", "collection failure"}:
            yield "none of its tests runs and fails without the fix"


def prove(feature: str, root: Path, clone: Path, more: Check | None = run_patch) -> tuple[Size | None, list[str]]:
    """The size and the faults of one patch's export into the scratch repository `clone`, which is reset afterwards."""
    faults: list[str] = []
    size = None
    try:
        exported = export(feature, root, clone)
        size = measure(clone, len(exported))
        faults += [*excess(exported[-1], size), *inspect(exported, exported_patches(root), root, clone)]
        faults += more(exported[-1], root, clone) if more else []
    except (ComposeError, ExportError) as error:
        faults.append(str(error))
    git(clone, "switch", "--discard-changes", "main")
    git(clone, "clean", "--force", "-d")
    git(clone, "update-ref", "-d", f"refs/heads/{feature}")
    return size, faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*", metavar="FEATURE", help="the patches to prove (default: all)")
    parser.add_argument("--quick", action="store_true", help="export and inspect the branches, but run nothing")
    parser.add_argument("--release", default=pinned_version(ROOT), help="the version to export to (default: the pin)")
    parser.add_argument("--clone", type=Path, help="a clone of transformers, whose test files and docs are then used")
    args = parser.parse_args()
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        try:
            patches = exported_patches(ROOT)
            with_needs(args.features, patches)
            release, clone = fetch_release(args.release, ROOT), Path(folder)
            if args.clone:
                make_checkout(release, args.clone, clone)
            else:
                make_clone(release, patches.values(), clone)
        except (ComposeError, ExportError) as error:
            sys.exit(str(error))
        for feature in args.features or sorted(patches):
            size, faults = prove(feature, ROOT, clone, None if args.quick else run_patch)
            print(
                "\n  ".join([f"{feature}: {'FAILED' if faults else 'ok'} ({size or 'no branch'})", *faults]),
                flush=True,
            )
            failed |= bool(faults)
    sys.exit(failed)


if __name__ == "__main__":
    main()
