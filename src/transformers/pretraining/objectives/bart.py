"""BART's denoising: sentences are shuffled and spans masked, and the decoder writes the whole row again."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...data.denoising.collator_bart import DataCollatorForBartDenoisingLM
from ...tokenization_utils_base import PreTrainedTokenizerBase
from .base import Objective
from .blanks import generate_greedily
from .frame import Frame


_SHOWN_TOKENS = 48


def _frame(tokenizer: Any) -> Frame:
    """It has mBART's language code. BOS and EOS are added if the tokenizer leaves them out."""
    head, tail = frame = Frame.of(tokenizer)
    if tokenizer.eos_token_id not in tail:
        tail.append(tokenizer.eos_token_id)
    if not head and len(tail) == 1 and tokenizer.bos_token_id is not None:
        head.append(tokenizer.bos_token_id)
    return frame


class BartDenoising(Objective):
    """The noise of [`DataCollatorForBartDenoisingLM`]. Most labels can be copied, so it has no bits per byte."""

    name = "BART's denoising"
    # Whether each row comes with its language's code before it, to take the place of the tokenizer's.
    reads_codes = False

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        mlm_probability: float = 0.3,
        poisson_lambda: float = 3.0,
        permute_sentence_ratio: float = 1.0,
    ) -> None:
        super().__init__(tokenizer)
        if not mlm_probability and not permute_sentence_ratio:
            raise ValueError(
                "With --mlm_probability and --permute_sentence_ratio both 0, there is no noise. Raise one."
            )
        self.collator = DataCollatorForBartDenoisingLM(
            tokenizer, mlm_probability, poisson_lambda, permute_sentence_ratio
        )
        self.frame = _frame(tokenizer)

    def lengths(self, input_length: int) -> tuple[int, int]:
        return self.frame.room(input_length), input_length

    def corrupt(self, rows: np.ndarray, generator: np.random.Generator) -> dict[str, Any]:
        framed: Any = self.frame.around(rows[:, 1:] if self.reads_codes else rows)
        if self.reads_codes:
            head, tail = self.frame
            code: Any = self.tokenizer.convert_tokens_to_ids(self.tokenizer.src_lang)
            framed[:, head.index(code) if code in head else tail.index(code) - len(tail)] = rows[:, 0]
        collator = copy.copy(self.collator)
        collator.generator, collator.max_length = generator, framed.shape[1]
        return collator.numpy_call(framed)

    def summary(self, input_length: int) -> str:
        frame = self.frame.spelled(self.tokenizer)
        return f"Each becomes {input_length} label tokens, {frame}, and a shorter, noisy input."

    def uses(self) -> dict[str, str]:
        return {
            f"The {self.tokenizer.mask_token} on the mat.": "The model writes the text again, with the blanks filled."
        }

    def show(self, model: Any, rows: np.ndarray) -> str:
        lines = ["Held-out text, shuffled and masked, and what the model makes of it:"]
        for row in rows[:2, :_SHOWN_TOKENS]:
            batch = self.corrupt(row[None], np.random.default_rng(0))
            inputs, labels = batch["input_ids"][0].tolist(), batch["labels"][0].tolist()
            shown = {"input": inputs, "guess": generate_greedily(model, inputs, len(labels)), "label": labels}
            lines += [f"{name}: {self.tokenizer.decode(ids)}".replace("\n", "\\n") for name, ids in shown.items()]
        return "\n  ".join(lines)

    def fill(self, model: Any, parts: Sequence[str], max_new_tokens: int | None) -> str:
        tokenizer: Any = self.tokenizer
        inputs = self.frame.around_masks(tokenizer, parts)
        guess = generate_greedily(model, inputs, max_new_tokens or len(inputs) + 20 * (len(parts) - 1))
        return tokenizer.decode(guess, skip_special_tokens=True)
