"""Adds our tests to one of upstream's test files, and replaces the tests there that a patch contradicts."""

import ast
import re
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from composer.source import Source
from composer.syntax import DEFINITIONS

from .commands import ExportError


def is_script(code: str) -> bool:
    """Whether other processes run this file, so that it must stay one."""
    return 'if __name__ == "__main__"' in code


def test_names(code: str) -> list[str]:
    """The classes and functions of a module that pytest collects."""
    names = [node.name for node in ast.parse(code).body if isinstance(node, DEFINITIONS)]
    return [name for name in names if re.search(r"^[tT]est|Tests?$", name)]


@dataclass(frozen=True)
class Import:
    """One imported name. `guard` is the condition that it is imported under."""

    name: str
    origin: str
    code: str
    guard: str

    @property
    def meaning(self) -> str:
        # A package offers the same thing under several paths.
        parts = self.origin.split(".")
        return f"{parts[0]}:{parts[-1]}"


def _imports(body: list[ast.stmt], guard: str = "") -> Iterator[Import]:
    for node in body:
        if isinstance(node, ast.If):
            yield from _imports(node.body, ast.unparse(node.test))
        elif isinstance(node, ast.Import):
            for alias in node.names:
                origin = alias.name if alias.asname else alias.name.partition(".")[0]
                yield Import(alias.asname or origin, origin, f"import {ast.unparse(alias)}", guard)
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            for alias in node.names:
                code = f"from {module} import {ast.unparse(alias)}"
                yield Import(alias.asname or alias.name, f"{module}.{alias.name}", code, guard)


def _is_import(node: ast.stmt) -> bool:
    if isinstance(node, ast.If):
        return not node.orelse and all(map(_is_import, node.body))
    return isinstance(node, ast.Import | ast.ImportFrom)


def _defines(node: ast.AST) -> set[str]:
    """The names that a statement binds in its module, imports apart."""
    if isinstance(node, DEFINITIONS):
        return {node.name}
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Store) else set()
    if isinstance(node, ast.comprehension):
        return set()
    return {name for child in ast.iter_child_nodes(node) for name in _defines(child)}


def _reads(node: ast.AST) -> set[str]:
    # A test names its fixtures as parameters.
    return {each.id if isinstance(each, ast.Name) else getattr(each, "arg", "") for each in ast.walk(node)}


def _reached(body: list[ast.stmt], names: set[str]) -> list[ast.stmt]:
    """The statements that define `names`, those that they use, and those that only act on them."""
    while True:
        defining = [node for node in body if _defines(node) & names]
        defined = {name for node in defining for name in _defines(node)}
        taken = [node for node in body if node in defining or (not _defines(node) and _reads(node) & defined)]
        more = names.union(*map(_reads, taken))
        if more == names:
            return taken
        names = more


class UpstreamTests:
    """
    One of upstream's test files, as a branch changes it.

    Args:
        path: Its place in the checkout.
        text: Its content before the branch.
    """

    def __init__(self, path: str, text: str) -> None:
        self.path, self.source = path, Source(text)
        self._meanings = dict.fromkeys(_defines(self.source.tree), path)
        self._meanings |= {each.name: each.meaning for each in _imports(self.source.tree.body)}
        self._added: set[tuple[str, int]] = set()

    def add(self, file: str, code: str, helpers: Mapping[str, str], names: set[str] | None = None) -> None:
        """
        Appends our `file`, which holds `code`, or as much of it as `names` reach.

        What it imports from `helpers`, the code of other modules of ours by their dotted names, is appended first.
        """
        ours = Source(code)
        body = ours.tree.body[ast.get_docstring(ours.tree) is not None :]
        imports = list(_imports([node for node in body if _is_import(node)]))
        taken = [node for node in body if not _is_import(node)]
        if names is not None:
            taken = _reached(taken, names)
        used = (names or set()).union(*map(_reads, taken))
        for each in imports:
            module, _, name = each.origin.rpartition(".")
            if each.name not in used:
                continue
            if module in helpers and name == each.name:
                self.add(f"{module.replace('.', '/')}.py", helpers[module], helpers, {name})
            else:
                self._claim(each.name, each.meaning, file)
                if each.guard:
                    self._add_guard(each.guard, imports, file)
                self._import(each)
        for node in taken:
            if (file, node.lineno) not in self._added:
                self._added.add((file, node.lineno))
                for name in _defines(node):
                    self._claim(name, file, file)
                self._append(ours.code(node), apart=isinstance(node, DEFINITIONS) or node is taken[0])

    def replace(self, test: str, code: str) -> None:
        """Puts `code` in the place of `Class::test_name`. If upstream has dropped the class, nothing contradicts."""
        *classes, name = test.split("::")
        body = self.source.tree.body
        for each in classes:
            body = next((node.body for node in body if isinstance(node, ast.ClassDef) and node.name == each), [])
        code = textwrap.dedent(code).strip("\n")
        if old := [node for node in body if isinstance(node, DEFINITIONS) and node.name == name]:
            self.source.replace_lines(*self.source.span(old[0]), code, old[0].col_offset)
        elif classes and body:
            self.source.insert(f"\n{code}", body[-1], after=True)

    def _claim(self, name: str, meaning: str, file: str) -> None:
        if self._meanings.setdefault(name, meaning) != meaning:
            raise ExportError(
                f"{file} cannot be added to {self.path}, where `{name}` means something else "
                f"(from {self._meanings[name].partition(':')[0] or 'a neighbour'}). Rename ours."
            )

    def _add_guard(self, guard: str, imports: list[Import], file: str) -> None:
        for each in imports:
            if each.name in _reads(ast.parse(guard)):
                self._claim(each.name, each.meaning, file)
                self._import(each)

    def _import(self, wanted: Import) -> None:
        body = self.source.tree.body
        for each in _imports(body):
            # `import a.b` binds `a`, and is needed all the same.
            if each.code == wanted.code or (
                each.name == wanted.name and not re.fullmatch(r"import \S+\.\S+", wanted.code)
            ):
                return
        guards = [node for node in body if isinstance(node, ast.If) and ast.unparse(node.test) == wanted.guard]
        if guards := [node for node in guards if _is_import(node.body[0])]:
            self.source.insert(wanted.code, guards[0].body[0], after=True)
            return
        last = [node for node in body if isinstance(node, ast.Import | ast.ImportFrom)][-1]
        self.source.insert(f"\n\nif {wanted.guard}:\n    {wanted.code}" if wanted.guard else wanted.code, last, True)

    def _append(self, code: str, apart: bool) -> None:
        body = self.source.tree.body
        last = body[-2] if is_script(self.source.code(body[-1])) else body[-1]
        self.source.insert(f"\n\n{code}" if apart else code, last, after=True)
