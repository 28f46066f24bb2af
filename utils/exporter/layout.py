"""Works out what a clone of upstream holds once patches are in it. Writes nothing."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

from composer.compose import compose_in_steps
from composer.patches import PACKAGE, SPLICE_SUFFIX, Patch

from . import pages
from .commands import ExportError
from .imports import imported_names, module_name
from .licence import with_header
from .upstream_tests import UpstreamTests, is_script, test_names


def exported_files(patch: Patch) -> list[str]:
    left_out = ("benchmark/", "tests/fork/")
    return [path for path in patch.files if not path.endswith(SPLICE_SUFFIX) and not path.startswith(left_out)]


def _is_test(path: str) -> bool:
    return bool(re.search(r"/test_\w+\.py$", path))


def is_section(path: str) -> bool:
    """Whether the file is a section for the README that upstream has in that folder."""
    return path.endswith("/README.md")


def _joining_tests(patch: Patch, root: Path) -> dict[str, str]:
    """The code of the test files that go into `tests_in`."""
    tests = {path: (root / path).read_text("utf-8") for path in filter(_is_test, exported_files(patch))}
    return {path: code for path, code in tests.items() if patch.tests_in and not is_script(code)}


def patch_tests(patch: Patch, root: Path) -> list[str]:
    """The arguments with which pytest runs the patch's own tests on its branch."""
    joining = _joining_tests(patch, root)
    alone = [path for path in filter(_is_test, exported_files(patch)) if path not in joining]
    return alone + [f"{patch.tests_in}::{name}" for code in joining.values() for name in test_names(code)]


def _read(checkout: Path, path: str) -> str:
    if not (checkout / path).is_file():
        raise ExportError(f"{checkout} has no {path}. Export into a full clone, or name another file in the patch.")
    return (checkout / path).read_text("utf-8")


def _helpers(patches: Sequence[Patch], root: Path) -> dict[str, str]:
    """The code of the modules that only serve tests and need no file of their own, by their dotted names."""
    paths = [path for patch in patches for path in exported_files(patch) if re.fullmatch(r"tests/.*\.py", path)]
    texts = {module_name(path): (root / path).read_text("utf-8") for path in paths if not _is_test(path)}
    return {name: code for name, code in texts.items() if "__file__" not in code and not is_script(code)}


def _change_tests(tests: dict[str, UpstreamTests], patches: Sequence[Patch], root: Path, checkout: Path) -> None:
    """Makes the last of `patches`' changes to upstream's test files, which `tests` holds as the others left them."""

    def opened(path: str) -> UpstreamTests:
        if path not in tests:
            tests[path] = UpstreamTests(path, _read(checkout, path))
        return tests[path]

    patch = patches[-1]
    for path, code in _joining_tests(patch, root).items():
        opened(patch.tests_in).add(path, code, _helpers(patches, root))
    for entry in patch.contradicts:
        path, _, test = entry["test"].partition("::")
        if (checkout / path).exists():
            opened(path).replace(test, entry["code"])


def _new_files(patches: Sequence[Patch], root: Path, ours: set[str], tests: Mapping[str, str]) -> dict[str, bytes]:
    joined = {path for patch in patches for path in _joining_tests(patch, root)}
    listed = [path for patch in patches for path in exported_files(patch) if path not in joined]
    texts = {path: (root / path).read_text("utf-8") for path in listed if path.endswith((".py", ".md"))}
    # A helper stays a file only while something imports it.
    helpers = _helpers(patches, root)
    importers = [path for path in [*texts, *tests] if path.endswith(".py") and module_name(path) not in helpers]
    for path in importers:
        if not path.startswith(PACKAGE):
            imported = imported_names(tests.get(path) or texts[path], path) & helpers.keys()
            importers += [each for each in texts if module_name(each) in imported and each not in importers]
    listed = [path for path in listed if not path.endswith(".py") or path in importers]

    texts |= {path: pages.split_page(text)[0] for path, text in texts.items() if pages.is_page(path)}
    # A plot leaves with the section that showed it.
    shown = "".join(texts.values())
    listed = [path for path in listed if path in texts or not path.startswith(pages.DOCS) or Path(path).name in shown]
    exported = {path: texts.get(path, "") for path in listed}
    for path in filter(pages.is_page, texts):
        texts[path] = pages.mend_links(texts[path], path, exported, ours)
    return {
        path: with_header(path, texts[path]).encode() if path in texts else (root / path).read_bytes()
        for path in listed
        if not is_section(path)
    }


def _upstream_docs(patches: Sequence[Patch], added: Mapping[str, bytes], root: Path, checkout: Path) -> dict[str, str]:
    changed: dict[str, str] = {}

    def read(path: str) -> str:
        return changed.get(path) or (added[path].decode() if path in added else _read(checkout, path))

    for patch in patches:
        for page, names in patch.autodoc.items():
            changed[f"{pages.DOCS}{page}.md"] = pages.add_autodoc(read(f"{pages.DOCS}{page}.md"), names)
        for path in filter(is_section, patch.files):
            changed[path] = f"{read(path).rstrip()}\n\n{(root / path).read_text('utf-8')}"
    if titles := {path: pages.headings(read(path))[0][1] for path in filter(pages.is_page, added)}:
        changed[pages.TOCTREE] = pages.add_to_toctree(read(pages.TOCTREE), titles)
    return changed


def _test_packages(added: Mapping[str, bytes], checkout: Path) -> dict[str, bytes]:
    """Upstream's test folders are packages, so new ones must be too."""
    modules = [PurePosixPath(path) for path in added if path.startswith("tests/") and path.endswith(".py")]
    folders = {folder for module in modules for folder in module.parents if "fixtures" not in folder.parts}
    return {f"{folder}/__init__.py": b"" for folder in folders if not (checkout / folder).exists()}


def lay_out(patches: Sequence[Patch], root: Path, checkout: Path) -> Iterator[dict[str, bytes]]:
    """After each of `patches` in turn, the content of every file that differs from `checkout`."""
    listed = {path for patch in patches for path in patch.files}
    if missing := sorted(path for path in listed if not (root / path).is_file()):
        raise ExportError(f"A patch lists {', '.join(missing)}, which does not exist.")
    ours = listed | {path.relative_to(root).as_posix() for path in root.glob(f"{pages.DOCS}**/*.*")}
    tests: dict[str, UpstreamTests] = {}
    for count, package in enumerate(compose_in_steps(patches, root, checkout / PACKAGE), 1):
        _change_tests(tests, patches[:count], root, checkout)
        edited = {path: file.source.text for path, file in tests.items()}
        added = _new_files(patches[:count], root, ours, edited)
        if taken := [path for path in added if (checkout / path).exists()]:
            raise ExportError(f"{checkout} has {', '.join(taken)} already. Rename the file in the fork.")
        edited |= {PACKAGE + path: text for path, text in package.items() if isinstance(text, str)}
        edited |= _upstream_docs(patches[:count], added, root, checkout)
        files = added | _test_packages(added, checkout) | {path: text.encode() for path, text in edited.items()}
        # Docstrings link to pages too.
        for page in filter(pages.is_page, ours - added.keys()):
            link = rf"\[([^\[\]]+)\]\([./]+/{Path(page).stem}(\.md)?(#[\w-]*)?\)".encode()
            files |= {path: re.sub(link, rb"\1", files[path]) for path in files if path.startswith(PACKAGE)}
        yield files
