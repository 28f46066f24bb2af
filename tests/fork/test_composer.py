"""The composer, on a small made-up package."""

import ast
import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
from composer import editable
from composer.compose import compose
from composer.errors import ComposeError, UpstreamChanged
from composer.patches import exported_patches, load_patches, with_needs
from composer.source import Source
from composer.tree import package_files, write_package


ROOT = Path(__file__).parents[2]
INIT = """\
from typing import TYPE_CHECKING

_import_structure = {
    "kitchen": ["Oven"],
    "yard": [],
}
if True:
    _import_structure["tools"] = ["Seq2SeqTrainer"]

if TYPE_CHECKING:
    from .kitchen import Oven as Oven
"""
KITCHEN = '''\
import math


class Oven:
    heat: int = 1

    def bake(self, log):
        """Bakes."""
        log.append("é"); total = 0
        # Warm up first.
        self.warm(log)
        if self.heat > 5:
            log.append("hot")
        else:
            log.append("mild")
        result = dict(
            time=math.floor(2.5),
        )
        return result

    @staticmethod
    def warm(log):
        log.append("warm")
'''
BAKE = {"file": "kitchen.py", "in": "Oven.bake"}


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {toml(each)}" for key, each in value.items()) + "}"
    return "[" + ", ".join(map(toml, value)) + "]" if isinstance(value, list) else json.dumps(value)


class Checkout:
    def __init__(self, folder):
        self.root, self.upstream = folder / "fork", folder / "transformers"
        self.write(self.upstream / "__init__.py", INIT)
        self.write(self.upstream / "kitchen.py", KITCHEN)
        self.write("pyproject.toml", '[build-system]\nrequires = ["transformers===1.0"]')

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text, "utf-8")

    def patch(self, *edits, name="toast", **fields):
        fields = {"title": "", "kind": "fix", "why": "", "reproducer": "", "odds": "", "files": [], **fields}
        lines = [f"{key} = {toml(value)}" for key, value in {**fields, "edit": list(edits)}.items()]
        self.write(f"patches/{name}.toml", "\n".join(lines))

    def compose(self):
        return compose(load_patches(self.root).values(), self.root, self.upstream)

    def hash_for(self, edit):
        self.patch(edit)
        with pytest.raises(ComposeError, match="must record") as error:
            self.compose()
        return re.search(r'"(\w{12})"', str(error.value))[1]

    def bake(self):
        namespace, log = {}, []
        exec(self.compose()["kitchen.py"], namespace)
        return namespace["Oven"]().bake(log), log


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


@pytest.mark.parametrize(
    "address, log",
    [
        ({"where": "start"}, "new é warm mild"),
        ({"at": {"calls": "warm"}, "where": "before"}, "é new warm mild"),
        ({"at": {"calls": "self.warm"}, "where": "after"}, "é warm new mild"),
        ({"at": {"reads": "heat"}, "where": "after"}, "é warm mild new"),
        ({"at": {"reads": "heat"}, "where": "end"}, "é warm mild"),
        ({"at": {"contains": {"reads": "mild"}}, "where": "before"}, "é warm new mild"),
        ({"at": [{"type": "If"}, {"reads": "mild"}], "where": "before"}, "é warm new mild"),
        ({"at": {"assigns": "result", "calls": ["dict", "floor"]}, "where": "after"}, "é warm mild new"),
    ],
)
def test_insert(checkout, address, log):
    checkout.patch({"kind": "insert", **BAKE, **address, "code": 'log.append("new")'})
    assert checkout.bake()[1] == log.split()
    text = checkout.compose()["kitchen.py"]
    assert re.sub(r' *log.append\("new"\)\n', "", text) == KITCHEN
    assert 'log):\n        """Bakes."""' in text and "first.\n        self.warm" in text


@pytest.mark.parametrize("at, count", [({"calls": "append"}, 3), ({"calls": "arm"}, 0), ({"assigns": "log"}, 0)])
def test_anything_but_one_match_names_the_patch(checkout, at, count):
    checkout.patch({"kind": "insert", **BAKE, "at": at, "where": "after", "code": "pass"})
    with pytest.raises(ComposeError, match=rf"patches/toast.toml, edit 1 .* found {count}"):
        checkout.compose()


def test_replace_notices_changed_code_but_not_layout(checkout):
    edit = {"kind": "replace", **BAKE, "at": {"assigns": "result"}, "code": "result = 7"}
    checkout.patch({**edit, "hash": checkout.hash_for(edit)})
    checkout.write(checkout.upstream / "kitchen.py", KITCHEN.replace("(2.5),", "(2.5)  # minutes"))
    assert checkout.bake()[0] == 7
    checkout.write(checkout.upstream / "kitchen.py", KITCHEN.replace("2.5", "3.5"))
    with pytest.raises(UpstreamChanged, match="toast"):
        checkout.compose()


def test_replace_a_part(checkout):
    edit = {"kind": "replace", **BAKE, "at": {"type": "If"}, "part": "test", "code": "self.heat"}
    checkout.patch({**edit, "hash": checkout.hash_for(edit)})
    assert checkout.bake()[1][-1] == "hot"
    edit = {"kind": "replace", **BAKE, "at": {"assigns": "total"}, "part": "value", "code": "12"}
    checkout.patch({**edit, "hash": checkout.hash_for(edit)})
    assert checkout.compose()["kitchen.py"] == KITCHEN.replace("total = 0", "total = 12")


def test_keyword(checkout):
    edit = {"kind": "keyword", **BAKE, "at": {"calls": "dict"}, "name": "fan", "code": "True"}
    checkout.patch(edit)
    assert checkout.bake()[0] == {"time": 2, "fan": True}
    edit["name"] = "time"
    checkout.patch({**edit, "hash": checkout.hash_for(edit)})
    assert checkout.bake()[0] == {"time": True}


def test_keyword_without_an_address_adds_a_parameter(checkout):
    checkout.patch(*({"kind": "keyword", **BAKE, "name": name, "code": "0"} for name in ("fan", "grill")))
    assert checkout.compose()["kitchen.py"] == KITCHEN.replace("bake(self, log)", "bake(self, log, fan=0, grill=0)")


def test_splice_moves_members_and_imports(checkout):
    checkout.write(
        "src/transformers/kitchen_splice.py",
        "import math\nimport os\nfrom typing import TYPE_CHECKING\nfrom .kitchen import Oven\n"
        "if TYPE_CHECKING:\n    from absent import Log\n"
        "class Ours(Oven):\n    '''Not a member.'''\n    fan: str = os.sep\n"
        "    def warm(self, log: 'Log'):\n        log.append(self.noise())\n"
        "    def noise(self):\n        return self.fan\n",
    )
    edit = {"kind": "splice", "file": "kitchen.py", "from": "kitchen_splice.py"}
    replaces = {"Oven.warm": checkout.hash_for(edit)}
    checkout.patch({**edit, "replaces": replaces}, files=["src/transformers/kitchen_splice.py"])
    assert checkout.bake()[1] == ["é", os.sep, "mild"]
    [text] = checkout.compose().values()
    assert text.count("import math") == 1 and "from absent import Log" in text and "Not a member" not in text

    checkout.patch({**edit, "replaces": {**replaces, "Oven.noise": "0"}})
    with pytest.raises(ComposeError, match="Oven.noise"):
        checkout.compose()


def test_export_serves_both_run_time_and_type_checkers(checkout):
    exports = [("pantry", "Jar", False), ("kitchen", "Pan", False), ("stove", "Flame", True), ("stove", "Lid", True)]
    checkout.patch(*({"kind": "export", "module": m, "names": [name], "torch": torch} for m, name, torch in exports))
    text, namespace = checkout.compose()["__init__.py"], {}
    exec(text, namespace)
    for module, name, _ in [*exports, ("kitchen", "Oven", False)]:
        assert name in namespace["_import_structure"][module]
        assert f"    from .{module} import {name} as {name}\n" in text


def test_exports_keep_upstreams_order(checkout):
    exports = [("zoo", ["feed", "Ox", "AGE"], False), ("kitchen", ["Grill"], False), ("attic", ["Box"], False)]
    exports += [("well", ["Pump"], True), ("barn", ["Hay"], True), ("tools", ["Axe"], True)]
    checkout.patch(*({"kind": "export", "module": m, "names": names, "torch": torch} for m, names, torch in exports))
    namespace = {}
    exec(checkout.compose()["__init__.py"], namespace)
    assert list(namespace["_import_structure"].items()) == [
        ("attic", ["Box"]),
        ("kitchen", ["Grill", "Oven"]),
        ("yard", []),
        ("zoo", ["AGE", "Ox", "feed"]),
        ("barn", ["Hay"]),
        ("tools", ["Axe", "Seq2SeqTrainer"]),
        ("well", ["Pump"]),
    ]


DOCUMENTED = '''\
class Oven:
    """
    Args:
        heat (`int`):
            How hot.

            In degrees.
        door (`bool`):
            Open.

    It bakes.
    """
'''


@pytest.mark.parametrize(
    "keys, old, new",
    [
        ({"name": "fan", "after": "heat"}, "        door (", "        fan (`int`):\n            New.\n        door ("),
        ({"name": "fan", "after": "door"}, "Open.\n", "Open.\n        fan (`int`):\n            New.\n"),
        ({"name": "heat"}, "How hot.\n\n            In degrees.", "New."),
    ],
)
def test_document_adds_or_replaces_one_entry(checkout, keys, old, new):
    checkout.write(checkout.upstream / "kitchen.py", DOCUMENTED)
    code = f"{keys['name']} (`int`):\n    New."
    checkout.patch({"kind": "document", "file": "kitchen.py", "in": "Oven", "code": code, **keys})
    assert checkout.compose()["kitchen.py"] == DOCUMENTED.replace(old, new)


@pytest.mark.parametrize(
    "old, new, candidate",
    [
        ("self.warm(log)", "self.warm_up(log)", "self.warm_up(log)"),
        ("def bake(", "def bake_all(", "Oven.bake_all"),
        ("class Oven", "class Stove", "Stove.bake"),
        ("        self.warm(log)", "    def start(self, log):\n        self.warm(log)", "Oven.start"),
    ],
)
def test_a_moved_anchor_shows_the_nearest_candidate(checkout, old, new, candidate):
    checkout.write(checkout.upstream / "kitchen.py", KITCHEN.replace(old, new))
    checkout.patch({"kind": "insert", **BAKE, "at": {"calls": "warm"}, "where": "after", "code": "pass"})
    with pytest.raises(ComposeError) as error:
        checkout.compose()
    assert [part for part in ("patches/toast.toml", "kitchen.py", candidate) if part not in str(error.value)] == []


def test_a_moved_file_shows_the_nearest_one(checkout):
    checkout.write(checkout.upstream / "house/kitchen.py", KITCHEN)
    (checkout.upstream / "kitchen.py").unlink()
    checkout.patch({"kind": "insert", **BAKE, "where": "end", "code": "pass"})
    with pytest.raises(ComposeError, match="house/kitchen.py"):
        checkout.compose()


@pytest.mark.parametrize(
    "edit, message",
    [
        ({"kind": "paste"}, "`kind` must be one of"),
        ({"kind": "import", "file": "kitchen.py"}, "lacks code"),
        ({"kind": "import", "file": "kitchen.py", "code": "import os", "were": ""}, "takes no were"),
        ({"kind": "import", "file": "attic.py", "code": "import os"}, "attic.py"),
        ({"kind": "insert", **BAKE, "where": "end", "code": "if"}, "not valid Python"),
    ],
)
def test_bad_edits_are_explained(checkout, edit, message):
    checkout.patch(edit)
    with pytest.raises(ComposeError, match=f"toast.*{message}"):
        checkout.compose()


def test_a_module_of_ours_cannot_shadow_upstream(checkout):
    checkout.patch(files=["src/transformers/kitchen.py"])
    with pytest.raises(ComposeError, match="exists already"):
        checkout.compose()


def test_needs_come_first_and_must_exist(checkout):
    checkout.patch(name="a", needs=["b"])
    with pytest.raises(ComposeError, match="no patch named 'b', which patches/a.toml needs"):
        load_patches(checkout.root)
    checkout.patch(name="b")
    checkout.patch(name="c")
    assert [patch.name for patch in with_needs(["a"], load_patches(checkout.root))] == ["b", "a"]
    checkout.patch(name="b", needs=["a"])
    with pytest.raises(ComposeError, match="need each other"):
        load_patches(checkout.root)


def test_a_removed_feature_leaves_nothing(checkout):
    checkout.write("src/transformers/jar.py", "")
    checkout.patch({"kind": "import", "file": "kitchen.py", "code": "import os"}, files=["src/transformers/jar.py"])
    editable.install(checkout.root, checkout.upstream)
    site = editable.composed_package(checkout.root)
    assert (site / "jar.py").resolve() == checkout.root / "src/transformers/jar.py"
    assert "import os" in (site / "kitchen.py").read_text("utf-8")

    (checkout.root / "patches/toast.toml").unlink()
    (checkout.root / "src/transformers/jar.py").unlink()
    editable.refresh(checkout.root)
    left = {name: path.read_text("utf-8") for name, path in package_files(site).items()}
    assert left == {"__init__.py": INIT, "kitchen.py": KITCHEN}


def start_import(checkout):
    """A process that imports the made-up package through the hook, as an editable install's would."""
    write_package(ROOT / "utils/composer", {}, checkout.root / "utils/composer")
    code = (
        "import sys; sys.meta_path[:] = [each for each in sys.meta_path if type(each).__name__ != 'Recomposer'];"
        f"sys.path[:0] = {[str(checkout.root / '.composed/site'), str(ROOT / 'utils/composer')]!r};"
        f"import hook; hook.install({str(checkout.root)!r}); from transformers import kitchen; print(kitchen.os.sep)"
    )
    return subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def test_many_processes_recompose_at_once(checkout):
    editable.install(checkout.root, checkout.upstream)
    checkout.patch({"kind": "import", "file": "kitchen.py", "code": "import os"})
    processes = [start_import(checkout) for _ in range(4)]
    assert [process.communicate()[0] for process in processes] == [f"{os.sep}\n"] * 4


def test_a_cleaned_checkout_or_a_moved_pin_says_what_to_run(checkout):
    assert "Run `pip install -e .`" in start_import(checkout).communicate()[0]
    editable.install(checkout.root, checkout.upstream)
    checkout.write("pyproject.toml", '[build-system]\nrequires = ["transformers===1.1"]')
    assert "does not hold transformers 1.1. Run `pip install -e .`" in start_import(checkout).communicate()[0]


def test_patches_in_folders_share_a_package_but_not_a_name(checkout):
    for name in ("jam", "honey"):
        files = ["src/transformers/jars/__init__.py", f"src/transformers/jars/{name}.py"]
        for path in files:
            checkout.write(path, "")
        checkout.patch(name=f"pantry/{name}", files=files)
    assert checkout.compose().keys() == {"jars/__init__.py", "jars/jam.py", "jars/honey.py"}
    checkout.patch(name="cellar/jam")
    with pytest.raises(ComposeError, match="patches/cellar/jam.toml"):
        checkout.compose()


def test_a_patch_of_the_fork_alone_is_not_exported(checkout):
    checkout.patch()
    checkout.patch(name="fork/ours")
    assert list(exported_patches(checkout.root)) == ["toast"]


def test_an_import_goes_with_its_last_use(checkout):
    use = {"kind": "insert", **BAKE, "where": "start", "code": "log.append(sep)\nlog.append(getcwd())"}
    checkout.patch({"kind": "import", "file": "kitchen.py", "code": "from os import getcwd, sep"}, use)
    removal = {"kind": "replace", **BAKE, "at": {"calls": "getcwd"}, "code": ""}
    checkout.patch(removal, name="waffle", needs=["toast"])
    with pytest.raises(ComposeError) as error:
        checkout.compose()
    checkout.patch(removal | {"hash": str(error.value).split('"')[-2]}, name="waffle", needs=["toast"])
    text = checkout.compose()["kitchen.py"]
    assert "from os import sep" in text and "getcwd" not in text


def test_the_tree_after_any_change_is_that_of_the_text():
    method = "    @wraps\n    def f{}(self):\n        return (1,\n            2)\n\n"
    members = "".join(method.format(number) for number in range(4))
    text = f"import a\nimport b\n\n@c\nclass A:\n{members}x = 1\nclass B:\n{members}y = 2\nz = 3\n"
    rng, source, changes = random.Random(0), Source(text), 0
    while changes < 300:
        start = rng.randrange(len(source.lines))
        change = start, start + rng.choice([0, 0, 1, 2]), rng.choice(["", "n = 1", "@d", "def g():\n    pass"])
        indent, trial = rng.choice([0, 4, 8]), Source(source.text)
        try:
            trial.replace_lines(*change, indent)
        except ComposeError:
            continue
        source.replace_lines(*change, indent)
        assert ast.dump(source.tree, include_attributes=True) == ast.dump(
            ast.parse(source.text), include_attributes=True
        )
        changes += 1
