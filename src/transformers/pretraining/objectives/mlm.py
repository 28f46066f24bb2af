"""BERT's objective: some tokens are hidden, and an encoder names each in its place."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import regex
import torch

from ...data.corpus.tokenizing import special_token_ids
from ...tokenization_utils_base import PreTrainedTokenizerBase
from .base import Objective
from .frame import Frame


# Of the chosen tokens, these shares become the mask and a random token. The rest stay as they are.
_MASKED, _REPLACED = 0.8, 0.1
_SHOWN_TOKENS = 32
# A piece that is only part of a character decodes to U+FFFD. Each Chinese character is a word.
_IN_WORD = regex.compile(r"(?!\p{Han})[\p{L}\p{M}\p{N}\u200c\u200d\ufffd]")


def _word_edges(tokenizer: Any) -> tuple[np.ndarray, np.ndarray]:
    """For each id, whether its text starts within a word, and whether it ends within one."""
    vocab, before = tokenizer.get_vocab(), tokenizer.tokenize("a")
    starts, ends = np.zeros((2, max(vocab.values()) + 1), dtype=bool)
    # A token's space shows only after another token.
    skipped, special = len(tokenizer.convert_tokens_to_string(before)), special_token_ids(tokenizer)
    for piece, index in vocab.items():
        if index not in special:
            text = tokenizer.convert_tokens_to_string([*before, piece])[skipped:] or "\ufffd"
            starts[index], ends[index] = (bool(_IN_WORD.match(text[place])) for place in (0, -1))
    return starts, ends


class MaskedLM(Objective):
    """Chooses `mlm_probability` of a row's tokens, or of its words, and treats them by BERT's 80/10/10 rule."""

    name = "masked language modelling"

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, mlm_probability: float = 0.15, whole_word_mask: bool = False
    ) -> None:
        super().__init__(tokenizer)
        if not mlm_probability:
            raise ValueError("With --mlm_probability 0, there is nothing to predict. Raise it.")
        self.probability, self.frame = mlm_probability, Frame.of(tokenizer)
        self.word_edges = _word_edges(tokenizer) if whole_word_mask else None
        self.ordinary_ids = np.array(sorted({*tokenizer.get_vocab().values()} - special_token_ids(tokenizer)))
        self.mask_id, self.eos_id, self.sep_id = (getattr(tokenizer, f"{r}_token_id") for r in ("mask", "eos", "sep"))

    def lengths(self, input_length: int) -> tuple[int, int]:
        return self.frame.room(input_length), input_length

    def _units(self, row: np.ndarray) -> np.ndarray:
        """The number of the token, or of the word, at each place."""
        if self.word_edges is None:
            return np.arange(len(row))
        starts, ends = self.word_edges
        return np.cumsum([0, *~(ends[row[:-1]] & starts[row[1:]])])

    def corrupt(self, rows: np.ndarray, generator: np.random.Generator) -> dict[str, Any]:
        # BigBird's tokenizer has both, and its models know only SEP.
        end = self.eos_id if self.sep_id is None else self.sep_id
        rows = np.where(rows == self.eos_id, end, rows)
        inputs, labels = self.frame.around(rows), np.full(rows.shape, -100)
        for row, noisy, label in zip(rows, inputs[:, len(self.frame.head) :], labels):
            units = self._units(row)
            candidates = np.unique(units[row != end] if (row != end).any() else units)
            # Rounded at random, so that the share is right on average, but no row is left without a label.
            count = max(int(self.probability * len(candidates) + generator.random()), 1)
            places = np.flatnonzero(np.isin(units, generator.permutation(candidates)[:count]))
            draws = generator.random(units[-1] + 1)[units[places]]
            others = np.where(
                draws < _MASKED + _REPLACED, generator.choice(self.ordinary_ids, len(places)), row[places]
            )
            noisy[places], label[places] = np.where(draws < _MASKED, self.mask_id, others), row[places]
        return {"input_ids": inputs, "labels": Frame(*([-100] * len(ids) for ids in self.frame)).around(labels)}

    def is_text(self, labels: torch.Tensor) -> torch.Tensor:
        return labels >= 0

    def summary(self, input_length: int) -> str:
        share = f"{100 * self.probability:g}% of its {'tokens' if self.word_edges is None else 'words'}"
        return f"Each becomes {input_length} tokens, {self.frame.spelled(self.tokenizer)}, with {share} to predict."

    def uses(self) -> dict[str, str]:
        return {f"The {self.tokenizer.mask_token} sat on the mat.": "The model names the token under each mask."}

    def _guesses(self, model: Any, ids: Sequence[int], places: Sequence[int]) -> list[str]:
        with torch.no_grad():
            logits = model(input_ids=torch.tensor([ids], device=model.device)).logits[0, places].cpu()
        return [self._text([each]) for each in self.ordinary_ids[logits[:, self.ordinary_ids].argmax(1).tolist()]]

    def _text(self, ids: Any) -> str:
        return str(self.tokenizer.decode(ids)).strip(" ").replace("\n", "\\n")

    def show(self, model: Any, rows: np.ndarray) -> str:
        lines = ["Held-out text, with [the model's guess | the hidden token]:"]
        for inputs, labels in zip(*self.corrupt(rows, np.random.default_rng(0)).values()):
            text = np.where(labels < 0, inputs, labels)[:_SHOWN_TOKENS]
            places = np.flatnonzero(inputs[:_SHOWN_TOKENS] == self.mask_id).tolist()
            start, parts = len(self.frame.head), []
            for place, guess in zip(places, self._guesses(model, inputs.tolist(), places)):
                parts += [self._text(text[start:place]), f"[{guess} | {self._text([text[place]])}]"]
                start = place + 1
            lines.append(" ".join(filter(None, [*parts, self._text(text[start:]), "..."])))
        return "\n  ".join(lines)

    def fill(self, model: Any, parts: Sequence[str], max_new_tokens: int | None) -> str:
        if max_new_tokens:
            raise ValueError("A masked model puts one token into each blank. Drop --max_new_tokens, and add blanks.")
        ids = self.frame.around_masks(self.tokenizer, parts)
        guesses = self._guesses(model, ids, [place for place, each in enumerate(ids) if each == self.mask_id])
        return parts[0] + "".join(f"[{guess}]{part}" for guess, part in zip(guesses, parts[1:], strict=True))
