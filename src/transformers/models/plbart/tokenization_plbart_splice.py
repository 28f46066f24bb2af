from typing import Any

from ...tokenization_python import BatchEncoding
from ...tokenization_seq2seq_batch import encode_seq2seq_batch, set_languages
from .tokenization_plbart import PLBartTokenizer


class PLBartTokenizerSeq2SeqBatch(PLBartTokenizer):
    def prepare_seq2seq_batch(
        self,
        src_texts: list[str],
        src_lang: str | None = None,
        tgt_texts: list[str] | None = None,
        tgt_lang: str | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> BatchEncoding:
        """The languages default to the tokenizer's own. The other arguments are those of `encode_seq2seq_batch`."""
        tgt_lang = tgt_lang and self._convert_lang_code_special_format(tgt_lang)
        set_languages(self, src_lang, tgt_lang, tgt_texts is not None)
        return encode_seq2seq_batch(self, src_texts, tgt_texts, *args, **kwargs)
