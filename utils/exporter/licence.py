"""Puts upstream's licence header on new files."""

import textwrap
from datetime import date
from pathlib import Path


LICENSE = Path(__file__).resolve().parents[2] / "LICENSE"


def _notice() -> str:
    # The licence's own appendix gives the wording.
    terms = LICENSE.read_text("utf-8").rpartition("Copyright [yyyy] [name of copyright owner]\n")[2]
    return f"Copyright {date.today().year} The HuggingFace Team. All rights reserved.\n{textwrap.dedent(terms)}"


def with_header(path: str, text: str) -> str:
    if path.endswith(".md"):
        return f"<!--{_notice()}-->\n\n{text}"
    if not text:
        return text
    first, _, rest = text.partition("\n")
    shebang, code = (f"{first}\n", rest.lstrip("\n")) if first.startswith("#!") else ("", text)
    comment = "".join(f"# {line}".rstrip() + "\n" for line in _notice().splitlines())
    return shebang + comment + ("" if code.startswith('"""') else "\n") + code
