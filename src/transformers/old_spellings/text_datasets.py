"""The two datasets that tutorials built from a text file."""

import os
from pathlib import Path
from typing import Any

import torch

from .notice import warn


class _Rows(torch.utils.data.Dataset):
    examples: list[Any]

    def __len__(self) -> int:
        return len(self.examples)


class LineByLineTextDataset(_Rows):
    """A row of at most `block_size` tokens for each line of the file that is not blank."""

    def __init__(self, tokenizer: Any, file_path: str | os.PathLike, block_size: int) -> None:
        warn('`LineByLineTextDataset` is now `datasets.load_dataset("text", data_files=...)` and its `map`.')
        lines = list(filter(str.strip, Path(file_path).read_text("utf-8").splitlines()))
        if not lines:
            raise ValueError(f"{file_path} holds no text.")
        rows = tokenizer(lines, max_length=block_size, truncation=True)["input_ids"]
        self.examples = [{"input_ids": torch.tensor(row)} for row in rows]

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return self.examples[index]


class TextDataset(_Rows):
    """The file's text in rows of exactly `block_size` tokens, special ones included. The remainder is dropped."""

    def __init__(
        self,
        tokenizer: Any,
        file_path: str | os.PathLike,
        block_size: int,
        overwrite_cache: bool = False,
        cache_dir: str | None = None,
    ) -> None:
        warn(
            '`TextDataset` is now `datasets.load_dataset("text", data_files=...)` and its `map`.',
            "It keeps no cache, so `overwrite_cache` and `cache_dir` have no effect.",
        )
        encoded = tokenizer(Path(file_path).read_text("utf-8"), return_special_tokens_mask=True, verbose=False)
        ids, is_special = encoded["input_ids"], encoded["special_tokens_mask"]
        if len(ids) < block_size or all(is_special):
            raise ValueError(f"{file_path} has {len(ids)} tokens, too few for a row. Lower `block_size`.")
        start, end = is_special.index(0), len(ids) - is_special[::-1].index(0)
        before, after = ids[:start], ids[end:]
        size = block_size - len(before) - len(after)
        if size < 1:
            raise ValueError(f"`block_size` must be more than the {len(before + after)} special tokens of a row.")
        self.examples = [before + ids[stop - size : stop] + after for stop in range(start + size, end + 1, size)]

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.tensor(self.examples[index])
