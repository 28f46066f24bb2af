"""The special tokens that a tokenizer puts around a text. A row gets them too, as it will in fine-tuning."""

from typing import Any, NamedTuple

import numpy as np


class Frame(NamedTuple):
    head: list[int]
    tail: list[int]

    @classmethod
    def of(cls, tokenizer: Any) -> "Frame":
        ids, text = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
        start = next(place for place in range(len(ids) + 1) if ids[place : place + len(text)] == text)
        return cls(ids[:start], ids[start + len(text) :])

    def room(self, length: int, least: int = 1) -> int:
        """The tokens of text in a row of `length`."""
        if length < least + (taken := len(self.head) + len(self.tail)):
            raise ValueError(
                f"With this tokenizer's special tokens, --max_seq_length must be at least {least + taken}."
            )
        return length - taken

    def around(self, rows: np.ndarray) -> np.ndarray:
        head, tail = (np.tile(np.array(ids, dtype=np.int64), (len(rows), 1)) for ids in self)
        return np.hstack([head, rows, tail])

    def around_masks(self, tokenizer: Any, parts: Any) -> list[int]:
        """The ids of a text whose `parts` have a mask between them."""
        if len(parts) == 1:
            raise ValueError(f'The text has no blank. Mark each as in "The {tokenizer.mask_token} sat on the mat."')
        ids = []
        for part in parts[:-1]:
            # A word's token starts with the space before it, so that space is part of what a blank hides.
            ids += [*tokenizer.encode(part.rstrip(" "), add_special_tokens=False), tokenizer.mask_token_id]
        return [*self.head, *ids, *tokenizer.encode(parts[-1], add_special_tokens=False), *self.tail]

    def spelled(self, tokenizer: Any) -> str:
        head, tail = (tokenizer.convert_ids_to_tokens(ids) for ids in self)
        return f"`{' '.join([*head, '...', *tail])}`"
