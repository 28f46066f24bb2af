"""Finds code by symbol, and fingerprints it."""

import ast
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from .errors import ComposeError, UpstreamChanged
from .nearest import nearest_definition, nearest_statement
from .syntax import DEFINITIONS, header, quote, statements


Node = TypeVar("Node", bound=ast.stmt | ast.expr)
Selector = Mapping[str, Any]


def is_named(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name | ast.Attribute) and f".{ast.unparse(node)}".endswith(f".{name}")


def calls(statement: ast.AST, name: str) -> list[ast.Call]:
    return [node for node in header(statement) if isinstance(node, ast.Call) and is_named(node.func, name)]


def _holds(statement: ast.stmt, key: str, name: str) -> bool:
    if key == "type":
        return type(statement).__name__ == name
    if key == "calls":
        return bool(calls(statement, name))
    if key not in ("assigns", "reads"):
        raise ComposeError(f"`at` has no key {key!r}; use calls, assigns, reads, type or contains")
    for node in header(statement):
        stored = isinstance(getattr(node, "ctx", None), ast.Store)
        if key == "assigns":
            if stored and is_named(node.value if isinstance(node, ast.Subscript) else node, name):
                return True
        elif not stored and (is_named(node, name) or name in (getattr(node, "arg", 0), getattr(node, "value", 0))):
            return True
    return False


def _matches(statement: ast.stmt, selector: Selector) -> bool:
    for key, value in selector.items():
        if key == "contains":
            if not any(_matches(inner, value) for inner in statements(statement)):
                return False
        elif not all(_holds(statement, key, name) for name in ([value] if isinstance(value, str) else value)):
            return False
    return True


def only(found: Sequence[Node], what: str) -> Node:
    if len(found) != 1:
        listed = "".join(f"\n  {quote(node)}" for node in found)
        raise ComposeError(f"expected one match for {what}, found {len(found)}{listed}")
    return found[0]


def find(module: ast.Module, symbol: str, at: Selector | Sequence[Selector] = ()) -> Any:
    """The class or function with the dotted name `symbol`, or the one statement in it that `at` describes."""
    node: ast.AST = module
    for name in filter(None, symbol.split(".")):
        inside = statements(node, enter_definitions=False)
        named = [child for child in inside if isinstance(child, DEFINITIONS) and child.name == name]
        real = [child for child in named if not any(is_named(each, "overload") for each in child.decorator_list)]
        if not real:
            raise ComposeError(f"expected one match for {symbol!r}, found 0{nearest_definition(module, symbol)}")
        node = only(real, repr(symbol))
    for selector in [at] if isinstance(at, Mapping) else at:
        found = [child for child in statements(node) if _matches(child, selector)]
        what = f"{dict(selector)} in {symbol!r}"
        if not found:
            raise ComposeError(f"expected one match for {what}, found 0{nearest_statement(module, node, selector)}")
        node = only(found, what)
    return node


def _canonical(value: object) -> object:
    # `ast.dump` and `ast.unparse` both differ between Python versions, in empty fields and in quoting.
    if isinstance(value, ast.AST):
        fields = [(name, _canonical(child)) for name, child in ast.iter_fields(value) if child not in (None, [])]
        return type(value).__name__, fields
    if isinstance(value, list):
        return [_canonical(child) for child in value if not (isinstance(child, ast.Constant) and child.value == "")]
    return value


def check_hash(node: ast.stmt | ast.expr | ast.keyword, recorded: str | None, what: str) -> None:
    """Stops unless `node` is the code whose hash an edit recorded. Comments and layout do not count."""
    actual = hashlib.sha256(repr(_canonical(node)).encode()).hexdigest()[:12]
    if recorded is None:
        raise ComposeError(f'it replaces {what}, so it must record that code\'s hash, "{actual}"')
    if recorded != actual:
        raise UpstreamChanged(
            f"{what} has changed, in this release or through another patch. It is now:\n  {quote(node)}\n"
            f'Check that the replacement is still right, then record the hash "{actual}"'
        )
