"""The manual's snippets run, and its links and commands point at things that exist."""

import re
import runpy
from pathlib import Path

import pytest
from accelerate.state import AcceleratorState
from composer.patches import exported_patches, with_needs


ROOT = Path(__file__).parents[2]
PAGES = sorted(
    [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.md"), *ROOT.glob("patches/*.md")]
)


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(snippets, PAGES)), ids=lambda page: page.stem)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / f"{page.stem}_snippets.py"
    script.write_text("\n".join(snippets(page)), encoding="utf-8")
    try:
        names = runpy.run_path(str(script), run_name="__main__")
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert any(not name.startswith("__") for name in names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_and_scripts_exist(page):
    text = page.read_text(encoding="utf-8")
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", text)
    scripts = re.findall(r"\b(?:benchmark|utils|examples/pytorch)/\w+\.py", text)
    missing = [link for link in links if not any((page.parent / f"{link}{end}").exists() for end in ("", ".md"))]
    assert missing + [script for script in scripts if not (ROOT / script).exists()] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in ROOT.glob("docs/**/*.md") if page.relative_to(ROOT).as_posix() not in readme] == []


def test_the_table_of_exports_has_every_patch_with_its_commits():
    page = (ROOT / "docs/source/en/upstream_exports.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(\w+)` \|[^|]+\|[^|]+\| (\d+) \|", page, re.MULTILINE)
    patches = exported_patches(ROOT)
    assert sorted(rows) == [(name, str(len(with_needs([name], patches)))) for name in sorted(patches)]
