"""Drafts the description of a pull request."""

from collections.abc import Sequence
from pathlib import Path

from composer.patches import Patch, pinned_version

from . import pages
from .layout import patch_tests


THREAD = "https://github.com/huggingface/transformers/issues/"
NO_THREAD = "None is known. Open an issue with the code above first, and wait for a maintainer's answer."
DISCLOSURE = """\
An AI model wrote this code, its tests and this description. Upstream refuses pull requests that no person has reviewed,
so open this one only once you can tick each box.

- [ ] I have read and understood every line, and have run the tests.
- [ ] A maintainer has triaged the issue that this follows."""


def _measurements(patch: Patch, root: Path) -> str:
    texts = [(root / path).read_text("utf-8") for path in filter(pages.is_page, patch.files)]
    moved = "\n\n".join(filter(None, (pages.split_page(text)[1] for text in texts)))
    # A description has no relative links, and its own headings come first.
    moved = pages.LINK.sub(lambda link: link[0] if link[1] is None else link[1], moved)
    moved = pages.HEADING.sub(lambda heading: f"### {heading[1]}" if heading[1] else heading[0], moved)
    return moved and f"{moved}\n\nThe scripts under `benchmark/` are not in this branch; attach them."


def describe(patches: Sequence[Patch], root: Path) -> str:
    """The description, in Markdown, of the last of `patches`, which needs the others."""
    *needed, patch = patches
    is_fix = patch.kind == "fix"
    requires = sorted({name for each in patches for name in each.requires})
    outcome = f"This raises on transformers {pinned_version(root)}, and runs on this branch.\n\n" if is_fix else ""
    tests = " ".join(patch_tests(patch, root))
    threads = "\n".join(f"- {THREAD}{number}" for number in patch.threads)
    sections = {
        "The fault" if is_fix else "What this adds": patch.why,
        "Reproducer" if is_fix else "Usage": f"{outcome}```python\n{patch.reproducer.strip()}\n```",
        "Public threads": threads or NO_THREAD,
        "Existing tests that it changes": "\n".join(
            f"- `{each['test']}`: {each['reason']}" for each in patch.contradicts
        ),
        "Earlier commits that it needs": "\n".join(f"- {each.title}" for each in needed),
        "Packages that the branch imports": "\n".join(f"- `{name}`" for name in requires),
        "Tests": tests and f"```bash\npython -m pytest {tests}\n```",
        "Measurements": _measurements(patch, root),
        "AI assistance": DISCLOSURE,
        "Known odds (remove before posting)": patch.odds,
    }
    body = "".join(f"\n## {title}\n\n{text.strip()}\n" for title, text in sections.items() if text)
    return f"# {patch.title}\n{body}"
