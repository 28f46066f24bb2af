"""Changes the text of a module at the places that its syntax tree gives, so that the rest stays byte for byte."""

import ast
import textwrap
from bisect import bisect_left
from typing import Any

from .errors import ComposeError


def _first_line(node: ast.stmt) -> int:
    return min(each.lineno for each in [node, *getattr(node, "decorator_list", [])]) - 1


def _shift(statement: Any, lines: int) -> None:
    # A class's members may be replaced, so each keeps its own list of nodes.
    members = statement.body if isinstance(statement, ast.ClassDef) else []
    for member in members:
        _shift(member, lines)
    if not hasattr(statement, "placed"):
        parts = (ast.walk(part) for part in ast.iter_child_nodes(statement) if part not in members)
        statement.placed = [statement, *(node for part in parts for node in part if hasattr(node, "lineno"))]
    for node in statement.placed:
        node.lineno += lines
        node.end_lineno += lines


class Source:
    """A module's text and its syntax tree. A change makes nodes found before it stale."""

    def __init__(self, text: str) -> None:
        self.added_imports: list[str] = []
        self._set(text.split("\n"))

    def _set(self, lines: list[str]) -> None:
        self.text = "\n".join(lines)
        self.lines = self.text.split("\n")
        try:
            self.tree = ast.parse(self.text)
        except SyntaxError as error:
            raise ComposeError(f"the result is not valid Python: {error}") from error

    def span(self, node: ast.stmt, comments: bool = False) -> tuple[int, int]:
        """The slice of lines that holds `node` with its decorators, and optionally the comments just above it."""
        start = _first_line(node)
        while comments and start and self.lines[start - 1].lstrip().startswith("#"):
            start -= 1
        return start, node.end_lineno or node.lineno

    def code(self, node: ast.stmt) -> str:
        start, end = self.span(node, comments=True)
        return "\n".join(line.removeprefix(" " * node.col_offset) for line in self.lines[start:end])

    def replace_lines(self, start: int, end: int, code: str, indent: int) -> None:
        new = textwrap.indent(code, " " * indent).split("\n") if code else []
        lines = self.lines[:start] + new + self.lines[end:]
        if self._reparse(self.tree, lines, start, end):
            self.text, self.lines = "\n".join(lines), lines
        else:
            self._set(lines)

    def _reparse(self, holder: Any, lines: list[str], start: int, end: int) -> bool:
        """
        Parses only the statements around a change, since a large module is changed hundreds of times. Returns whether
        that was possible: they must lie between two other statements of the module or of a class.
        """
        body, added = holder.body, len(lines) - len(self.lines)
        starts = [_first_line(node) for node in body]
        first, following = bisect_left(starts, start) - 1, bisect_left(starts, end + 1)
        if first < 0:
            return False
        if isinstance(body[first], ast.ClassDef) and self._reparse(body[first], lines, start, end):
            body[first].end_lineno += added
            following = first + 1
        elif following < len(body):
            indent = body[first].col_offset
            head = "\n" * (starts[first] - 1) + "if True:\n" if indent else "\n" * starts[first]
            try:
                parsed: Any = ast.parse(head + "\n".join(lines[starts[first] : starts[following] + added])).body
            except SyntaxError:
                return False
            if indent and len(parsed) != 1:
                return False
            new = parsed[0].body if indent else parsed
            body[first:following] = new
            following = first + len(new)
        else:
            return False
        for node in body[following:] if added else ():
            _shift(node, added)
        return True

    def insert(self, code: str, neighbour: ast.stmt, after: bool) -> None:
        line = self.span(neighbour, comments=True)[after]
        self.replace_lines(line, line, code, neighbour.col_offset)

    def replace_expression(self, node: ast.expr | ast.keyword | ast.arg, code: str) -> None:
        # Columns count UTF-8 bytes.
        last = (node.end_lineno or node.lineno) - 1
        head = self.lines[node.lineno - 1].encode()[: node.col_offset].decode()
        tail = self.lines[last].encode()[node.end_col_offset :].decode()
        self.replace_lines(node.lineno - 1, last + 1, head + code + tail, 0)

    def expression(self, node: ast.expr | ast.keyword | ast.arg) -> str:
        return ast.get_source_segment(self.text, node) or ""
