"""The kinds of edit. `patches/README.md` describes their keys."""

import ast
import json
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path, PurePosixPath
from typing import Any, TypeGuard

from .addresses import calls, check_hash, find, is_named, only
from .errors import ComposeError
from .source import Source
from .syntax import DEFINITIONS


Edit = Mapping[str, Any]
IMPORTS = (ast.Import, ast.ImportFrom)


def _code(edit: Edit) -> str:
    return textwrap.dedent(edit["code"]).strip("\n")


def _target(source: Source, edit: Edit) -> Any:
    return find(source.tree, edit["in"], edit.get("at", ()))


def _is_type_checking(node: ast.AST) -> TypeGuard[ast.If]:
    return isinstance(node, ast.If) and is_named(node.test, "TYPE_CHECKING")


def _imports(body: list[ast.stmt]) -> Iterator[str]:
    """One statement for each name that `body` imports at run time."""
    for node in body:
        if isinstance(node, IMPORTS):
            start = "import" if isinstance(node, ast.Import) else f"from {'.' * node.level}{node.module or ''} import"
            yield from (f"{start} {ast.unparse(alias)}" for alias in node.names)
        elif isinstance(node, ast.If) and not _is_type_checking(node):
            yield from _imports(node.body)


def _add_imports(source: Source, wanted: list[ast.stmt], file: str) -> None:
    own = f"from .{PurePosixPath(file).stem} import "
    present = set(_imports(source.tree.body))
    new = [line for line in _imports(wanted) if line not in present and not line.startswith(own)]
    body = source.tree.body
    first = next(index for index, node in enumerate(body) if isinstance(node, IMPORTS))
    last = next(index for index in range(first, len(body)) if not isinstance(body[index], IMPORTS)) - 1
    source.insert("\n".join(new), body[last], after=True)
    source.added_imports += new

    for block in filter(_is_type_checking, wanted):
        theirs = next(filter(_is_type_checking, source.tree.body), None)
        present |= set(_imports(theirs.body)) if theirs else set()
        new = [line for line in _imports(block.body) if line not in present and not line.startswith(own)]
        if theirs:
            source.insert("\n".join(new), theirs.body[-1], after=True)
        elif new:
            last = next(i for i in range(first, len(source.tree.body)) if not isinstance(source.tree.body[i], IMPORTS))
            source.insert("\n    ".join(["\n\nif TYPE_CHECKING:", *new]), source.tree.body[last - 1], after=True)


def add_import(source: Source, edit: Edit, package: Path) -> None:
    _add_imports(source, Source(_code(edit)).tree.body, edit["file"])


def drop_unused_imports(source: Source, imports: list[str]) -> None:
    """Removes those of the `imports`, which patches have added, whose name no longer occurs elsewhere."""
    for line in imports:
        name = re.compile(rf"\b{line.split()[-1]}\b")
        if name.findall(source.text) == name.findall(line):
            source.replace_lines(number := source.lines.index(line), number + 1, "", 0)
            source.added_imports.remove(line)


def _listed(names: list[str]) -> str:
    """In upstream's order: constants, classes, functions."""
    order = sorted(names, key=lambda name: (not name.isupper(), not name[0].isupper(), name.lower().replace("_", "")))
    return json.dumps(order)


def _lazy_entries(source: Source, torch: bool) -> list[tuple[str, Any, Any]]:
    """For each module in one part of the lazy import table: its name, the node that begins its entry, and its list."""
    if torch:
        anchor = find(source.tree, "", {"assigns": "_import_structure", "reads": "Seq2SeqTrainer"})
        blocks = (getattr(node, part, []) for node in source.tree.body for part in ("body", "orelse"))
        block: Any = next(block for block in blocks if anchor in block)
        rows: list[Any] = [(row.targets[0], row, row.value) for row in block if isinstance(row, ast.Assign)]
        # A module that also has names without torch is listed by a call of `extend`.
        calls: list[Any] = [row for row in block if isinstance(row, ast.Expr)]
        rows += [(row.value.func.value, row, row.value.args[0]) for row in calls]
        entries = [(ast.literal_eval(entry.slice), row, names) for entry, row, names in rows]
        return sorted(entries, key=lambda entry: entry[1].lineno)
    tables = [node for node in source.tree.body if isinstance(node, ast.Assign)]
    table: Any = only([node for node in tables if is_named(node.targets[0], "_import_structure")], "the export table")
    return [(key.value, key, value) for key, value in zip(table.value.keys, table.value.values)]


def export(source: Source, edit: Edit, package: Path) -> None:
    module, names = edit["module"], edit["names"]
    entries = _lazy_entries(source, edit.get("torch", False))
    # Two patches may export from one module, and upstream may do so already.
    if known := [
        value for torch in (False, True) for name, _, value in _lazy_entries(source, torch) if name == module
    ]:
        source.replace_expression(known[0], _listed(ast.literal_eval(known[0]) + names))
    else:
        later = [node.lineno - 1 for name, node, _ in entries if name > module]
        line = later[0] if later else entries[-1][2].end_lineno
        entry = '_import_structure["{}"] = {}' if edit.get("torch") else '"{}": {},'
        source.replace_lines(line, line, entry.format(module, _listed(names)), entries[0][1].col_offset)
    block = only(list(filter(_is_type_checking, source.tree.body)), "TYPE_CHECKING")
    source.insert("\n".join(f"from .{module} import {name} as {name}" for name in names), block.body[-1], after=True)


def insert(source: Source, edit: Edit, package: Path) -> None:
    target, where = _target(source, edit), edit["where"]
    if where not in ("before", "after", "start", "end"):
        raise ComposeError(f"`where` must be before, after, start or end, not {where!r}")
    after = where in ("after", "end")
    if where in ("start", "end"):
        if not hasattr(target, "body"):
            raise ComposeError(f'the target has no body, so `where = "{where}"` has no meaning')
        after = after or (isinstance(target, (ast.Module, *DEFINITIONS)) and ast.get_docstring(target) is not None)
        target = target.body[-1 if where == "end" else 0]
    source.insert(_code(edit), target, after)


def replace(source: Source, edit: Edit, package: Path) -> None:
    target = _target(source, edit)
    if "part" in edit:
        part = getattr(target, edit["part"], None)
        if not isinstance(part, ast.expr):
            raise ComposeError(f"a statement of type {type(target).__name__} has no part {edit['part']!r}")
        check_hash(part, edit.get("hash"), f"an expression of {edit['in']}")
        source.replace_expression(part, _code(edit))
    else:
        check_hash(target, edit.get("hash"), f"code of {edit['in']}")
        source.replace_lines(*source.span(target), _code(edit), target.col_offset)


def _add_parameter(source: Source, function: ast.AST, parameter: str) -> None:
    if not isinstance(function, ast.FunctionDef) or not function.args.args or function.args.vararg:
        raise ComposeError("without `at`, `in` must name a function with named parameters and no `*args`")
    last = (function.args.defaults or function.args.args)[-1]
    source.replace_expression(last, f"{source.expression(last)}, {parameter}")


def keyword(source: Source, edit: Edit, package: Path) -> None:
    argument = f"{edit['name']}={_code(edit)}"
    if "at" not in edit:
        return _add_parameter(source, _target(source, edit), argument)
    callee = (edit["at"] if isinstance(edit["at"], Mapping) else edit["at"][-1])["calls"]
    callee = callee if isinstance(callee, str) else callee[0]
    call = only(calls(_target(source, edit), callee), f"a call of {callee}")
    given = next((each for each in call.keywords if each.arg == edit["name"]), None)
    if given is not None or "hash" in edit:
        check_hash(given or call, edit.get("hash"), f"the argument {edit['name']} of {callee}")
    arguments: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
    if given is not None:
        source.replace_expression(given, argument)
    elif arguments:
        last = max(arguments, key=lambda each: (each.lineno, each.col_offset))
        source.replace_expression(last, f"{source.expression(last)}, {argument}")
    else:
        source.replace_expression(call, f"{source.expression(call.func)}({argument})")


def document(source: Source, edit: Edit, package: Path) -> None:
    target = _target(source, edit)
    start, end = source.span(target.body[0]) if ast.get_docstring(target) else (0, 0)
    entries: dict[str, tuple[int, int]] = {}
    for number in range(start, end):
        if entry := re.match(r"( +)(\w+) \(", source.lines[number]):
            entries.setdefault(entry[2], (number, len(entry[1])))
    name = edit["name"] if edit["name"] in entries else edit.get("after", edit["name"])
    if name not in entries:
        nearest = "".join(f" The nearest is {each}." for each in get_close_matches(name, entries, 1, 0))
        raise ComposeError(f"the docstring of {edit['in']} has no entry {name}; name another in `after`.{nearest}")
    first, indent = entries[name]
    last = first
    for number in range(first + 1, end):
        if source.lines[number][: indent + 1].strip():
            break
        if source.lines[number].strip():
            last = number
    source.replace_lines(first if name == edit["name"] else last + 1, last + 1, _code(edit), indent)


def _member_name(node: ast.stmt) -> str | None:
    if isinstance(node, ast.Assign | ast.AnnAssign):
        return ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
    return getattr(node, "name", None)


def _splice_member(source: Source, base: str, member: ast.stmt, code: str, hashes: dict[str, str]) -> None:
    body = find(source.tree, base).body
    symbol = f"{base}.{_member_name(member)}"
    if old := [node for node in body if _member_name(node) == _member_name(member)]:
        check_hash(only(old, symbol), hashes.pop(symbol, None), symbol)
        source.replace_lines(*source.span(old[0]), code, old[0].col_offset)
    elif isinstance(member, DEFINITIONS):
        source.insert(f"\n{code}", body[-1], after=True)
    elif fields := [node for node in body if not isinstance(node, DEFINITIONS)]:
        source.insert(code, fields[-1], after=True)
    else:
        source.insert(f"{code}\n", body[0], after=False)


def splice(source: Source, edit: Edit, package: Path) -> None:
    ours = Source((package / edit["from"]).read_text("utf-8"))
    hashes = dict(edit.get("replaces", {}))
    for node in ours.tree.body:
        if isinstance(node, ast.ClassDef) and node.bases:
            for member in filter(_member_name, node.body):
                _splice_member(source, ast.unparse(node.bases[0]), member, ours.code(member), hashes)
        elif not (isinstance(node, (*IMPORTS, ast.Expr)) or _is_type_checking(node)):
            raise ComposeError(f"{edit['from']} may hold only imports and subclasses; move line {node.lineno} out")
    if hashes:
        raise ComposeError(f"`replaces` names {', '.join(hashes)}, which upstream or {edit['from']} does not define")
    _add_imports(source, ours.tree.body, edit["file"])


# Each kind's function, and the keys that it requires and allows besides `kind`.
KINDS: dict[str, tuple[Callable[[Source, Edit, Path], None], str, str]] = {
    "export": (export, "module names", "torch"),
    "import": (add_import, "file code", ""),
    "insert": (insert, "file in where code", "at"),
    "replace": (replace, "file in code", "at part hash"),
    "keyword": (keyword, "file in name code", "at hash"),
    "document": (document, "file in name code", "after"),
    "splice": (splice, "file from", "replaces"),
}


def check_keys(edit: Edit) -> None:
    if edit.get("kind") not in KINDS:
        raise ComposeError(f"`kind` must be one of {', '.join(KINDS)}")
    required, optional = (set(keys.split()) for keys in KINDS[edit["kind"]][1:])
    if missing := required - edit.keys():
        raise ComposeError(f"it lacks {', '.join(sorted(missing))}")
    if unknown := edit.keys() - required - optional - {"kind"}:
        raise ComposeError(f"an edit of this kind takes no {', '.join(sorted(unknown))}")
