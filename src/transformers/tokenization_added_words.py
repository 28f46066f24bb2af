"""Decodes the words that were added to a byte-level tokenizer, whose decoder takes their letters for bytes."""

from collections.abc import Sequence
from typing import Any

from tokenizers import pre_tokenizers


def _is_garbled(backend: Any, token: str) -> bool:
    """A token that is spelled in bytes on purpose, such as `Ġword`, decodes to ordinary text."""
    if token.isascii():
        return False
    strange = {
        each for each in backend.decoder.decode([token]) if each == "\ufffd" or each < "\t" or "\r" < each < " "
    }
    return not strange <= set(token)


def decode_with_added_words(backend: Any, ids: Sequence[int], skip_special_tokens: bool) -> str:
    """What `backend.decode` gives, with each added word as it was added."""
    text, pieces = backend.decode(ids, skip_special_tokens=skip_special_tokens), backend.get_vocab_size(False)
    added = {backend.id_to_token(index) for index in ids if index >= pieces} - {None} if backend.decoder else ()
    if not (garbled := [token for token in added if _is_garbled(backend, token)]):
        return text
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    respelled = {token: to_bytes.pre_tokenize_str(token)[0][0] for token in garbled}
    skipped = {index for index, each in backend.get_added_tokens_decoder().items() if each.special}
    tokens = (backend.id_to_token(index) for index in ids if not (skip_special_tokens and index in skipped))
    return backend.decoder.decode([respelled.get(token, token) for token in tokens if token is not None])
