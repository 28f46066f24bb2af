"""Writes the manual's reference of pretraining flags from their help strings."""

import re
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from transformers.pretraining.settings.flags import GROUPS


PAGE = Path(__file__).parents[1] / "docs/source/en/pretraining_flags.md"
# By dataclass. Upstream's `TrainingArguments` is linked to, and never quoted.
TITLES = {
    "ModelArguments": "Model and tokenizer",
    "CorpusArguments": "Data",
    "ObjectiveArguments": "Objective",
    "RunArguments": "Training",
    "FlaxArguments": "From the Flax scripts",
}
INTRODUCTION = f"""\
# Pretraining flags

<!-- To change this page, edit the flags' help strings and run `python utils/{Path(__file__).name}`. -->

`transformers pretrain` takes these flags, and all of
[`TrainingArguments`](https://huggingface.co/docs/transformers/main_classes/trainer#transformers.TrainingArguments), such as
`--max_steps` and `--learning_rate`. A first argument that ends in `.json` or `.yaml` is a file of flags, and later flags
override it. Turn a switch off with `false`.
"""


def choices(hint: Any) -> list[str]:
    if get_origin(hint) is Literal:
        return list(get_args(hint))
    return [choice for part in get_args(hint) for choice in choices(part)]


def entry(flag: Field[Any], hint: Any) -> str:
    name = f"--{flag.name} {'|'.join(choices(hint))}".strip()
    # Markdown would turn a bare flag's dashes into one, and `_` or `[` into markup.
    parts = re.split(r"(`[^`]*`)", flag.metadata["help"])
    parts[::2] = [re.sub(r"--\w+|'\[.*\d'|\b[a-z]+_\w+", r"`\g<0>`", part) for part in parts[::2]]
    value = f"{flag.default:g}" if isinstance(flag.default, float) else str(flag.default).lower()
    default = f" (default `{value}`)" if flag.default else ""
    return f"- `{name}`{default}: {''.join(parts)}\n"


def render() -> str:
    sections = [INTRODUCTION]
    for group in GROUPS:
        if group.__name__ != "TrainingArguments":
            hints = get_type_hints(group)
            entries = "".join(entry(flag, hints[flag.name]) for flag in fields(group) if flag.init)
            sections.append(f"## {TITLES[group.__name__]}\n\n{entries}")
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
