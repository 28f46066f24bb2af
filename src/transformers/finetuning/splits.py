"""The rows of a task's splits, as they are before they become tokens."""

import random
from collections import Counter
from typing import Any

from ..data.corpus.transforms import Transform, transform_documents
from ..pretraining.console import say
from ..pretraining.settings.flags import Flags, part_of
from .arguments import SPLITS, TaskArguments
from .metrics import plain
from .rows import Row, read_rows


_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 1000


def _sample(rows: list[Row], most: int | None) -> list[Row]:
    """The same for every seed and model, and in their order."""
    chosen = random.Random(0).sample(range(len(rows)), min(most or len(rows), len(rows)))
    return [rows[index] for index in sorted(chosen)]


def _hold_out(rows: list[Row]) -> tuple[list[Row], list[Row]]:
    """Rows with one input stay together."""
    inputs = sorted({plain(row.input) for row in rows})
    if len(inputs) < 2:
        raise ValueError("There are too few training rows to hold any out. Add rows, or pass --validation_file.")
    held = {*random.Random(0).sample(inputs, min(max(round(_HELD_OUT_SHARE * len(inputs)), 1), _MOST_HELD_OUT))}
    return [row for row in rows if plain(row.input) not in held], [row for row in rows if plain(row.input) in held]


def load_splits(flags: Flags, tables: dict[str, Any]) -> tuple[dict[str, list[Row]], Counter[str]]:
    """The rows to use of each split that there is, and how many were empty."""
    args, splits, counts = part_of(flags, TaskArguments), {}, Counter[str]()
    if args.input_column == args.target_column:
        raise ValueError("--input_column and --target_column name the same column. Name two.")
    for split in SPLITS:
        if flags.get(f"{split}_file") or tables[split] is not None:
            rows = read_rows(split, flags, tables[split])
            splits[split] = [row for row in rows if all(row)]
            counts[f"{split}_empty_rows"] = len(rows) - len(splits[split])
            if not splits[split]:
                raise ValueError(
                    f"No {split} row has both an input and a target. Check --{split}_file and the columns."
                )
    if "train" not in splits:
        raise ValueError("Name the labelled rows to train on in --train_file.")
    if "validation" not in splits:
        splits["train"], splits["validation"] = _hold_out(splits["train"])
        say(f"{len(splits['validation']):,} of the training rows are held out for validation.")
    most = dict.fromkeys(SPLITS, args.max_eval_samples) | {"train": args.max_train_samples}
    return {split: _sample(splits[split], most[split]) for split in SPLITS if split in splits}, counts


def transformed(rows: list[Row], transform: Transform) -> list[Row]:
    """Targets too, since the model can write only what it can read."""
    new = {
        text: " ".join(transform_documents([text], transform)) for text in dict.fromkeys(t for r in rows for t in r)
    }
    if lost := [text for text, result in new.items() if not result]:
        raise ValueError(f"The transform leaves nothing of {lost[0][:60]!r}. Remove such rows, or use another.")
    return [Row(new[row.input], new[row.target]) for row in rows]
