"""Small English corpora that need no download, from the documentation that is installed."""

import re
import sysconfig
from functools import cache
from importlib.util import find_spec
from pathlib import Path


_MIN_WORDS = 8
_MIN_LETTER_SHARE = 0.85
_NOT_PROSE = re.compile(r"::=|>>>|[-=*+~^]{4}|^\s*[|#]", re.MULTILINE)
# torch and datasets bring these along.
_PACKAGES = ("networkx", "numpy", "pandas", "sympy", "torch")
_NOT_DOCUMENTED = {"site-packages", "dist-packages", "test", "tests", "_vendor"}
_DOCSTRING = re.compile(r':\n\s*r?"""(.*?)"""', re.DOTALL)
_SENTENCES = re.compile(r"""[A-Z][A-Za-z0-9 .,;:'"()-]*\.""")


def language_reference_documents() -> list[str]:
    """The prose paragraphs of `pydoc_data.topics`, each once: topics overlap, which would leak into validation."""
    from pydoc_data.topics import topics

    paragraphs = []
    for name in sorted(topics):
        for paragraph in re.split(r"\n\s*\n", topics[name]):
            words = paragraph.split()
            text = " ".join(words).removeprefix("* ")
            letters = sum(character.isalpha() or character == " " for character in text)
            is_prose = letters >= _MIN_LETTER_SHARE * len(text) and not _NOT_PROSE.search(paragraph)
            if len(words) >= _MIN_WORDS and is_prose:
                paragraphs.append(text)
    return list(dict.fromkeys(paragraphs))


@cache
def docstring_documents() -> tuple[str, ...]:
    """Those, and the paragraphs of plain sentences in the docstrings of Python and some packages. None is imported."""
    folders = [Path(sysconfig.get_path("stdlib"))]
    folders += [Path(spec.origin).parent for spec in map(find_spec, _PACKAGES) if spec and spec.origin]
    paragraphs = language_reference_documents()
    for folder in folders:
        for path in sorted(folder.rglob("*.py")):
            if _NOT_DOCUMENTED.isdisjoint(path.relative_to(folder).parts):
                for docstring in _DOCSTRING.findall(path.read_text(encoding="utf-8", errors="replace")):
                    texts = (
                        " ".join(part.split())
                        for part in re.split(r"\n\s*\n", docstring)
                        if not _NOT_PROSE.search(part)
                    )
                    paragraphs += [
                        text for text in texts if text.count(" ") + 1 >= _MIN_WORDS and _SENTENCES.fullmatch(text)
                    ]
    return tuple(dict.fromkeys(paragraphs))
