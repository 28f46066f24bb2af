"""The data collator for pretraining T5."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count, takewhile
from typing import Any

import numpy as np

from ...tokenization_utils_base import PreTrainedTokenizerBase
from ..data_collator import DataCollatorMixin
from .seeded_collator import SeededCollatorMixin
from .spans import check_noise, count_noise, draw_spans, hide_spans, roll_spans


# Pretrained ByT5 models count their sentinels down from the last byte. UTF-8 never uses these, 0xFF to 0xF5.
_BYT5_FIRST_SENTINELS = tuple(range(258, 247, -1))


def find_sentinel_ids(tokenizer: PreTrainedTokenizerBase) -> tuple[int, ...]:
    """The ids that stand for the first masked span, the second and so on. Empty if the tokenizer has none."""
    from ...models.byt5.tokenization_byt5 import ByT5Tokenizer

    vocab = tokenizer.get_vocab()
    # mT5 was trained on the first spelling. Its tokenizer may add the second, at ids that the model never saw.
    spelling = "▁<extra_id_{}>" if "▁<extra_id_0>" in vocab else "<extra_id_{}>"
    named = tuple(vocab[name] for name in takewhile(vocab.__contains__, map(spelling.format, count())))
    return _BYT5_FIRST_SENTINELS + named if isinstance(tokenizer, ByT5Tokenizer) else named


def raw_tokens(example: Any) -> np.ndarray:
    fields = example if isinstance(example, (dict, Mapping)) else {"input_ids": example}
    if "input_ids" not in fields:
        raise ValueError(f"Each example needs `input_ids`, but one has only {list(fields)}. Tokenize the text first.")
    row = np.asarray(fields["input_ids"])
    if row.ndim != 1 or (row.size and row.dtype.kind not in "iu"):
        raise ValueError(f"Each example must be one row of token ids, but one is {row.dtype} of shape {row.shape}.")
    return row[np.asarray(fields["attention_mask"], dtype=bool)] if "attention_mask" in fields else row


def to_rows(flat: np.ndarray, lengths: np.ndarray, padding: int) -> np.ndarray:
    width = lengths.max()
    if lengths.min() == width:
        return flat.reshape(-1, width)
    rows = np.full((len(lengths), width), padding, dtype=flat.dtype)
    rows[np.arange(width) < lengths[:, None]] = flat
    return rows


@dataclass
class DataCollatorForT5MLM(SeededCollatorMixin, DataCollatorMixin):
    """
    Data collator for T5's span corruption. It replaces random spans of each row with sentinels, and makes labels in
    which each sentinel is followed by the span that it hides. Both end in EOS.

    An example is a row of raw token ids, or a mapping with one as `input_ids` (and optionally an `attention_mask`,
    whose padding is dropped). Rows may differ in length. The batch holds `input_ids` and `labels`, and also an
    `attention_mask` if the rows are ragged; labels are then padded with -100.
    [`compute_input_and_target_lengths`] gives the raw length for a wanted input length.

    Args:
        tokenizer ([`PreTrainedTokenizerBase`]):
            Supplies the sentinels, EOS and padding.
        noise_density (`float`, *optional*, defaults to 0.15):
            The share of each row to mask.
        mean_noise_span_length (`float`, *optional*, defaults to 3.0):
            The mean number of tokens in a masked span.
        random_roll (`bool`, *optional*, defaults to `False`):
            Whether to rotate each mask by a random offset. Without it a row always starts kept and ends masked, so a
            short one only ever loses its tail. A span that wraps around becomes two, which makes that row's inputs
            and labels one token longer.
        sentinel_ids (`Sequence[int]`, *optional*):
            The ids for the first span, the second and so on. By default, those that T5, mT5, umT5 or ByT5 use.
        seed (`int`, *optional*):
            Seeds a generator of the collator's own. By default, NumPy's global state decides.
        return_tensors (`str`, *optional*, defaults to `"pt"`):
            `"pt"` for PyTorch tensors, `"np"` for NumPy arrays.
    """

    tokenizer: PreTrainedTokenizerBase
    noise_density: float = 0.15
    mean_noise_span_length: float = 3.0
    random_roll: bool = False
    sentinel_ids: Sequence[int] | None = None
    seed: int | None = None
    return_tensors: str = "pt"

    def __post_init__(self) -> None:
        check_noise(self.noise_density, self.mean_noise_span_length)
        if self.sentinel_ids is None:
            self.sentinel_ids = find_sentinel_ids(self.tokenizer)
        self._sentinels = np.asarray(self.sentinel_ids, dtype=np.int64)
        if not len(self._sentinels):
            raise ValueError(
                "The tokenizer has no sentinel tokens (<extra_id_0>, <extra_id_1>, ...). Use a T5 tokenizer, add them "
                "with `tokenizer.add_tokens`, or pass `sentinel_ids`."
            )
        if self.tokenizer.eos_token_id is None or self.tokenizer.pad_token_id is None:
            raise ValueError("Span corruption needs a tokenizer with an `eos_token` and a `pad_token`. Set both.")

    def check_length(self, length: int) -> int:
        """Returns how many sentinels a row of `length` raw tokens can need. Raises a `ValueError` if too few exist."""
        masked, spans = count_noise(length, self.noise_density, self.mean_noise_span_length)
        return self._check_sentinels(np.asarray([length]), masked, spans)

    def _check_sentinels(self, lengths: np.ndarray, masked: np.ndarray, spans: np.ndarray) -> int:
        needed = int(np.max(spans + (self.random_roll & (masked > spans))))
        if needed > len(self._sentinels):
            raise ValueError(
                f"A row of {lengths.max()} raw tokens needs {needed} sentinel tokens, but there are only "
                f"{len(self._sentinels)}. Shorten the rows, raise `mean_noise_span_length`, lower the noise density, "
                "or use a tokenizer with more sentinels (`extra_ids`)."
            )
        return needed

    def numpy_call(self, examples: Sequence[Any]) -> dict[str, np.ndarray]:
        rows = [raw_tokens(example) for example in examples]
        if not rows:
            raise ValueError("Cannot collate a batch without examples.")
        lengths = np.array([len(row) for row in rows])
        masked, spans = count_noise(lengths, self.noise_density, self.mean_noise_span_length)
        self._check_sentinels(lengths, masked, spans)

        generator = self.get_generator()
        starts, stops = draw_spans(lengths, masked, spans, generator)
        if self.random_roll:
            starts, stops = roll_spans(starts, stops, lengths, generator)
        eos = np.array([self.tokenizer.eos_token_id])
        tokens = np.concatenate([part for row in rows for part in (row, eos)], dtype=np.int64, casting="unsafe")
        (inputs, input_lengths), labels = hide_spans(tokens, starts, stops, lengths, self._sentinels)

        batch = {
            "input_ids": to_rows(inputs, input_lengths, self.tokenizer.pad_token_id),
            "labels": to_rows(*labels, -100),
        }
        if self.random_roll or lengths.min() != lengths.max():
            batch["attention_mask"] = (np.arange(input_lengths.max()) < input_lengths[:, None]).astype(np.int64)
        return batch

    def torch_call(self, examples: Sequence[Any]) -> dict[str, Any]:
        import torch

        return {name: torch.from_numpy(array) for name, array in self.numpy_call(examples).items()}
