"""The code behind `prepare_seq2seq_batch`, for the tokenizers that have that method."""

from typing import Any

from .tokenization_utils_base import BatchEncoding, PreTrainedTokenizerBase


def encode_seq2seq_batch(
    tokenizer: PreTrainedTokenizerBase,
    src_texts: list[str],
    tgt_texts: list[str] | None = None,
    max_length: int | None = None,
    max_target_length: int | None = None,
    padding: bool | str = "longest",
    return_tensors: str | None = None,
    truncation: bool | str = True,
    *,
    label_pad_token_id: int | None = -100,
    **kwargs: Any,
) -> BatchEncoding:
    """
    Encodes `src_texts` as inputs and `tgt_texts` as `labels`, each with the special tokens of its own side.

    Targets are cut at `max_target_length`, or else at `max_length` like the sources. Their padding is
    `label_pad_token_id`, which by default stays out of the loss; `None` keeps the padding token. All other arguments go
    to the tokenizer's `__call__`.
    """
    is_batch = isinstance(src_texts, (list, tuple)) and not kwargs.get("is_split_into_words")
    if is_batch and isinstance(tgt_texts, (list, tuple)) and len(src_texts) != len(tgt_texts):
        raise ValueError(
            f"Got {len(src_texts)} `src_texts` but {len(tgt_texts)} `tgt_texts`. Pass one target for each source."
        )

    options: dict[str, Any] = {"padding": padding, "truncation": truncation, "max_length": max_length, **kwargs}
    batch = tokenizer(src_texts, return_tensors=return_tensors, **options)
    if tgt_texts is None:
        return batch

    if max_target_length is not None:
        options["max_length"] = max_target_length
    options["return_attention_mask"] = True
    targets = tokenizer(text_target=tgt_texts, **options)
    labels = targets["input_ids"]
    if label_pad_token_id is not None:
        labels = _fill_padding(labels, targets["attention_mask"], label_pad_token_id)
    is_single = not (labels and isinstance(labels[0], list))
    batch.update(BatchEncoding({"labels": labels}, tensor_type=return_tensors, prepend_batch_axis=is_single))
    return batch


def encode_multilingual_batch(
    tokenizer: Any,
    src_texts: list[str],
    src_lang: str | None = None,
    tgt_texts: list[str] | None = None,
    tgt_lang: str | None = None,
    *args: Any,
    **kwargs: Any,
) -> BatchEncoding:
    """The languages default to the tokenizer's own. The other arguments are those of `encode_seq2seq_batch`."""
    if src_lang is not None:
        tokenizer.src_lang = src_lang
    if tgt_lang is not None:
        # PLBart keeps its codes in another form than the one that it takes.
        tokenizer.tgt_lang = getattr(tokenizer, "_convert_lang_code_special_format", str)(tgt_lang)
    if tgt_texts is not None and tokenizer.src_lang is not None and tokenizer.tgt_lang is None:
        raise ValueError("The language of `tgt_texts` is not known. Pass `tgt_lang`, or set `tokenizer.tgt_lang`.")
    return encode_seq2seq_batch(tokenizer, src_texts, tgt_texts, *args, **kwargs)


def _fill_padding(ids: Any, mask: Any, value: int) -> Any:
    # Goes by the mask, because the padding token may also be a real one, such as the end of the sequence.
    if isinstance(ids, list):
        return [_fill_padding(item, kept, value) for item, kept in zip(ids, mask)]
    return ids if mask else value
