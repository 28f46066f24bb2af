"""Finds what an address most likely meant, once a release has moved or renamed it."""

import ast
from collections.abc import Iterable, Iterator, Mapping
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

from .syntax import DEFINITIONS, header, quote, statements


def _likeness(wanted: str, names: Iterable[str]) -> float:
    return max((SequenceMatcher(None, wanted, name).ratio() for name in names), default=0)


def _definitions(node: ast.AST, prefix: str = "") -> Iterator[tuple[str, ast.stmt]]:
    for child in statements(node, enter_definitions=False):
        if isinstance(child, DEFINITIONS):
            yield prefix + child.name, child
            yield from _definitions(child, f"{prefix}{child.name}.")


def _last(name: str) -> str:
    return name.rpartition(".")[2]


def nearest_definition(module: ast.Module, symbol: str) -> str:
    def score(found: tuple[str, ast.stmt]) -> float:
        return 2 * _likeness(_last(symbol), [_last(found[0])]) + _likeness(symbol, [found[0]])

    best = max(_definitions(module), key=score, default=None)
    return f"\nThe nearest is {best[0]}:\n  {quote(best[1])}" if best else ""


def _score(statement: ast.stmt, selector: Mapping[str, Any]) -> float:
    """From 0 to 1, how nearly `selector` describes `statement`."""
    fields = (getattr(node, field, None) for node in header(statement) for field in ("id", "attr", "arg", "value"))
    names = {name for name in fields if isinstance(name, str) and len(name) < 80}
    scores: list[float] = []
    for key, value in selector.items():
        if key == "contains":
            scores.append(max((_score(inner, value) for inner in statements(statement)), default=0))
        elif key == "type":
            scores.append(type(statement).__name__ == value)
        else:
            scores += [_likeness(_last(name), names) for name in ([value] if isinstance(value, str) else value)]
    return sum(scores) / len(scores)


def nearest_statement(module: ast.Module, searched: ast.AST, selector: Mapping[str, Any]) -> str:
    """The best candidate inside `searched`, and a better one if the code has moved to another function."""
    inside = max(statements(searched), key=lambda each: _score(each, selector), default=None)
    text = f"\nThe nearest is:\n  {quote(inside)}" if inside else ""
    others = [(name, each) for name, node in _definitions(module) for each in statements(node, False)]
    if others:
        name, outside = max(others, key=lambda found: _score(found[1], selector))
        if not inside or _score(outside, selector) > max(_score(inside, selector), 0.9):
            text += f"\nIt may have moved to {name}:\n  {quote(outside)}"
    return text


def nearest_file(package: Path, file: str) -> str:
    files = [path.relative_to(package).as_posix() for path in package.rglob("*.py")]
    wanted = Path(file)
    best = max(files, key=lambda each: _likeness(wanted.name, [Path(each).name]) + _likeness(file, [each]), default="")
    return best and f" The nearest is {best}."
