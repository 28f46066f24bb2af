"""A small English corpus that needs no download: the language reference that ships with Python."""

import re


_MIN_WORDS = 8
_MIN_LETTER_SHARE = 0.85
_NOT_PROSE = re.compile(r"::=|>>>|[-=*+~^]{4}|^\s*[|#]", re.MULTILINE)


def demonstration_documents() -> list[str]:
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
