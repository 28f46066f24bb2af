"""A task as one model sees it: its splits, their tokens, and what is amiss with them."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..configuration_utils import PreTrainedConfig
from ..data.corpus.transforms import Transform, transform_documents
from ..pretraining.console import say, warn
from ..pretraining.model.config import most_positions
from ..pretraining.objectives.ul2 import Denoiser
from ..pretraining.settings.flags import Flags, part_of
from .arguments import SPLITS, TaskArguments
from .metrics import Metric, plain
from .rows import Row, read_rows


_LENGTH = 512
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 1000
_MOST_CLASSES = 1000
_MOST_UNWRITABLE = 0.1
# What is counted in each split, as the end of a sentence.
FLAWS = {
    "empty": "lack an input or a target, and are left out. If no answer is an answer, write a word for it.",
    "cut_input": "have their input cut. --max_seq_length sets the limit.",
    "cut_target": "have a target that is too long to be written whole. --max_target_length sets the limit.",
    "unspellable_input": "have characters in their input that the tokenizer lacks.",
    "unspellable_target": "have a target that the tokenizer cannot write.",
    "shared": "have an input that an earlier split has too, which flatters the score. Remove them from one.",
}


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


def has_classes(rows: list[Row], metric: Metric) -> bool:
    return metric.name == "macro_f1" or len({row.target for row in rows}) <= min(len(rows) / 2, _MOST_CLASSES)


def default_prefix(plan: Flags, is_classification: bool) -> str:
    """A UL2 run's first for classes, and else the one under which it learned to continue a text."""
    denoisers = [Denoiser.parse(text) for text in plan.get("denoisers") or ()]
    fitting = [each for each in denoisers if each.span is None and not is_classification] + denoisers
    return plan.get("prefix", fitting[0].prefix if fitting else "")


def length_limit(flags: Flags, name: str, config: PreTrainedConfig, side: str) -> int:
    most = most_positions(config, side)
    if flags.get(name, 0) > most:
        raise ValueError(f"The model's {side} takes at most {most:,} tokens. Lower --{name}, or leave it out.")
    return flags.get(name) or int(min(_LENGTH, most))


@dataclass
class Task:
    """
    Attributes:
        splits (`dict`): The rows, after any transform.
        prefix (`str`): What stands before each input.
        input_limit, target_limit (`int`): In tokens.
    """

    splits: dict[str, list[Row]]
    metric: Metric
    tokenizer: Any
    prefix: str
    input_limit: int
    target_limit: int

    def _ids(self, texts: Sequence[str], limit: int | None = None, are_targets: bool = False) -> list[list[int]]:
        given = {"text_target" if are_targets else "text": list(texts)}
        # Not every tokenizer ends a text, and a model has to learn where to stop.
        end = [self.tokenizer.eos_token_id] if are_targets and not self._is_ended else []
        cut = {"truncation": True, "max_length": limit - len(end)} if limit else {"verbose": False}
        return [ids + end for ids in self.tokenizer(**given, **cut)["input_ids"]]

    @cached_property
    def _frame(self) -> list[int]:
        return self.tokenizer(text_target="")["input_ids"]

    @property
    def _is_ended(self) -> bool:
        return self.tokenizer.eos_token_id in self._frame

    def _inputs(self, split: str) -> list[str]:
        return [f"{self.prefix} {row.input}" if self.prefix else row.input for row in self.splits[split]]

    def targets(self, split: str) -> list[str]:
        return [row.target for row in self.splits[split]]

    @cached_property
    def examples(self) -> dict[str, list[dict[str, list[int]]]]:
        """Each split's tokens. The test rows have no labels."""
        examples = {
            s: [{"input_ids": ids} for ids in self._ids(self._inputs(s), self.input_limit)] for s in self.splits
        }
        for split in ("train", "validation"):
            for example, ids in zip(examples[split], self._ids(self.targets(split), self.target_limit, True)):
                example["labels"] = ids
        return examples

    @cached_property
    def answer_limit(self) -> int:
        """The most tokens to generate: twice the longest target, for a model that never stops."""
        rows = self.examples["train"] + self.examples["validation"]
        return min(2 * max(len(row["labels"]) for row in rows), self.target_limit)

    @cached_property
    def _hidden(self) -> set[int]:
        """The special tokens, except those that the targets use as text."""
        tokenizer = self.tokenizer
        special = {each for each, token in tokenizer.added_tokens_decoder.items() if token.special}
        used = {each for row in self.examples["train"] for each in row["labels"]}
        always = {*self._frame, tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id, -100}
        return (special | {*tokenizer.all_special_ids}) - used | always

    def decode(self, rows: Sequence[Sequence[int]]) -> list[str]:
        # A model may have more embeddings than its tokenizer has tokens.
        size = len(self.tokenizer)
        kept = [[each for each in ids if each not in self._hidden and each < size] for ids in rows]
        return [self.tokenizer.decode(ids, clean_up_tokenization_spaces=False).strip() for ids in kept]

    def count_flaws(self) -> Counter[str]:
        """Refuses a task whose answers the model could never write. The test rows are only counted."""
        counts, earlier, seen = Counter[str](), set[str](), self.metric.seen
        for split, rows in self.splits.items():
            inputs, labels = self._ids(self._inputs(split)), self._ids(self.targets(split), are_targets=True)
            written = zip(self.targets(split), self.decode(labels), labels)
            lost = [
                (target, text)
                for target, text, ids in written
                if seen(target) != seen(text) or (self.tokenizer.unk_token_id in ids and not seen(text))
            ]
            found = {
                "cut_input": sum(len(ids) > self.input_limit for ids in inputs),
                "cut_target": sum(len(ids) > self.answer_limit for ids in labels),
                "unspellable_input": sum(self._lacks_a_character(ids) for ids in inputs),
                "unspellable_target": len(lost),
                "shared": sum(plain(row.input) in earlier for row in rows),
            }
            counts.update({f"{split}_rows": len(rows)} | {f"{split}_{flaw}_rows": n for flaw, n in found.items()})
            earlier |= {plain(row.input) for row in rows}
            if split == "train":
                self._require_writable(lost, found["cut_target"])
        return counts

    def _lacks_a_character(self, ids: list[int]) -> bool:
        unknown = self.tokenizer.unk_token_id
        return unknown in ids and unknown not in self._frame

    def _require_writable(self, lost: list[tuple[str, str]], cut: int) -> None:
        rows = self.splits["train"]
        most = 0 if has_classes(rows, self.metric) else _MOST_UNWRITABLE * len(rows)
        if len(lost) > most:
            shown = ", ".join(f"{target[:60]!r} as {text[:60]!r}" for target, text in list(dict(lost).items())[:5])
            raise ValueError(
                f"The model could never write {len(lost):,} of the {len(rows):,} training targets. Its tokenizer gives "
                f"back {shown}. Reword them, change them with --transform (builtins:str.lower makes all text lower "
                "case), or use a model whose tokenizer has these characters, as --lossless_tokenizer pretrains one."
            )
        # An overlap still scores the start of a long text.
        if cut > most and (not most or self.metric.name == "exact_match"):
            raise ValueError(
                f"The model could never write {cut:,} of the {len(rows):,} training targets, which have more than "
                f"{self.target_limit:,} tokens. Raise --max_target_length, or shorten them."
            )


def report_flaws(counts: Counter[str]) -> None:
    say("Rows: " + ", ".join(f"{counts[f'{split}_rows']:,} {split}" for split in SPLITS))
    for flaw, meaning in FLAWS.items():
        if found := [f"{count:,} {split}" for split in SPLITS if (count := counts[f"{split}_{flaw}_rows"])]:
            warn(f"{' and '.join(found)} row(s) {meaning}")
