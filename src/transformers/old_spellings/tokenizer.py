"""Methods, attributes and an argument that tokenizers have lost."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from .notice import warn_once


def encode_plus(tokenizer: Any, text: Any, text_pair: Any = None, **kwargs: Any) -> Any:
    warn_once("`tokenizer.encode_plus(text)` is now `tokenizer(text)`.")
    return tokenizer(text, text_pair, **kwargs)


def batch_encode_plus(tokenizer: Any, batch_text_or_text_pairs: Any, **kwargs: Any) -> Any:
    warn_once("`tokenizer.batch_encode_plus(texts)` is now `tokenizer(texts)`.")
    return tokenizer(list(batch_text_or_text_pairs), **kwargs)


@contextmanager
def as_target_tokenizer(tokenizer: Any) -> Iterator[None]:
    warn_once("`with tokenizer.as_target_tokenizer()` is now `tokenizer(text_target=...)`.")
    getattr(tokenizer, "_switch_to_target_mode", lambda: None)()
    tokenizer._in_target_context_manager = True
    try:
        yield
    finally:
        tokenizer._in_target_context_manager = False
        getattr(tokenizer, "_switch_to_input_mode", lambda: None)()


def prepare_seq2seq_batch(tokenizer: Any, *args: Any, **kwargs: Any) -> Any:
    from ..tokenization_seq2seq_batch import encode_seq2seq_batch

    warn_once("`tokenizer.prepare_seq2seq_batch(sources, targets)` is now `tokenizer(sources, text_target=targets)`.")
    for name in ("src_lang", "tgt_lang"):
        language = kwargs.pop(name, None)
        if language and hasattr(tokenizer, name):
            setattr(tokenizer, name, language)
    return encode_seq2seq_batch(tokenizer, *args, **kwargs)


# Reading one gives no warning, because libraries probe for them on behalf of scripts that use none.
OLD_TOKENIZER_ATTRIBUTES: dict[str, Callable[[Any], Any]] = {
    "encode_plus": lambda tokenizer: partial(encode_plus, tokenizer),
    "batch_encode_plus": lambda tokenizer: partial(batch_encode_plus, tokenizer),
    "as_target_tokenizer": lambda tokenizer: partial(as_target_tokenizer, tokenizer),
    "prepare_seq2seq_batch": lambda tokenizer: partial(prepare_seq2seq_batch, tokenizer),
    "additional_special_tokens": lambda tokenizer: tokenizer.extra_special_tokens,
    "additional_special_tokens_ids": lambda tokenizer: tokenizer.extra_special_tokens_ids,
    "max_len": lambda tokenizer: tokenizer.model_max_length,
}


def padding_for_pad_to_max_length(padding: Any, max_length: int | None) -> Any:
    """The `padding` of a call with `pad_to_max_length=True`."""
    if padding is not False:
        warn_once("`pad_to_max_length` has no effect beside `padding`, which replaced it.")
        return padding
    padding = "longest" if max_length is None else "max_length"
    warn_once(f"`pad_to_max_length=True` is now `padding={padding!r}`.")
    return padding
