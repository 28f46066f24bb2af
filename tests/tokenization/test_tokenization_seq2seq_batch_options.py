from tests.tokenization.seq2seq_batch_helper import Seq2SeqBatchTesterMixin
from transformers import NllbTokenizer, SeamlessM4TTokenizer
from transformers.testing_utils import TestCasePlus, require_tokenizers


VOCAB = {piece: index for index, piece in enumerate(["<s>", "<pad>", "</s>", "<unk>", "▁", "a", "b"])}


@require_tokenizers
class NllbSeq2SeqBatchTest(Seq2SeqBatchTesterMixin, TestCasePlus):
    languages = codes = ("deu_Latn", "ron_Latn")

    def make_tokenizer(self):
        return NllbTokenizer(vocab=dict(VOCAB), model_max_length=64)


@require_tokenizers
class SeamlessM4TSeq2SeqBatchTest(Seq2SeqBatchTesterMixin, TestCasePlus):
    languages, codes = ("deu", "ron"), ("__deu__", "__ron__")

    def make_tokenizer(self):
        return SeamlessM4TTokenizer(vocab=dict(VOCAB), additional_special_tokens=list(self.codes), model_max_length=64)
