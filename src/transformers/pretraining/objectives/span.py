"""T5's objective."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...data.denoising.collator_t5 import DataCollatorForT5MLM
from ...data.denoising.spans import compute_input_and_target_lengths
from .base import Objective, make_arrays
from .blanks import fill_blanks, fill_parts


class _ByRow:
    """A generator for `draw_spans` that gives each of some equally long rows the numbers of its own generator."""

    def __init__(self, generators: list[np.random.Generator]) -> None:
        self.generators = generators

    def random(self, shape: tuple[int, int]) -> np.ndarray:
        """There is a column for the kept runs of each row, and then one for the masked runs of each."""
        return np.stack([each.random((shape[0], 2)) for each in self.generators], -1).reshape(shape)


class SpanCorruption(Objective):
    """Hides spans of the text behind sentinels, as `collator` does."""

    name = "span corruption"
    # Its inputs have one length anyway.
    pairs_noise = False

    def __init__(self, collator: DataCollatorForT5MLM) -> None:
        super().__init__(collator.tokenizer)
        self.collator = collator

    def lengths(self, input_length: int) -> tuple[int, int]:
        noise = self.collator.noise_density, self.collator.mean_noise_span_length
        raw, labels = compute_input_and_target_lengths(input_length, *noise)
        self.collator.check_length(raw)
        return raw, labels

    def _with(self, generator: np.random.Generator) -> DataCollatorForT5MLM:
        collator = copy.copy(self.collator)
        collator.generator = generator
        return collator

    def corrupt(self, rows: np.ndarray, generator: np.random.Generator) -> dict[str, Any]:
        return self._with(generator).numpy_call(list(rows))

    def _corrupt_each(
        self, rows: list[np.ndarray], generators: list[np.random.Generator]
    ) -> list[dict[str, np.ndarray]]:
        if self.collator.random_roll or type(self).corrupt is not SpanCorruption.corrupt:
            return super()._corrupt_each(rows, generators)
        # The same examples as one by one, in a fraction of the time.
        by_row: Any = _ByRow(generators)
        batch = make_arrays(self, np.array(rows, np.int64), by_row)
        return [{name: each[index, None] for name, each in batch.items()} for index in range(len(rows))]

    def is_text(self, labels: torch.Tensor) -> torch.Tensor:
        # A sentinel may be a byte of text too, so only the one that is due next in its row is taken for a sentinel.
        sentinels = labels.new_tensor([*(self.collator.sentinel_ids or ()), -1])
        is_text, seen = labels >= 0, torch.zeros_like(labels[:, 0])
        for tokens, column in zip(labels.T, is_text.T):
            is_sentinel = tokens == sentinels[seen]
            column &= ~is_sentinel
            seen += is_sentinel
        return is_text

    def count_blanks(self, labels: torch.Tensor, is_right: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        is_sentinel = ((labels >= 0) & ~self.is_text(labels)).long()
        # The token that ends a blank is part of the guess. The first sentinel ends none.
        blank = is_sentinel.cumsum(1) - is_sentinel
        errors = torch.zeros_like(labels).scatter_add(1, blank, ((labels >= 0) & ~is_right).long())
        count = is_sentinel.sum(1)
        return count - (errors[:, 1:] > 0).sum(1), count

    def summary(self, input_length: int) -> str:
        return f"Each becomes {input_length} input and {self.lengths(input_length)[1]} label tokens."

    def uses(self) -> dict[str, str]:
        return {"The <extra_id_0> sat on the mat.": "The model writes each sentinel, and then what it hides."}

    def fill(self, model: Any, parts: Sequence[str], max_new_tokens: int | None) -> str:
        return fill_parts(model, self.collator, parts, max_new_tokens)

    def show(self, model: Any, rows: np.ndarray) -> str:
        examples = fill_blanks(model, self._with(np.random.default_rng(0)), list(rows))
        return "\n  ".join(["Held-out text, with [the model's guess | the hidden text]:", *examples])
