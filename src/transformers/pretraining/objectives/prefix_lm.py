"""T5's prefix language modelling: the encoder reads the start of a row, and the decoder writes the rest."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...data.denoising.collator_t5 import to_rows
from .base import Objective
from .blanks import generate_greedily


_SHOWN_TOKENS = 16


def prefix_lengths(length: int, density: float) -> range:
    """The equally likely lengths of the part of a row that is kept, for labels that are `density` of it on average."""
    return range(max(1, round((1 - 2 * density) * (length - 1))), length)


def show_continuation(tokenizer: Any, kept: Sequence[int], guess: Sequence[int], hidden: Sequence[int]) -> str:
    parts = (kept[-_SHOWN_TOKENS:], guess[:_SHOWN_TOKENS], hidden[:_SHOWN_TOKENS])
    texts = [tokenizer.decode(ids, skip_special_tokens=True).strip().replace("\n", "\\n") for ids in parts]
    return "... {} [{} | {}]".format(*texts)


def prompt_of(parts: Sequence[str]) -> str:
    if len(parts) > 2 or "".join(parts[1:]).strip():
        raise ValueError("This model only continues a text. Leave out the blanks, or end with one.")
    return parts[0].rstrip(" ")


class PrefixLM(Objective):
    """Cuts each row at a uniformly random place. Both parts end in EOS, and there is no sentinel."""

    name = "prefix language modelling"

    def lengths(self, input_length: int) -> tuple[int, int]:
        # Each part has at least one of the row's tokens, which leaves the other a place for EOS.
        return input_length, input_length

    def corrupt(self, rows: np.ndarray, generator: np.random.Generator) -> dict[str, Any]:
        count, length = rows.shape
        choices = prefix_lengths(length, 0.5)
        cuts: Any = generator.integers(choices.start, choices.stop, count)
        eos: Any = [self.tokenizer.eos_token_id]
        inputs = np.concatenate([part for row, cut in zip(rows, cuts) for part in (row[:cut], eos)])
        labels = np.concatenate([part for row, cut in zip(rows, cuts) for part in (row[cut:], eos)])
        return {
            "input_ids": to_rows(inputs, cuts + 1, self.tokenizer.pad_token_id),
            "attention_mask": to_rows(np.ones_like(inputs), cuts + 1, 0),
            "labels": to_rows(labels, length - cuts + 1, -100),
        }

    def is_text(self, labels: torch.Tensor) -> torch.Tensor:
        return labels >= 0

    def summary(self, input_length: int) -> str:
        return "Each is cut at a random place: the start is the input, and the rest is the label."

    def uses(self) -> dict[str, str]:
        return {"The cat sat on": "The model continues the text."}

    def show(self, model: Any, rows: np.ndarray) -> str:
        lines = ["Held-out text, with [the model's continuation | the real one]:"]
        for row in rows.tolist():
            cut = len(row) * 3 // 4
            guess = generate_greedily(
                model, [*row[:cut], self.tokenizer.eos_token_id], min(_SHOWN_TOKENS, len(row) - cut)
            )
            lines.append(show_continuation(self.tokenizer, row[:cut], guess, row[cut:]))
        return "\n  ".join(lines)

    def fill(self, model: Any, parts: Sequence[str], max_new_tokens: int | None) -> str:
        ids = self.tokenizer.encode(prompt_of(parts), add_special_tokens=False)
        guess = generate_greedily(model, [*ids, self.tokenizer.eos_token_id], max_new_tokens or 20)
        return f"{parts[0].rstrip(' ')} [{str(self.tokenizer.decode(guess, skip_special_tokens=True)).lstrip(' ')}]"
