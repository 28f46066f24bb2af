"""
Runs upstream's own tests for every file that the fork edits, on stock and on the fork, and upstream's own style and
consistency checks on each exported branch. Prints the tests that pass only on stock, and the table of exports.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue

from check_export import prove
from composer.compose import compose
from composer.errors import ComposeError
from composer.patches import PACKAGE, Patch, exported_patches, load_patches, pinned_version, with_needs
from composer.tree import write_package
from exporter.commands import ExportError
from exporter.releases import commit_all, fetch_release, make_checkout
from exporter.sizes import Size
from judge import checks
from judge.comparison import compare, edited_files, tests_for
from judge.memory import Memory
from judge.run_tests import run_tests
from judge.table import table


ROOT = Path(__file__).resolve().parents[1]
TOOLS = ("git", "httpx", "libcst", "mlinter", "pytest_timeout", "ty", "xdist")


def judge_tests(patches: list[Patch], root: Path, clones: Sequence[Path], memory: Memory, jobs: int) -> bool:
    """Prints what passes only on stock, and returns whether a patch contradicts each of those on purpose."""
    stock, fork = clones
    write_package(stock / PACKAGE, compose(load_patches(root).values(), root, stock / PACKAGE), fork / PACKAGE)
    commit_all(fork, "Compose the fork")
    files = tests_for(patches, stock)
    print(f"Running {len(files)} of upstream's test files on stock and on the fork.", flush=True)
    result = compare(stock, fork, files, memory, jobs)
    passed = sum(not problem for problem in result.on_stock.values())
    skipped = sum(problem.startswith("skipped") for problem in result.on_stock.values())
    print(f"On stock {passed} pass, {skipped} are skipped and {len(result.on_stock) - passed - skipped} fail.")
    if idle := [file for file in files if all(why for test, why in result.on_stock.items() if test.startswith(file))]:
        print(f"Nothing passes on stock in: {', '.join(idle)}")
    meant = {each["test"]: patch.name for patch in load_patches(root).values() for each in patch.contradicts}
    print(f"{len(result.only_on_stock)} pass only on stock.")
    for test, problem in result.only_on_stock.items():
        print(f"  {test}\n    {f'changed on purpose by {meant[test]}' if test in meant else problem}", flush=True)
    return passed > 0 and result.only_on_stock.keys() <= meant.keys()


def _replaced_tests(patch: Patch, clone: Path, memory: Memory) -> Iterator[str]:
    """The tests that `patch` puts in place of upstream's must pass, unless they need a model from the Hub."""
    if tests := [each["test"] for each in patch.contradicts]:
        for test, problem in memory.recall(clone, ["tests", *tests], lambda: run_tests(clone, tests)).items():
            if "couldn't connect" in problem or problem.startswith("skipped"):
                print(f"{patch.name}: {test} cannot run here", flush=True)
            elif problem:
                yield f"{test} fails: {problem}"


def judge_exports(
    names: list[str], root: Path, clones: Sequence[Path], memory: Memory
) -> Mapping[str, tuple[Size | None, list[str]]]:
    """The size and the faults of each export. One branch is checked in each of `clones` at a time."""
    touched = [PACKAGE + file for file in edited_files(exported_patches(root).values())]
    usual = checks.usual_complaints(clones[0], [*touched, "README.md"], memory)
    if failing := [name for name, lines in usual.items() if lines]:
        print(f"These fail without any patch, so only their new complaints count: {', '.join(failing)}", flush=True)
    free: SimpleQueue[Path] = SimpleQueue()
    for clone in clones:
        free.put(clone)

    def more(patch: Patch, root: Path, clone: Path) -> Iterator[str]:
        yield from checks.new_complaints(checks.complaints(clone, memory), usual)
        yield from _replaced_tests(patch, clone, memory)

    def judge(name: str) -> tuple[Size | None, list[str]]:
        clone = free.get()
        try:
            size, faults = prove(name, root, clone, more)
        finally:
            free.put(clone)
        print("\n  ".join([f"{name}: {'FAILED' if faults else 'ok'}", *faults]), flush=True)
        return size, faults

    with ThreadPoolExecutor(len(clones)) as pool:
        return dict(zip(names, pool.map(judge, names)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clone", metavar="CLONE", type=Path, help="a clone of transformers, which is only read")
    parser.add_argument("features", nargs="*", metavar="FEATURE", help="the patches to judge (default: all)")
    parser.add_argument("--only", choices=["tests", "exports"], help="do one of the two parts")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 8), help="processes to run at once")
    args = parser.parse_intermixed_args()
    if args.jobs < 1:
        parser.error("--jobs must be 1 or more")
    if missing := [name for name in TOOLS if not find_spec(name)]:
        sys.exit(f'Upstream\'s tools need {", ".join(missing)}. Run `pip install -e ".[fork-upstream]"`.')
    memory, fine = Memory(ROOT / ".composed" / "judged"), True
    with tempfile.TemporaryDirectory() as folder:

        def clones(count: int) -> list[Path]:
            release = fetch_release(pinned_version(ROOT), ROOT)
            return [
                make_checkout(release, args.clone, Path(tempfile.mkdtemp(dir=folder)).resolve()) for _ in range(count)
            ]

        try:
            patches = exported_patches(ROOT)
            chosen = with_needs(args.features, patches) or list(load_patches(ROOT).values())
            if args.only != "exports":
                fine = judge_tests(chosen, ROOT, clones(2), memory, args.jobs)
            if args.only != "tests":
                names = args.features or list(patches)
                results = judge_exports(names, ROOT, clones(min(args.jobs, len(names))), memory)
                print(f"\n{table(results, patches)}")
                fine &= not any(faults for _, faults in results.values())
        except (ComposeError, ExportError) as error:
            sys.exit(str(error))
    sys.exit(not fine)


if __name__ == "__main__":
    main()
