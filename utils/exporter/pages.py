"""Fits our Markdown into upstream's docs."""

import re
from collections.abc import Mapping
from posixpath import dirname, join, normpath

from .commands import ExportError


DOCS = "docs/source/en/"
TOCTREE = f"{DOCS}_toctree.yml"
ON_GITHUB = "https://github.com/huggingface/transformers/blob/main/"
FENCE = r"^```(?s:.*?)^```$"
# Code is matched too, so that nothing in it is taken for a link or a heading.
LINK = re.compile(rf"{FENCE}|`[^`\n]*`|!?\[([^\[\]]*)\]\(([^()\s:#]*)(#[^()\s]*)?\)", re.MULTILINE)
HEADING = re.compile(rf"{FENCE}|^#+ (.*)", re.MULTILINE)
BENCHMARK = re.compile(r"\bbenchmark/")
OURS = re.compile(r"\bstock\b|\b(the|this|our)\s+(fork|first\s+release)\b|\btests/fork|\bbenchmark/", re.IGNORECASE)


def is_page(path: str) -> bool:
    return path.startswith(DOCS) and path.endswith(".md")


def headings(text: str) -> list[re.Match[str]]:
    return [match for match in HEADING.finditer(text) if match[1]]


def snippets(text: str) -> str:
    """The runnable code of a page."""
    return "\n".join(re.findall(r"^```python\n(.*?)^```$", text, re.MULTILINE | re.DOTALL))


def _without_our_text(paragraph: str) -> str:
    if not OURS.search(paragraph):
        return paragraph
    # A list loses single items, and a table single rows unless its columns are the comparison.
    parts = re.split(r"^(?=- |\| )", paragraph.rstrip("\n") + "\n", flags=re.MULTILINE)
    head = 2 if paragraph.startswith("|") else 1
    rest = [part for part in parts[head:] if not OURS.search(part)]
    if not rest or OURS.search("".join(parts[:head])) or "```" in paragraph:
        return ""
    return "".join(parts[:head] + rest) + "\n"


def split_page(text: str) -> tuple[str, str]:
    """
    A page as upstream could have it, and the parts that name our benchmarks, which upstream will not have. Text that
    speaks of the fork or of stock is in neither.
    """
    starts = [0, *(match.start() for match in headings(text)[1:]), len(text)]
    kept: list[str] = []
    moved: list[str] = []
    for start, end in zip(starts, starts[1:]):
        section = text[start:end]
        paragraphs = list(filter(None, re.findall(rf"(?:{FENCE}\n?|.+\n?)*\n*", section, re.MULTILINE)))
        # The introduction, and a section with a snippet, lose single paragraphs only.
        if BENCHMARK.search(section) and start and not snippets(section):
            moved.append(section)
        elif not (start and OURS.search(paragraphs[0].partition("\n")[0])):
            moved += filter(BENCHMARK.search, paragraphs)
            left = list(filter(None, map(_without_our_text, paragraphs)))
            kept += left if len(left) > 1 or len(paragraphs) == 1 or not start else []
    return "".join(kept).rstrip() + "\n", "".join(moved).strip()


def mend_links(text: str, page: str, exported: Mapping[str, str], ours: set[str]) -> str:
    """
    Leaves no relative link in `page` without its target.

    Args:
        exported: The text of each exported file, by its path.
        ours: The paths of our files, exported or not.
    """

    def mend(link: re.Match[str]) -> str:
        label, name, anchor = link[1], link[2], link[3] or ""
        if label is None:
            return link[0]
        path = normpath(join(dirname(page), name)) if name else page
        target = next((each for each in (path, f"{path}.md") if each in ours), "")
        if not target and path.startswith(DOCS):
            return link[0]  # One of upstream's pages.
        if target not in exported:
            return "" if link[0].startswith("!") else label
        if not target.startswith(DOCS):
            return f"[{label}]({ON_GITHUB}{target})"
        if not is_page(target):
            return link[0]
        slugs = [
            "#" + re.sub(r"[^\w -]", "", each[1].lower()).replace(" ", "-") for each in headings(exported[target])
        ]
        address = name.removesuffix(".md") + (anchor if anchor in slugs else "")
        return f"[{label}]({address})" if address else label

    return LINK.sub(mend, text)


def add_autodoc(text: str, names: list[str]) -> str:
    return text.rstrip() + "\n" + "".join(f"\n## {name.rpartition('.')[2]}\n\n[[autodoc]] {name}\n" for name in names)


def add_to_toctree(toctree: str, titles: Mapping[str, str]) -> str:
    """Lists the pages last in the table of contents' "Training" part."""
    end = re.search(r"^  title: Training$", toctree, re.MULTILINE)
    if end is None:
        raise ExportError(f'{TOCTREE} has no part titled "Training" any more. Update `add_to_toctree` in {__file__}.')
    entries = ""
    for page, title in titles.items():
        scalar = title if re.fullmatch(r"\w[\w ,.'()-]*", title) else "'" + title.replace("'", "''") + "'"
        entries += f"  - local: {page.removeprefix(DOCS).removesuffix('.md')}\n    title: {scalar}\n"
    return toctree[: end.start()] + entries + toctree[end.start() :]
