"""What pretraining needs to know of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...data.denoising.seeded_collator import SeededCollatorMixin
from ...tokenization_utils_base import PreTrainedTokenizerBase


class Objective(ABC):
    """Turns rows of raw token ids into a task. It keeps no random state: each call is handed a generator."""

    # What the model card calls it.
    name: str
    tokenizer: PreTrainedTokenizerBase

    @abstractmethod
    def lengths(self, input_length: int) -> tuple[int, int]:
        """The raw length that gives inputs of `input_length`, and that of its labels. Raises if it cannot be done."""

    @abstractmethod
    def corrupt(self, rows: Sequence[Any], generator: np.random.Generator) -> dict[str, torch.Tensor]:
        """A batch with `input_ids` and `labels`."""

    @abstractmethod
    def is_text(self, labels: torch.Tensor) -> torch.Tensor:
        """Which of a batch's labels stand for the row's own tokens, rather than for markers or padding."""

    @abstractmethod
    def show(self, model: Any, rows: Sequence[Any]) -> str:
        """A few of `rows`, with what `model` makes of them, for a person to read."""


class ObjectiveCollator(SeededCollatorMixin):
    """Corrupts training batches. [`Trainer`] seeds it for each one, from the batch's place in the run."""

    def __init__(self, objective: Objective) -> None:
        self.objective, self.seed = objective, None

    def __call__(self, rows: Sequence[Any]) -> dict[str, torch.Tensor]:
        return self.objective.corrupt(rows, self.get_generator())
