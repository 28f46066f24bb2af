import itertools
import random
import unicodedata

from parameterized import parameterized

from tests.utils.corpus_helper import CorpusTestCase, make_documents
from transformers import AutoTokenizer, MT5Config, T5Config, T5Tokenizer, UMT5Config, train_t5_tokenizer
from transformers.data.corpus.demo import language_reference_documents
from transformers.testing_utils import require_sentencepiece, require_tokenizers


SPELLINGS = [
    "한국어 학교 ㅋㅋ",
    "tiếng việt được",
    "データ ガイド",
    "می\u200cخواهم",
    "ශ්\u200dරී",
    "น้ำ ทำ",
    "हिन्दी",
    "👩\u200d💻",
]


def arbitrary_texts(count):
    rng = random.Random(0)
    traps = [
        *" \t\n\r\0\x85\xa0\u2028\ufeff\ufffd▁Ġ\u0301",
        "  ",
        "\r\n",
        " .",
        " n't",
        "<0x41>",
        "</s>",
        " <extra_id_0> ",
        "<unk>",
    ]

    def part():
        code = rng.randrange(rng.choice([0x80, 0x800, 0xD800, 0x110000]))
        return rng.choice(traps + SPELLINGS) if rng.random() < 0.5 or 0xD800 <= code < 0xE000 else chr(code)

    return ["".join(part() for _ in range(rng.randrange(30))) for _ in range(count)]


@require_sentencepiece
@require_tokenizers
class TrainT5TokenizerTest(CorpusTestCase):
    @classmethod
    def setUpClass(cls):
        cls.texts = language_reference_documents()[:300] + ["of\tthe of\u00a0the of\nthe <extra_id_0> <unk> </s>"] * 20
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

    def test_spelling_survives_and_decomposed_text_gets_the_same_ids(self):
        decomposed = [unicodedata.normalize("NFD", text) for text in SPELLINGS]
        tokenizer = train_t5_tokenizer(decomposed, vocab_size=400)
        self.assertIsInstance(tokenizer, T5Tokenizer)
        tokenizer.save_pretrained(self.folder)
        ids = tokenizer(decomposed).input_ids
        self.assertEqual(tokenizer.decode(ids, skip_special_tokens=True), SPELLINGS)
        self.assertEqual(tokenizer("ﾃﾞｰﾀ ｶﾞｲﾄﾞ").input_ids, ids[2])
        self.assertEqual(T5Tokenizer.from_pretrained(self.folder)(SPELLINGS).input_ids, ids)
        for config in (T5Config(), MT5Config(), UMT5Config()):
            config.save_pretrained(self.folder)
            self.assertEqual(AutoTokenizer.from_pretrained(self.folder)(SPELLINGS + decomposed).input_ids, ids * 2)

    @parameterized.expand([(False,), (True,)])
    def test_special_tokens_are_whole_and_precede_the_sentinels(self, lossless):
        texts = [f"<de> {text}" for text in self.texts]
        train_t5_tokenizer(texts, 600, lossless=lossless, special_tokens=["<de>", "<hu>"]).save_pretrained(self.folder)
        tokenizer = AutoTokenizer.from_pretrained(self.folder)
        self.assertEqual(
            tokenizer.encode("<pad><unk><de><hu><extra_id_99><extra_id_0>"), [0, 2, 498, 499, 500, 599, 1]
        )
        self.assertEqual(tokenizer.decode([498, 599, 1], skip_special_tokens=True), "")

    def test_a_lossless_one_gives_back_any_text_and_is_repeatable(self):
        first, second = (train_t5_tokenizer(self.texts, 600, lossless=True) for _ in range(2))
        self.assertEqual(first.backend_tokenizer.to_str(), second.backend_tokenizer.to_str())
        first.save_pretrained(self.folder)
        texts = arbitrary_texts(1000)
        for config in (T5Config(), MT5Config(), UMT5Config()):
            config.save_pretrained(self.folder)
            tokenizer = AutoTokenizer.from_pretrained(self.folder)
            self.assertEqual([tokenizer.decode(ids[:-1]) for ids in tokenizer(texts).input_ids], texts)
