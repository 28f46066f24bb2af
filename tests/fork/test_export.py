"""The export, on a small made-up upstream, and on the pinned release's source archive."""

import math
from pathlib import Path

import export_patch
import pytest
import yaml
from check_export import prove, run_patch
from composer.patches import exported_patches
from exporter.commands import git
from exporter.releases import STAND_INS, make_clone
from exporter.sizes import FIX_LINES, STEP_LINES

from tests.fork.test_composer import BAKE, INIT, KITCHEN, Checkout
from transformers.testing_utils import slow


ROOT = Path(__file__).parents[2]
# The most commits and lines of the exports that our users asked for.
LIMITS = {"t5_mlm_standalone": (1, 800), "prophetnet_seq2seq_batch": (2, 400), "bigbird_block_padding": (2, 700)}
UNTIDY = "\n\nLOOSE   =   [1,2]\n"
PAGE = """\
# Toast: a guide

See [jam](jam.md), [crumbs](crumbs.md#size), [Trainer](trainer), [its speed](#speed), [the list](../../../README.md)
and [the script](../../../examples/pytorch/toast.py). Run `python examples/pytorch/toast.py`.

```python
# A comment, not a heading
[abs][0](1)
```

## Speed

`python benchmark/toast.py` takes 3 s. ![A plot](imgs/toast.png)

## Limits

None.
"""
FILES = {
    "src/transformers/crumbs.py": "def sweep():\n    return 'swept'\n",
    "tests/kitchen/test_crumbs.py": "def test_nothing():\n    pass\n",
    "docs/source/en/crumbs.md": "# Crumbs\n\nThey come from [toast](toast.md).\n\n## Size\n\nSmall.\n",
    "src/transformers/toast.py": '"""See [jam](../jam)."""\n\nSLICES = 2\n',
    "src/transformers/kitchen_splice.py": (
        "from .crumbs import sweep\nfrom .kitchen import Oven\n\n\n"
        "class Toaster(Oven):\n    def clean(self):\n        return sweep()\n"
    ),
    "examples/pytorch/toast.py": "print('toast')\n",
    "tests/kitchen/test_toast.py": (
        "from pathlib import Path\n\nfrom transformers.kitchen import Oven\n\n\ndef test_toast():\n    assert Oven().clean()\n"
        '    assert (Path(__file__).parents[2] / "examples" / "pytorch" / "toast.py").exists()\n'
    ),
    "docs/source/en/toast.md": PAGE,
    "docs/source/en/imgs/toast.png": "",
    "benchmark/toast.py": "",
}
TOAST = {
    "title": "Toast bread",
    "why": "Bread stays cold.",
    "odds": "Slim.",
    "threads": [123],
    "series": "breakfast",
    "reproducer": "from transformers.kitchen import Oven\nOven().clean()",
    "needs": ["crumbs"],
    "files": [path for path in FILES if "crumbs" not in path],
    "autodoc": {"main_classes/oven": ["SLICES"]},
}
# A fix has no page.
FIX = TOAST | {"files": [path for path in TOAST["files"] if not path.startswith("docs/")]}
EDITS = [
    {"kind": "splice", "file": "kitchen.py", "from": "kitchen_splice.py"},
    {"kind": "insert", **BAKE, "where": "start", "code": "log.append( 'toast' )"},
    {"kind": "export", "module": "toast", "names": ["SLICES"]},
]


class Project(Checkout):
    """A fork with two patches, and a clone of its upstream."""

    def __init__(self, folder):
        super().__init__(folder)
        for path, text in FILES.items():
            self.write(path, text)
        self.write("docs/source/en/jam.md", "# Jam\n")
        crumbs = [path for path in FILES if "crumbs" in path]
        self.patch(name="crumbs", title="Sweep crumbs", kind="feature", files=crumbs, requires=["broom>=2"])
        self.patch(*EDITS, **TOAST)

        self.clone = folder / "clone"
        upstream = STAND_INS | {
            "src/transformers/__init__.py": INIT,
            "src/transformers/kitchen.py": KITCHEN.replace("; total = 0", "") + UNTIDY,
            "docs/source/en/main_classes/oven.md": "# Oven\n",
            "pyproject.toml": '[tool.ruff.lint]\nselect = ["I", "F821"]\n',
        }
        for path, text in upstream.items():
            self.write(self.clone / path, text)
        git(self.clone, "init", "--initial-branch=main")
        git(self.clone, "config", "user.name", "Test")
        git(self.clone, "config", "user.email", "test@example.com")
        self.commit()

    def commit(self):
        git(self.clone, "add", "--all")
        git(self.clone, "-c", "commit.gpgSign=false", "commit", "--message=Upstream")

    def export(self, feature="toast"):
        export_patch.main([feature, str(self.clone)], self.root)

    def read(self, path):
        return (self.clone / path).read_text("utf-8")

    def body(self, path):
        """A new file, less its licence."""
        return self.read(path).partition("under the License.\n")[2].removeprefix("-->").lstrip("\n")

    def state(self):
        files = {
            path: path.read_bytes() for path in self.clone.rglob("*") if path.is_file() and ".git" not in path.parts
        }
        return files, git(self.clone, "branch", "--verbose"), git(self.clone, "status", "--short")

    def refuses(self, message, feature="toast"):
        before = self.state()
        with pytest.raises(SystemExit, match=message):
            self.export(feature)
        assert self.state() == before


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_one_commit_for_each_patch_in_upstreams_places(project):
    project.export()
    assert git(project.clone, "status", "--short", "--branch") == "## toast"
    assert git(project.clone, "log", "--format=%s").splitlines() == ["Toast bread", "Sweep crumbs", "Upstream"]
    assert git(project.clone, "show", "--name-only", "--format=%b").split("\n\n\n") == [
        "Bread stays cold.",
        """\
docs/source/en/_toctree.yml
docs/source/en/crumbs.md
docs/source/en/main_classes/oven.md
docs/source/en/toast.md
examples/pytorch/toast.py
src/transformers/__init__.py
src/transformers/kitchen.py
src/transformers/toast.py
tests/kitchen/test_toast.py""",
    ]
    assert project.read("tests/kitchen/__init__.py") == ""
    assert project.read("docs/source/en/main_classes/oven.md") == "# Oven\n\n## SLICES\n\n[[autodoc]] SLICES\n"
    assert yaml.safe_load(project.read("docs/source/en/_toctree.yml"))[0]["sections"][1:] == [
        {"local": "crumbs", "title": "Crumbs"},
        {"local": "toast", "title": "Toast: a guide"},
    ]


def test_only_our_lines_are_formatted(project):
    project.export()
    kitchen = project.read("src/transformers/kitchen.py")
    assert 'log.append("toast")' in kitchen and "import math\n\nfrom .crumbs import sweep\n" in kitchen
    assert kitchen.endswith("LOOSE   =   [1,2]\n")


def test_no_link_dangles(project):
    project.export()
    script = "examples/pytorch/toast.py"
    assert project.body("docs/source/en/toast.md") == (
        "# Toast: a guide\n\nSee jam, [crumbs](crumbs#size), [Trainer](trainer), its speed, the list\n"
        f"and [the script](https://github.com/huggingface/transformers/blob/main/{script}). Run `python {script}`.\n\n"
        "```python\n# A comment, not a heading\n[abs][0](1)\n```\n\n## Limits\n\nNone.\n"
    )
    assert "from toast." in git(project.clone, "show", "HEAD~:docs/source/en/crumbs.md")
    assert "from [toast](toast)." in project.read("docs/source/en/crumbs.md")
    assert project.body("src/transformers/toast.py").startswith('"""See jam."""')


def test_new_files_get_the_licence_and_upstreams_keep_their_start(project):
    project.write("examples/pytorch/toast.py", "#!/usr/bin/env python\nprint(1)\n")
    project.export()
    for path in ("src/transformers/toast.py", "tests/kitchen/test_toast.py", "docs/source/en/toast.md"):
        assert project.read(path).startswith(("# Copyright 20", "<!--Copyright 20"))
        assert "http://www.apache.org/licenses/LICENSE-2.0" in project.read(path)
    assert project.read("examples/pytorch/toast.py").startswith("#!/usr/bin/env python\n# Copyright")
    assert project.body("examples/pytorch/toast.py") == "print(1)\n"
    assert "Copyright" not in project.read("src/transformers/kitchen.py")


def test_text_about_the_fork_or_stock_is_left_out(project):
    page = """\
# Crumbs

They are small.

Stock leaves them
on the floor.

- Rye
- Wheat, in this fork
- Oats

| Bread | Crumbs |
|---|---|
| Rye | Few |
| Wheat | More than stock |

| Bread | Stock |
|---|---|
| Rye | Few |

## Differences from stock

Many.

## Upgrading

The first release had none.

## Size

Small.
"""
    project.write("docs/source/en/crumbs.md", page)
    project.export("crumbs")
    assert project.body("docs/source/en/crumbs.md") == (
        "# Crumbs\n\nThey are small.\n\n- Rye\n- Oats\n\n| Bread | Crumbs |\n|---|---|\n| Rye | Few |\n\n## Size\n\nSmall.\n"
    )


def test_a_readme_becomes_a_section_of_upstreams(project):
    project.write(project.clone / "examples/README.md", "# Examples\n")
    project.commit()
    project.write("examples/README.md", "## Toast\n")
    project.patch(*EDITS, **TOAST | {"files": [*TOAST["files"], "examples/README.md"]})
    project.export()
    assert project.read("examples/README.md") == "# Examples\n\n## Toast\n"


def test_description(project, capsys):
    project.export()
    description = capsys.readouterr().out
    assert description.startswith("# Toast bread\n\n## The fault\n\nBread stays cold.\n")
    for part in (TOAST["reproducer"], "- Sweep crumbs", "broom>=2", "pytest tests/kitchen/test_toast.py", "takes 3 s"):
        assert part in description
    assert "https://github.com/huggingface/transformers/issues/123" in description
    assert "An AI model wrote this code" in description and description.endswith("Slim.\n")


def test_list(project, capsys):
    export_patch.main(["--list"], project.root)
    assert [line.split()[:2] for line in capsys.readouterr().out.splitlines()] == [
        ["crumbs", "feature"],
        ["toast", "fix"],
    ]


@pytest.mark.parametrize("path", ["notes.txt", "src/transformers/kitchen.py"])
def test_a_dirty_checkout_is_refused(project, path):
    project.write(project.clone / path, "mine")
    project.refuses("uncommitted changes")


@pytest.mark.parametrize(
    "path, text, message",
    [
        ("src/transformers/kitchen.py", "import math\n", "patches/toast.toml, edit 1"),
        ("tests/kitchen/test_toast.py", "", "has tests/kitchen/test_toast.py already"),
        ("docs/source/en/_toctree.yml", "", 'no part titled "Training"'),
        ("pyproject.toml", "[tool.ruff]\nunknown = 1\n", "ruff.* failed"),
    ],
)
def test_a_failure_leaves_the_checkout_as_it_was(project, path, text, message):
    project.write(project.clone / path, text)
    project.commit()
    project.refuses(message)


def test_a_failing_hook_leaves_the_checkout_as_it_was(project):
    project.write(project.clone / ".git/hooks/post-checkout", "#!/bin/sh\nexit 1\n")
    (project.clone / ".git/hooks/post-checkout").chmod(0o755)
    project.refuses("switch.* failed")


def test_an_ignored_file_is_not_overwritten(project):
    project.write(project.clone / ".git/info/exclude", "toast.py\n")
    project.write(project.clone / "examples/pytorch/toast.py", "mine")
    project.refuses("already")


def test_other_refusals(project):
    project.refuses("no patch named 'jam'", "jam")
    project.export("crumbs")
    project.refuses("has a branch crumbs already", "crumbs")
    project.refuses("is on the export of crumbs")
    with pytest.raises(SystemExit, match="not a clone"):
        export_patch.main(["toast", str(project.root)], project.root)


def test_the_proof_finds_a_fix_that_fixes_nothing(project):
    project.write("tests/kitchen/test_toast.py", "def test_toast():\n    pass\n")
    project.patch(*EDITS, **FIX | {"reproducer": "pass"})
    _, faults = prove("toast", project.root, project.clone)
    assert faults == [
        "its reproducer raises nothing without the fix",
        "none of its tests runs and fails without the fix",
    ]


def test_the_proof_passes_a_sound_fix(project):
    project.patch(*EDITS, **FIX)
    before = project.state()[1:]
    assert prove("toast", project.root, project.clone)[1] == []
    assert project.state()[1:] == before


def test_the_proof_finds_a_missing_need_and_a_trace(project):
    project.write("examples/pytorch/toast.py", "STOCK = '.composed/upstream'\n")
    project.patch(*EDITS, **TOAST | {"needs": []})
    faults = "\n".join(prove("toast", project.root, project.clone)[1])
    for fault in (
        "a fix gets no page",
        "a trace of the fork",
        "kitchen.py imports transformers.crumbs, so the patch needs crumbs",
        "test_toast fails",
    ):
        assert fault in faults


def test_the_value_of_a_flag_is_no_trace_but_talk_of_stock_is(project):
    project.write("examples/pytorch/toast.py", 'INIT = "stock"\nNOTE = "Faster than stock"\n')
    project.patch(*EDITS, **TOAST)
    traces = [fault for fault in prove("toast", project.root, project.clone)[1] if "a trace" in fault]
    assert len(traces) == 1 and "NOTE" in traces[0]


@pytest.mark.parametrize(
    "lines, fields, fits",
    [
        (100, {"needs": []}, True),
        (FIX_LINES, {"needs": []}, False),
        (100, {}, False),
        (FIX_LINES, {"series": "breakfast"}, True),
        (STEP_LINES, {"series": "breakfast"}, False),
        (STEP_LINES, {"kind": "feature"}, True),
    ],
)
def test_a_fix_is_one_short_commit_unless_it_is_a_step_of_a_series(project, lines, fields, fits):
    project.write("src/transformers/toast.py", "SLICES = 2\n" * lines)
    files = ["src/transformers/toast.py", "tests/kitchen/test_toast.py"]
    project.patch(EDITS[1], **FIX | {"series": "", "files": files} | fields)
    size, faults = prove("toast", project.root, project.clone, None)
    assert (not faults) == fits
    assert size.commits == 1 + ("needs" not in fields) and lines < size.own_lines < lines + 50


def test_patches_with_a_size_limit_export_alone_to_the_release(release, tmp_path):
    check_exports(release, tmp_path, lambda patch: patch.name in (*LIMITS, "t5_decoder_start"))


@slow
@pytest.mark.sweep
def test_the_other_patches_export_alone_to_the_release(release, tmp_path):
    check_exports(release, tmp_path, lambda patch: patch.name not in LIMITS)


def check_exports(release, tmp_path, is_chosen):
    patches = exported_patches(ROOT)
    clone = make_clone(release, patches.values(), tmp_path / "clone")
    faults = {}
    for name in sorted(name for name, patch in patches.items() if is_chosen(patch)):
        # `make test-export` runs the tests of them all.
        size, found = prove(name, ROOT, clone, run_patch if name == "t5_decoder_start" else None)
        commits, lines = LIMITS.get(name, (math.inf, math.inf))
        if found or size.commits > commits or size.lines > lines:
            faults[name] = (size, found)
    assert faults == {}


def test_the_standalone_example_leaves_the_library_alone():
    patches = exported_patches(ROOT)
    assert LIMITS.keys() <= patches.keys()
    patch = patches["t5_mlm_standalone"]
    assert not patch.edit and not patch.modules
