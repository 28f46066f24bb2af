import json
from pathlib import Path

from tests.tokenization.seq2seq_batch_helper import SOURCES, TARGETS, Seq2SeqBatchTesterMixin
from transformers import M2M100Tokenizer, MBart50Tokenizer, PLBartTokenizer
from transformers.testing_utils import TestCasePlus, require_sentencepiece, require_tokenizers


def train_pieces(folder):
    import sentencepiece

    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(SOURCES + TARGETS), model_prefix=f"{folder}/pieces", model_type="word", vocab_size=5
    )
    return f"{folder}/pieces.model"


@require_tokenizers
class MBart50Seq2SeqBatchTest(Seq2SeqBatchTesterMixin, TestCasePlus):
    languages = codes = ("de_DE", "fr_XX")

    def make_tokenizer(self):
        return MBart50Tokenizer(vocab=[(piece, -1.0) for piece in ("<unk>", "<s>", "</s>", "▁a", "▁b")])

    def test_target_language_is_not_guessed(self):
        with self.assertRaisesRegex(ValueError, "tgt_lang"):
            self.make_tokenizer().prepare_seq2seq_batch(SOURCES, tgt_texts=TARGETS)


@require_sentencepiece
class M2M100Seq2SeqBatchTest(Seq2SeqBatchTesterMixin, TestCasePlus):
    languages, codes = ("de", "fr"), ("__de__", "__fr__")

    def make_tokenizer(self):
        vocab = Path(self.get_auto_remove_tmp_dir(), "vocab.json")
        pieces = ("<s>", "<pad>", "</s>", "<unk>", "▁a", "▁b")
        vocab.write_text(json.dumps({piece: index for index, piece in enumerate(pieces)}), encoding="utf-8")
        return M2M100Tokenizer(str(vocab), train_pieces(vocab.parent))


@require_sentencepiece
class PLBartSeq2SeqBatchTest(Seq2SeqBatchTesterMixin, TestCasePlus):
    languages, codes = ("java", "en_XX"), ("__java__", "__en_XX__")

    def make_tokenizer(self):
        return PLBartTokenizer(train_pieces(self.get_auto_remove_tmp_dir()))
