from typing import Any

from ...tokenization_seq2seq_batch import encode_seq2seq_batch
from ...tokenization_utils_base import LARGE_INTEGER, BatchEncoding
from .tokenization_prophetnet import ProphetNetTokenizer, logger


class ProphetNetTokenizerSeq2SeqBatch(ProphetNetTokenizer):
    def prepare_seq2seq_batch(
        self,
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
        Encodes sources and targets as one batch that fits the model's positions.

        The model is taken to have `model_max_length` positions, or 512 if the tokenizer states no maximum. That
        leaves 512 tokens for a source and 510 for its labels, special tokens included. A larger length is lowered to
        the limit, with one warning.

        Args:
            src_texts (`list[str]`):
                What the encoder reads.
            tgt_texts (`list[str]`, *optional*):
                What the decoder should write, one text for each source.
            max_length (`int`, *optional*):
                The most tokens in a source. Defaults to the limit.
            max_target_length (`int`, *optional*):
                The most tokens in a row of labels. Defaults to `max_length`, within the limit for labels.
            padding (`bool` or `str`, *optional*, defaults to `"longest"`):
                How both sides are padded, as in `__call__`.
            return_tensors (`str`, *optional*):
                `"pt"` or `"np"` for tensors instead of lists.
            truncation (`bool` or `str`, *optional*, defaults to `True`):
                How both sides are cut, as in `__call__`. With `False`, long texts stay too long for the model.
            label_pad_token_id (`int`, *optional*, defaults to -100):
                What labels are padded with. The default stays out of the loss; `None` means the padding token.
            kwargs (*optional*):
                Passed to `__call__` for both sides.

        Returns:
            [`BatchEncoding`]: `input_ids` and `attention_mask`, and `labels` if there are targets.
        """
        source_limit, label_limit = self._seq2seq_limits(kwargs.get("pad_to_multiple_of") or 1)
        max_length = source_limit if max_length is None else max_length
        if max_length > source_limit or (tgt_texts is not None and (max_target_length or 0) > label_limit):
            logger.warning_once(
                f"ProphetNet takes at most {source_limit} source tokens and {label_limit} label tokens, so larger "
                "values of `max_length` and `max_target_length` are lowered to these. If your model has more "
                "positions, set `tokenizer.model_max_length = model.config.max_position_embeddings`."
            )
        return encode_seq2seq_batch(
            self,
            src_texts,
            tgt_texts,
            max_length=min(max_length, source_limit),
            max_target_length=min(max_length if max_target_length is None else max_target_length, label_limit),
            padding=padding,
            return_tensors=return_tensors,
            truncation=truncation,
            label_pad_token_id=label_pad_token_id,
            **kwargs,
        )

    def _seq2seq_limits(self, multiple: int) -> tuple[int, int]:
        """The longest source and the longest labels that fit the model and are a multiple of `multiple`."""
        positions = 512 if self.model_max_length > LARGE_INTEGER else self.model_max_length
        # Positions are numbered from after the padding id, and the predicting stream reads one position ahead.
        labels = positions - 2
        if self.pad_token_id is not None and self.pad_token_id < labels:
            labels -= self.pad_token_id
        return positions // multiple * multiple, labels // multiple * multiple
