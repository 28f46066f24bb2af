"""The data collator for pretraining BART."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...tokenization_utils_base import PreTrainedTokenizerBase
from ...utils import logging
from ..data_collator import DataCollatorMixin
from .bart_noise import infill, shuffle_sentences
from .seeded_collator import SeededCollatorMixin
from .sentences import SentenceSplitter


logger = logging.get_logger(__name__)


@dataclass
class DataCollatorForBartDenoisingLM(SeededCollatorMixin, DataCollatorMixin):
    """
    Data collator for BART's denoising. It shuffles the sentences of each example and then replaces random spans with
    one mask token each. The labels are the whole original, and the special tokens at both ends stay in place.

    An example is a text, a row of token ids with its special tokens, or a mapping with a text column or `input_ids`.
    The batch holds `input_ids`, `attention_mask` and `labels`, which are padded with -100. The collator is also a
    transform: with `dataset.set_transform(collator)` it takes and returns columns, as lists.

    Args:
        tokenizer ([`PreTrainedTokenizerBase`]):
            Needs a mask token and a padding token.
        mask_ratio (`float`, *optional*, defaults to 0.3):
            The share of each example's tokens to hide, rounded up.
        poisson_lambda (`float`, *optional*, defaults to 3.5):
            The mean of the Poisson distribution of span lengths. A span of length 0 inserts a mask.
        permute_sentence_ratio (`float`, *optional*, defaults to 1.0):
            The share of each example's sentences that are shuffled, rounded up.
        text_column_name (`str`, *optional*):
            The column to read. By default `input_ids`, else `text`, else the only one that holds a string.
        max_length (`int`, *optional*):
            The most tokens in an input or a label. Longer examples are cut, with one warning. Defaults to the
            tokenizer's `model_max_length`.
        pad_to_max_length (`bool`, *optional*, defaults to `False`):
            Whether to pad to `max_length` instead of the longest row, so that all batches have one shape.
        sentence_end_ids (`Sequence[int]`, *optional*):
            The ids that end a sentence. By default EOS, and full stops, question marks and exclamation marks.
        decoder_start_token_id (`int`, *optional*):
            If given, the batch also holds `decoder_input_ids`. Label smoothing and custom losses need them, because
            [`Trainer`] then keeps the labels from the model.
        seed (`int`, *optional*):
            Seeds a generator of the collator's own. By default, NumPy's global state decides.
        return_tensors (`str`, *optional*, defaults to `"pt"`):
            `"pt"` for PyTorch tensors, `"np"` for NumPy arrays.
    """

    tokenizer: PreTrainedTokenizerBase
    mask_ratio: float = 0.3
    poisson_lambda: float = 3.5
    permute_sentence_ratio: float = 1.0
    text_column_name: str | None = None
    max_length: int | None = None
    pad_to_max_length: bool = False
    sentence_end_ids: Sequence[int] | None = None
    decoder_start_token_id: int | None = None
    seed: int | None = None
    return_tensors: str = "pt"

    def __post_init__(self) -> None:
        for name in ("mask_ratio", "permute_sentence_ratio"):
            if not 0 <= getattr(self, name) <= 1:
                raise ValueError(f"`{name}` must be between 0 and 1, but is {getattr(self, name)}.")
        if not 0 < self.poisson_lambda < np.inf:
            raise ValueError(f"`poisson_lambda` must be a positive number, but is {self.poisson_lambda}.")
        if self.tokenizer.mask_token_id is None or self.tokenizer.pad_token_id is None:
            raise ValueError(
                "BART's denoising needs a tokenizer with a `mask_token` and a `pad_token`. Add them with "
                "`tokenizer.add_special_tokens`."
            )
        if self.max_length is not None and self.max_length <= self.tokenizer.num_special_tokens_to_add():
            raise ValueError(f"`max_length={self.max_length}` leaves no room beside the special tokens. Raise it.")
        if self.pad_to_max_length and self.max_length is None:
            raise ValueError("`pad_to_max_length=True` needs a `max_length`.")
        self._split = SentenceSplitter(self.tokenizer, self.sentence_end_ids)
        self._special_ids = frozenset(self.tokenizer.all_special_ids) - {self.tokenizer.unk_token_id}

    def __call__(self, features: Any, return_tensors: str | None = None) -> dict[str, Any]:
        if not isinstance(features, Mapping):
            return super().__call__(features, return_tensors)
        name = self._pick_column(features)
        names = [name, "attention_mask"] if "attention_mask" in features else [name]
        examples = [dict(zip(names, cells)) for cells in zip(*(features[each] for each in names))]
        return {key: array.tolist() for key, array in self.numpy_call(examples).items()}

    def _pick_column(self, fields: Mapping[str, Any]) -> str:
        """The field to read, of one example or of a batch of columns."""
        for name in [self.text_column_name] if self.text_column_name else ["input_ids", "text"]:
            if name in fields:
                return name
        cells = {name: value[0] if isinstance(value, list) and value else value for name, value in fields.items()}
        texts = [name for name, cell in cells.items() if isinstance(cell, str)]
        if len(texts) == 1 and not self.text_column_name:
            return texts[0]
        raise ValueError(
            f"Cannot tell which of the columns {list(fields)} holds the text (`text_column_name` is "
            f"{self.text_column_name!r}). Name it, and if it is missing here, set `remove_unused_columns=False` in "
            "`TrainingArguments`."
        )

    def _tokenize(self, examples: Sequence[Any]) -> list[np.ndarray]:
        cells = [each[self._pick_column(each)] if isinstance(each, Mapping) else each for each in examples]
        if all(isinstance(cell, str) for cell in cells):
            # A literal "<mask>" or "</s>" in the text is only text.
            texts = [cell.strip() for cell in cells]
            encoded = self.tokenizer(texts, split_special_tokens=True, verbose=False)["input_ids"]
            return [np.array(ids, dtype=np.int64) for ids in encoded]

        rows = []
        for example, cell in zip(examples, cells):
            row = np.asarray(cell)
            if row.ndim != 1 or (row.size and row.dtype.kind not in "iu"):
                odd = next((each for each in cells if each is None), cell)
                raise ValueError(
                    f"The examples must be all texts or all rows of token ids, but one is {odd!r:.60}. Filter it out."
                )
            if isinstance(example, Mapping) and "attention_mask" in example and not self.text_column_name:
                row = row[np.asarray(example["attention_mask"], dtype=bool)]
            elif self.tokenizer.pad_token_id != self.tokenizer.eos_token_id:
                row = row[row != self.tokenizer.pad_token_id]
            rows.append(row.astype(np.int64))
        return rows

    def _corrupt(self, row: np.ndarray, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The input and the label for one row."""
        start, stop = 0, len(row)
        while start < stop and row[start] in self._special_ids:
            start += 1
        while start < stop and row[stop - 1] in self._special_ids:
            stop -= 1
        head, body, tail = np.split(row, [start, stop])

        limit = self.max_length or self.tokenizer.model_max_length
        room = max(limit - len(head) - len(tail), 0)
        if len(body) > room:
            logger.warning_once(  # type: ignore[attr-defined]
                f"Examples longer than {limit} tokens are cut to that length. To train on all of the text, split "
                "long documents into several rows."
            )
            body = body[:room]

        shuffled = shuffle_sentences(self._split(body), self.permute_sentence_ratio, generator)
        noisy = infill(shuffled, self.tokenizer.mask_token_id, self.mask_ratio, self.poisson_lambda, generator, room)
        return np.concatenate([head, noisy, tail])[:limit], np.concatenate([head, body, tail])[:limit]

    def _pad(self, rows: Sequence[np.ndarray], value: int) -> np.ndarray:
        width = self.max_length if self.pad_to_max_length and self.max_length else max(map(len, rows))
        padded = np.full((len(rows), width), value, dtype=np.int64)
        for target, row in zip(padded, rows):
            target[: len(row)] = row
        return padded

    def numpy_call(self, examples: Sequence[Any]) -> dict[str, np.ndarray]:
        if len(examples) == 0:
            raise ValueError("Cannot collate a batch without examples.")
        generator = self.get_generator()
        inputs, labels = zip(*(self._corrupt(row, generator) for row in self._tokenize(examples)))
        batch = {
            "input_ids": self._pad(inputs, self.tokenizer.pad_token_id),
            "attention_mask": self._pad([np.ones_like(row) for row in inputs], 0),
            "labels": self._pad(labels, -100),
        }
        if self.decoder_start_token_id is not None:
            shifted = [np.append(self.decoder_start_token_id, row)[:-1] for row in labels]
            batch["decoder_input_ids"] = self._pad(shifted, self.tokenizer.pad_token_id)
        return batch

    def torch_call(self, examples: Sequence[Any]) -> dict[str, Any]:
        import torch

        return {name: torch.from_numpy(array) for name, array in self.numpy_call(examples).items()}
