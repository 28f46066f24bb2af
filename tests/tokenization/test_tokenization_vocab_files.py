import json
from pathlib import Path

from transformers import BertTokenizer, BigBirdTokenizer, GPT2Tokenizer
from transformers.testing_utils import TestCasePlus, require_sentencepiece, require_tokenizers


@require_tokenizers
class ConstructorVocabFilesTest(TestCasePlus):
    def setUp(self):
        super().setUp()
        self.folder = Path(self.get_auto_remove_tmp_dir())

    def test_word_pieces(self):
        path = self.folder / "my.txt"
        path.write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nword\n##s\n", encoding="utf-8")
        for tokenizer in (BertTokenizer(path), BertTokenizer(vocab_file=str(path))):
            self.assertEqual(tokenizer.tokenize("words"), ["word", "##s"])

    def test_vocabulary_with_merges(self):
        vocab, merges = self.folder / "my.json", self.folder / "my.txt"
        vocab.write_text(json.dumps({"a": 0, "b": 1, "ab": 2}), encoding="utf-8")
        merges.write_text("a b\n", encoding="utf-8")
        for tokenizer in (GPT2Tokenizer(vocab, merges), GPT2Tokenizer(vocab_file=vocab, merges_file=merges)):
            self.assertEqual(tokenizer.encode("aba"), [2, 0])

    @require_sentencepiece
    def test_sentencepiece_model(self):
        import sentencepiece as spm

        lines = ["the first line of a file", "a fine field", "of the last line"]
        spm.SentencePieceTrainer.train(sentence_iterator=iter(lines), model_prefix=self.folder / "my", vocab_size=18)
        path = str(self.folder / "my.model")
        expected = spm.SentencePieceProcessor(model_file=path).encode(lines)
        for tokenizer in (BigBirdTokenizer(path), BigBirdTokenizer(vocab_file=path)):
            self.assertEqual(tokenizer(lines, add_special_tokens=False)["input_ids"], expected)

    def test_an_absent_file_is_an_error_and_no_file_is_none(self):
        with self.assertRaises(FileNotFoundError):
            BertTokenizer(vocab_file=self.folder / "absent.txt")
        self.assertEqual(GPT2Tokenizer().vocab_size, 0)
