"""The normalization of a trained T5 tokenizer, which is the same in training and in use."""

import json
import os
import unicodedata
from functools import cache
from pathlib import Path
from typing import Any

from tokenizers import normalizers

from ..convert_slow_tokenizer import import_protobuf
from ..models.t5.tokenization_t5 import T5Tokenizer
from ..tokenization_utils_base import TOKENIZER_CONFIG_FILE


# NFKC would respell these: the vowel AM of Thai and Lao, Lao's ligatures, Armenian's "and", and Korean's lone letters.
_SPELLING = {0x0E33, 0x0EB3, 0x0EDC, 0x0EDD, 0x0587, *range(0x3131, 0x318F)}
_LAST_WITH_A_DECOMPOSITION = 0x2FA1D


def _replacement(character: str) -> str:
    if character.isspace() or character in "▁\ufeff\ufffd":
        return " "
    return "" if unicodedata.category(character) == "Cc" else unicodedata.normalize("NFKC", character)


@cache
def _character_map() -> bytes:
    import sentencepiece

    codes = (code for code in range(1, _LAST_WITH_A_DECOMPOSITION + 1) if code not in _SPELLING)
    rules = [(old, new) for old in map(chr, codes) if (new := _replacement(old)) != old]
    sentencepiece.set_min_log_level(2)
    spec = sentencepiece.SentencePieceNormalizer(norm_map=rules).serialized_normalizer_spec()
    return import_protobuf().NormalizerSpec.FromString(spec).precompiled_charsmap


def spelling_normalizer() -> Any:
    """
    NFKC that leaves joiners and `_SPELLING` alone.

    `tokenizers` applies a precompiled map to one grapheme at a time, and drops whatever follows the first match in it.
    So the map has rules for single characters only, and NFC does the composing.
    """
    return normalizers.Sequence([normalizers.NFC(), normalizers.Precompiled(_character_map()), normalizers.NFC()])


class NormalizingT5Tokenizer(T5Tokenizer):
    """A `T5Tokenizer` is loaded with only the map of its normalizer, so this one is saved as a class that keeps it all."""

    def _save_pretrained(self, save_directory: str | os.PathLike, file_names: tuple[str, ...], **kwargs: Any) -> Any:  # type: ignore[override]
        [path] = [Path(name) for name in file_names if name.endswith(TOKENIZER_CONFIG_FILE)]
        config = json.loads(path.read_bytes()) | {"tokenizer_class": "TokenizersBackend"}
        path.write_text(json.dumps(config, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
        return super()._save_pretrained(save_directory, file_names, **kwargs)
