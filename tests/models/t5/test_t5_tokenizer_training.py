import itertools

from parameterized import parameterized

from tests.utils.corpus_helper import CorpusTestCase, make_documents
from transformers import AutoTokenizer, train_t5_tokenizer
from transformers.data.corpus.demo import demonstration_documents
from transformers.testing_utils import require_sentencepiece, require_tokenizers


@require_sentencepiece
@require_tokenizers
class TrainT5TokenizerTest(CorpusTestCase):
    @classmethod
    def setUpClass(cls):
        cls.texts = demonstration_documents()[:300] + ["of\tthe of\u00a0the of\nthe <extra_id_0> <unk> </s>"] * 20
        cls.tokenizer = train_t5_tokenizer(cls.texts, vocab_size=600)

    def test_layout_is_that_of_t5(self):
        self.assertEqual(len(self.tokenizer), 600)
        tokens = ["<pad>", "</s>", "<unk>", "<extra_id_99>", "<extra_id_0>"]
        self.assertEqual(self.tokenizer.convert_tokens_to_ids(tokens), [0, 1, 2, 500, 599])

    def test_no_piece_spans_two_words(self):
        for piece in self.tokenizer.get_vocab():
            self.assertNotRegex(piece[1:], r"[▁\s]")

    def test_text_comes_back(self):
        text = self.texts[5]
        self.assertEqual(self.tokenizer.decode(self.tokenizer(text).input_ids, skip_special_tokens=True), text)

    def test_training_is_repeatable(self):
        again = train_t5_tokenizer(self.texts, vocab_size=600)
        self.assertEqual(again.backend_tokenizer.to_str(), self.tokenizer.backend_tokenizer.to_str())

    def test_normalization_survives_saving(self):
        self.tokenizer.save_pretrained(self.folder)
        loaded = AutoTokenizer.from_pretrained(self.folder)
        self.assertEqual(
            loaded("ﬁrst  ｏｆ <extra_id_3>").input_ids, self.tokenizer("first of <extra_id_3>").input_ids
        )

    def test_endless_text_is_sampled_and_a_short_vocabulary_is_reported(self):
        with self.assertLogs("transformers.data.t5_tokenizer_training", "WARNING"):
            tokenizer = train_t5_tokenizer(itertools.cycle(make_documents(500)), 5000, 0, max_characters=20_000)
        self.assertEqual(tokenizer.tokenize("river stone"), ["▁river", "▁stone"])

    def test_one_long_line_is_not_skipped(self):
        tokenizer = train_t5_tokenizer([" ".join(make_documents(200))], vocab_size=200)
        self.assertIn("▁river", tokenizer.get_vocab())

    @parameterized.expand([([" ", None], 500, "no text"), (["a"], 100, "no room"), (["abcdefghij"], 106, "too small")])
    def test_errors(self, texts, vocab_size, message):
        with self.assertRaisesRegex(ValueError, message):
            train_t5_tokenizer(texts, vocab_size)
