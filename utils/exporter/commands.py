"""Runs git, pip and ruff."""

import os
import subprocess
from pathlib import Path


class ExportError(Exception):
    """A release cannot be had, or a patch cannot be exported to this checkout."""


def run(
    *command: str | Path, cwd: Path | None = None, stdin: bytes = b"", merge: bool = False, **environment: str
) -> str:
    """Returns what the command printed, with its errors if `merge`, or raises `ExportError` with its complaint."""
    errors = subprocess.STDOUT if merge else subprocess.PIPE
    try:
        result = subprocess.run(
            command, cwd=cwd, input=stdin, env=os.environ | environment, stdout=subprocess.PIPE, stderr=errors
        )
    except OSError as error:
        raise ExportError(f"Cannot run {command[0]}: {error}") from None
    if result.returncode:
        complaint = (result.stderr or result.stdout).decode(errors="replace").strip()
        raise ExportError(f"`{' '.join(map(str, command))}` failed:\n{complaint}")
    return result.stdout.decode()


def git(checkout: Path, *arguments: str | Path, stdin: bytes = b"", **environment: str) -> str:
    return run("git", "-C", checkout, *arguments, cwd=None, stdin=stdin, merge=False, **environment).strip()
