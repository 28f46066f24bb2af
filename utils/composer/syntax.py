"""Walks over a syntax tree."""

import ast
from collections.abc import Iterator


DEFINITIONS = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def statements(node: ast.AST, enter_definitions: bool = True) -> Iterator[ast.stmt]:
    """The statements inside `node`, at any depth."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child
        if not isinstance(child, ast.expr) and (enter_definitions or not isinstance(child, DEFINITIONS)):
            yield from statements(child, enter_definitions)


def header(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes of a statement, without the statements nested in it."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.stmt):
            yield child
            yield from header(child)


def quote(node: ast.stmt | ast.expr | ast.keyword) -> str:
    """The first line of `node`, with its number."""
    first = next(line for line in ast.unparse(node).splitlines() if not line.startswith("@"))
    return f"line {node.lineno}: {first[:100]}"
