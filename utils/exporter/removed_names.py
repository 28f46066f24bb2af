"""Appended to the `conftest.py` of a scratch clone whose tests may be of another release than its code."""

import ast
from contextlib import suppress
from importlib import import_module
from typing import Any


def pytest_collectstart(collector: Any) -> None:
    """
    A name that this release lacks then fails the tests that use it, and not the whole file that imports it.

    This must be done just before each file is imported, since some put a new `transformers` into `sys.modules`.
    """
    if collector.path.suffix != ".py" or "::" in collector.nodeid:
        return
    for node in ast.walk(ast.parse(collector.path.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.module and node.module.split(".")[0] == "transformers":
            # The file's own import reports a module that does not load.
            with suppress(Exception):
                module = import_module(node.module)
                # Submodules are found by the import itself.
                for name in (alias.name for alias in node.names if alias.name[0].isupper()):
                    if not hasattr(module, name):
                        setattr(module, name, None)
