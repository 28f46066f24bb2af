"""Tells of a tokenizer that was loaded without a vocabulary."""

import re
from typing import Any

from .utils import logging


logger = logging.get_logger(__name__)

# Besides their special tokens, the classes' placeholder vocabularies hold only reserved names, a space and a full stop.
_PLACEHOLDER = re.compile(r"[▁.]|<.+>\w*|\[.+\]")
_LARGEST_PLACEHOLDER = 1000


def warn_if_empty(tokenizer: Any, name_or_path: str) -> None:
    """Warns if `tokenizer`, which `from_pretrained` has just built, has no token for ordinary text."""
    backend = getattr(tokenizer, "_tokenizer", None)
    if not hasattr(backend, "get_added_tokens_decoder") or tokenizer.vocab_size > _LARGEST_PLACEHOLDER:
        return
    ordinary = tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()
    if all(map(_PLACEHOLDER.fullmatch, ordinary)):
        files = [file for name, file in tokenizer.vocab_files_names.items() if name in ("vocab_file", "merges_file")]
        wanted = " or from ".join(filter(None, ["tokenizer.json", " and ".join(files)]))
        logger.warning(
            f"{name_or_path} gave {type(tokenizer).__name__} no vocabulary: it has only its {len(tokenizer)} special "
            f"and added tokens, and cannot encode text. It reads a folder from {wanted}. Save the tokenizer there, "
            "or pass the path of the vocabulary file itself."
        )
