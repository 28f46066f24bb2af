"""Reads what a module imports."""

import ast
from importlib.util import resolve_name


def module_name(path: str) -> str:
    """The dotted name under which the file at `path` in a checkout is imported."""
    return path.removeprefix("src/").removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def imported_names(code: str, path: str) -> set[str]:
    """The full dotted name of each module and member that `code`, the file at `path`, imports."""
    package = module_name(path.rpartition("/")[0])
    names = set()
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names |= {module, *(f"{module}.{alias.name}" for alias in node.names)}
    return names
