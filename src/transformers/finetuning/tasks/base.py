"""What every kind of task has: its rows as tokens, and what is amiss with them."""

from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass
from typing import Any, ClassVar

from ...configuration_utils import PreTrainedConfig
from ...data.data_collator import DataCollatorWithPadding
from ...pretraining.console import say, warn
from ...pretraining.families import family_of_config
from ...pretraining.settings.flags import Flags
from ...trainer_seq2seq import Seq2SeqTrainer
from ..arguments import SPLITS
from ..metrics import Metric, plain
from ..rows import Row


Example = dict[str, Any]

_MOST_CLASSES = 1000
# What is counted in each split, as the end of a sentence.
FLAWS = {
    "empty": "lack an input or a target, and are left out. If no answer is an answer, write a word for it.",
    "cut_input": "have their input cut. --max_seq_length sets the limit.",
    "cut_target": "have a target that is too long to be written whole. --max_target_length sets the limit.",
    "unspellable_input": "have characters in their input that the tokenizer lacks.",
    "unspellable_target": "have a target that the tokenizer cannot write.",
    "new_class": "have a class that no training row has, so the model cannot choose it.",
    "shared": "have an input that an earlier split has too, which flatters the score. Remove them from one.",
}


def has_classes(rows: list[Row], metric: Metric) -> bool:
    return metric.name == "macro_f1" or len({row.target for row in rows}) <= min(len(rows) / 2, _MOST_CLASSES)


@dataclass
class Task(ABC):
    """
    Attributes:
        splits (`dict`): The rows, after any transform.
        prefix (`str`): What stands before each input.
        flags (`dict`): The run's.
        config (`PreTrainedConfig`): That of the model to start from.
    """

    splits: dict[str, list[Row]]
    metric: Metric
    tokenizer: Any
    prefix: str
    flags: Flags
    config: PreTrainedConfig

    # What loads the result, the Trainer that predicts for it, and the flags that it cannot follow.
    auto_class: ClassVar[str]
    trainer_class: ClassVar[type] = Seq2SeqTrainer
    idle_flags: ClassVar[tuple[str, ...]] = ()
    classifies: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if idle := [name for name in self.idle_flags if name in self.flags]:
            raise ValueError(f"--{idle[0]} does not apply to a model of {self.auto_class}. Drop it.")

    @property
    @abstractmethod
    def input_limit(self) -> int:
        """In tokens."""

    @property
    @abstractmethod
    def examples(self) -> dict[str, list[Example]]:
        """Each split's tokens. The test rows have no labels."""

    @abstractmethod
    def fit(self, model: Any) -> None:
        """Gives a model that is about to be trained what it needs to answer."""

    @abstractmethod
    def answers(self, predictions: Any) -> list[str]:
        """The texts for what the Trainer has predicted."""

    @abstractmethod
    def usage(self, text: str) -> str:
        """For the card: the lines of Python that print the answer to `text`."""

    @abstractmethod
    def _target_flaws(self, split: str) -> dict[str, int]:
        """Refuses training targets that the model could never give."""

    def model_settings(self) -> dict[str, Any]:
        """What the config needs before the model is built."""
        return {}

    def collator(self, model: Any) -> Any:
        return DataCollatorWithPadding(self.tokenizer)

    @staticmethod
    def size(example: Example) -> int:
        return sum(len(ids) for ids in example.values() if isinstance(ids, list))

    def targets(self, split: str) -> list[str]:
        return [row.target for row in self.splits[split]]

    def _limit(self, name: str, most: float) -> int:
        if self.flags.get(name, 0) > most:
            raise ValueError(f"The model has room for at most {most:,} tokens. Lower --{name}, or leave it out.")
        return self.flags.get(name) or int(min(family_of_config(self.config).length, most))

    def _inputs(self, split: str) -> list[str]:
        return [f"{self.prefix} {row.input}" if self.prefix else row.input for row in self.splits[split]]

    def _input_ids(self, split: str, limit: int | None = None) -> list[list[int]]:
        cut = {"truncation": True, "max_length": limit} if limit else {"verbose": False}
        return self.tokenizer(self._inputs(split), **cut)["input_ids"]

    def count_flaws(self) -> Counter[str]:
        """The test rows are only counted, and decide nothing."""
        counts, earlier, tokenizer = Counter[str](), set[str](), self.tokenizer
        # GPT-2's unknown token is its EOS, and mBART's may stand for a lacking language code.
        unknown = {tokenizer.unk_token_id} - {tokenizer.eos_token_id, *tokenizer.encode("")}
        for split, rows in self.splits.items():
            inputs = self._input_ids(split)
            found = self._target_flaws(split) | {
                "cut_input": sum(len(ids) > self.input_limit for ids in inputs),
                "unspellable_input": sum(not unknown.isdisjoint(ids) for ids in inputs),
                "shared": sum(plain(row.input) in earlier for row in rows),
            }
            counts.update({f"{split}_rows": len(rows)} | {f"{split}_{flaw}_rows": n for flaw, n in found.items()})
            earlier |= {plain(row.input) for row in rows}
        return counts


def report_flaws(counts: Counter[str]) -> None:
    say("Rows: " + ", ".join(f"{counts[f'{split}_rows']:,} {split}" for split in SPLITS))
    for flaw, meaning in FLAWS.items():
        if found := [f"{count:,} {split}" for split in SPLITS if (count := counts[f"{split}_{flaw}_rows"])]:
            warn(f"{' and '.join(found)} row(s) {meaning}")
