"""Appended to the `conftest.py` of a scratch clone whose tests may be of another release than its code."""

import ast
from pathlib import Path


def pytest_pycollect_makemodule(module_path: Path) -> None:
    """A name that this release lacks then fails the tests that use it, and not the whole file that imports it."""
    import transformers

    for node in ast.walk(ast.parse(module_path.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.module == "transformers":
            for name in (alias.name for alias in node.names if not hasattr(transformers, alias.name)):
                # Submodules are found by the import itself.
                if name[0].isupper():
                    setattr(transformers, name, None)
