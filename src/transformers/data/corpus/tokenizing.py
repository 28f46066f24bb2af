"""Tokenize raw text so that nothing in it can pass for a sentinel, an end of sequence or padding."""

import json
import re
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from ...tokenization_utils_base import PreTrainedTokenizerBase


_SENTINEL = re.compile(r"▁?<extra_id_\d+>")


def special_token_ids(tokenizer: PreTrainedTokenizerBase) -> set[int]:
    """The ids that stand for no text. They include sentinels that are not marked as special, as mT5's are not."""
    ids = set(tokenizer.all_special_ids)
    ids.update(index for index, token in tokenizer.added_tokens_decoder.items() if token.special)
    ids.update(index for piece, index in tokenizer.get_vocab().items() if _SENTINEL.fullmatch(piece))
    return ids


def is_byte_tokenizer(tokenizer: PreTrainedTokenizerBase) -> bool:
    from ...models.byt5.tokenization_byt5 import ByT5Tokenizer

    return isinstance(tokenizer, ByT5Tokenizer)


class DocumentEncoder:
    """
    Turns documents into one array of ids, with EOS after each, or SEP for a tokenizer such as BERT's that has no EOS.

    Sentinels, and tokens that have a role such as EOS, are tokenized as ordinary characters where the text spells them
    out, and so are those in `as_text`. Other tokens that the user has added keep their ids. So does `<unk>`, which
    corpora such as WikiText use to mean just what the tokenizer means by it.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, as_text: Sequence[str] = ()) -> None:
        self.eos_id = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        if self.eos_id is None:
            raise ValueError("The tokenizer has no `eos_token`, which is needed to separate documents. Set one.")
        self.unk_id = tokenizer.unk_token_id
        vocab = tokenizer.get_vocab()
        roles = {
            str(getattr(tokenizer, name)) for name in tokenizer.SPECIAL_TOKENS_ATTRIBUTES if getattr(tokenizer, name)
        }
        roles.update(as_text)
        reserved = {index for piece, index in vocab.items() if piece in roles or _SENTINEL.fullmatch(piece)}
        reserved -= {self.unk_id}

        # Maps the ids of the private backend to the tokenizer's own. Should a backend still come up with a reserved
        # id, it ends here as unknown.
        self.id_map = np.arange(max(vocab.values()) + 1, dtype=np.int32)
        if self.unk_id is not None:
            self.id_map[sorted(reserved)] = self.unk_id

        self.backend: Any = None
        self.python_tokenizer: Any = None
        # Only the Rust backend finds added tokens by itself.
        self.added = {
            str(token): index for index, token in tokenizer.added_tokens_decoder.items() if index not in reserved
        }
        names = sorted(self.added, key=len, reverse=True)
        self.added_pattern = re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")
        self.byte_ids = np.empty(0, dtype=np.int32)
        if hasattr(tokenizer, "backend_tokenizer"):
            self.backend = _without_tokens(tokenizer.backend_tokenizer, reserved)
            # The added tokens that are left have moved up into the ids of those removed.
            for index, token in self.backend.get_added_tokens_decoder().items():
                self.id_map[index] = vocab[token.content]
        elif is_byte_tokenizer(tokenizer):
            self.byte_ids = np.array([vocab[chr(byte)] for byte in range(256)], dtype=np.int32)
        else:
            self.python_tokenizer = tokenizer

    def __call__(self, documents: Sequence[str]) -> np.ndarray:
        rows = self._encode(list(documents))
        ends = np.cumsum([len(row) for row in rows], dtype=np.int64)
        ids = np.fromiter(chain.from_iterable(rows), dtype=np.int32, count=ends[-1] if rows else 0)
        return np.insert(self.id_map[ids], ends, self.eos_id)

    def _encode(self, documents: list[str]) -> Sequence[Sequence[int]]:
        if self.backend is not None:
            return [row.ids for row in self.backend.encode_batch_fast(documents, add_special_tokens=False)]
        rows: list[list[int]] = []
        for document in documents:
            rows.append([])
            for index, part in enumerate(self.added_pattern.split(document)):
                rows[-1] += [self.added[part]] if index % 2 else self._encode_plain(part)
        return rows

    def _encode_plain(self, text: str) -> list[int]:
        if self.python_tokenizer is None:
            return self.byte_ids[np.frombuffer(text.encode(), dtype=np.uint8)].tolist()
        return self.python_tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)


def _without_tokens(backend: Any, reserved: set[int]) -> Any:
    """A copy of a `tokenizers.Tokenizer` that cannot match the `reserved` ids, and neither truncates nor pads."""
    spec = json.loads(backend.to_str())
    spec["added_tokens"] = [token for token in spec["added_tokens"] if token["id"] not in reserved]
    spec.update(truncation=None, padding=None, post_processor=None)
    if spec["model"]["type"] == "Unigram":
        # `split_special_tokens` is not enough, since T5's special tokens are also Unigram pieces, with the best score
        # of all. Give them names that no word can contain.
        for index, entry in enumerate(spec["model"]["vocab"]):
            if index in reserved:
                entry[0] = f"\0 reserved {index}"
    return type(backend).from_str(json.dumps(spec))
