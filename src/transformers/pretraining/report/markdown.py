"""Puts a user's text into Markdown as code, so that it stays text."""

import re


def _fence(text: str, least: int) -> str:
    return "`" * max(least, *(len(run) + 1 for run in re.findall("`*", text)))


def code(value: object) -> str:
    text = " ".join(str(value).splitlines())
    padding = " " if "`" in text else ""
    return f"{_fence(text, 1)}{padding}{text}{padding}{_fence(text, 1)}"


def block(language: str, text: str) -> str:
    return f"{_fence(text, 3)}{language}\n{text}\n{_fence(text, 3)}"
