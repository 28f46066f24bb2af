"""GPT's objective: a decoder predicts each token from those before it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...tokenization_utils_base import PreTrainedTokenizerBase
from .base import Objective
from .blanks import generate_greedily
from .frame import Frame
from .prefix_lm import prompt_of, show_continuation


_SHOWN_TOKENS, _LONGEST_PROMPT = 16, 128


class CausalLM(Objective):
    """A row starts with BOS if the tokenizer starts a text so. The labels are its ids, which the model shifts."""

    name = "causal language modelling"

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(tokenizer)
        self.frame = Frame(Frame.of(tokenizer).head, [])

    def lengths(self, input_length: int) -> tuple[int, int]:
        return self.frame.room(input_length, least=2), input_length

    def corrupt(self, rows: np.ndarray, generator: np.random.Generator) -> dict[str, Any]:
        inputs = self.frame.around(rows)
        labels = inputs.copy()
        labels[:, : len(self.frame.head) or 1] = -100
        return {"input_ids": inputs, "labels": labels}

    def is_text(self, labels: torch.Tensor) -> torch.Tensor:
        return labels >= 0

    def summary(self, input_length: int) -> str:
        start = (
            f"Each becomes {input_length} tokens, {self.frame.spelled(self.tokenizer)}. " if self.frame.head else ""
        )
        return f"{start}Every token is predicted from those before it."

    def uses(self) -> dict[str, str]:
        return {"The cat sat on": "The model continues the text."}

    def show(self, model: Any, rows: np.ndarray) -> str:
        lines = ["Held-out text, with [the model's continuation | the real one]:"]
        for row in rows.tolist():
            cut = min(len(row) * 3 // 4, _LONGEST_PROMPT)
            guess = generate_greedily(model, [*self.frame.head, *row[:cut]], min(_SHOWN_TOKENS, len(row) - cut))
            lines.append(show_continuation(self.tokenizer, row[:cut], guess, row[cut:]))
        return "\n  ".join(lines)

    def fill(self, model: Any, parts: Sequence[str], max_new_tokens: int | None) -> str:
        tokenizer: Any = self.tokenizer
        prompt = prompt_of(parts)
        # Without a prompt it starts a document, as it does after another's end.
        ids = [*self.frame.head, *tokenizer.encode(prompt, add_special_tokens=False)] or [tokenizer.eos_token_id]
        guess = generate_greedily(model, ids, max_new_tokens or 20)
        before, after = (tokenizer.decode(each, skip_special_tokens=True) for each in (ids, ids + guess))
        text = after[len(before) :]
        return f"{prompt}{' ' * text.startswith(' ')}[{text.lstrip(' ')}]"
