import gzip
import random
from collections import Counter
from itertools import islice

from parameterized import parameterized

from tests.utils.corpus_helper import CorpusTestCase
from transformers import ByT5Tokenizer, CorpusArguments, pack_corpus
from transformers.data.corpus.mixing import SourceShare, describe_shares, sample_corpus


LENGTH = 16
MT5_SHARES = [0.1433, 0.2860, 0.5707]
MODES = [("on_disk", False), ("streamed", True)]


def lines_in(letter, count):
    """Each has its source's letter, and 32 tokens with its EOS."""
    return [f"{index:05}".ljust(31, letter).replace("0", letter.upper()) for index in range(count)]


def letters_of(rows):
    return [max(bytes((row["input_ids"] - 3).clip(0).tolist()).decode()).lower() for row in rows]


class CorpusMixingTest(CorpusTestCase):
    def setUp(self):
        super().setUp()
        self.files = [self.write(f"{name}.txt", lines_in(name, size)) for name, size in zip("abc", (20, 200, 2000))]
        self.given = {"validation_file": self.write("valid.txt", lines_in("v", 4))}

    def pack(self, **flags):
        return pack_corpus(
            self.load(**{"train_file": self.files} | flags),
            ByT5Tokenizer(),
            LENGTH,
            CorpusArguments(**{"train_file": self.files} | flags),
        )

    def assert_shares(self, rows, expected, delta):
        counts = Counter(letters_of(rows))
        for letter, share in zip("abc", expected):
            self.assertAlmostEqual(counts[letter] / counts.total(), share, delta=delta)

    @parameterized.expand(MODES)
    def test_alpha_gives_mt5s_shares(self, _, streaming):
        packed = self.pack(sampling_alpha=0.3, streaming=streaming, **self.given)
        self.assertEqual([round(each.share, 4) for each in packed.shares], MT5_SHARES)
        self.assertEqual([each.tokens for each in packed.shares], [640, 6400, 64000])
        self.assert_shares(
            islice(packed.train, 3000 if streaming else None), MT5_SHARES, 0.025 if streaming else 0.001
        )

    @parameterized.expand(MODES)
    def test_weights_hold_whatever_the_sizes(self, _, streaming):
        packed = self.pack(source_weights=[9, 1, 0], streaming=streaming, **self.given)
        self.assert_shares(islice(packed.train, 2000 if streaming else None), [0.9, 0.1, 0], 0.02)

    @parameterized.expand(MODES)
    def test_without_either_every_row_comes_once(self, _, streaming):
        packed = self.pack(streaming=streaming, **self.given)
        self.assertEqual(Counter(letters_of(packed.train)), {"a": 40, "b": 400, "c": 4000})
        self.assertEqual([round(each.share, 3) for each in packed.shares], [0.009, 0.09, 0.901])

    def test_an_epoch_has_all_of_each_source_and_repeats_rows_evenly(self):
        rows = list(self.pack(source_weights=[1, 1, 1], **self.given).train)
        numbered = Counter((letter, row["input_ids"].tobytes()) for letter, row in zip(letters_of(rows), rows))
        for letter, lines in zip("abc", (20, 200, 2000)):
            # The second half of every line is the same row.
            counts = sorted(count for (each, _), count in numbered.items() if each == letter)[:-1]
            self.assertEqual(counts, [2000 // lines] * lines)

    def test_a_limit_is_shared_out(self):
        packed = self.pack(source_weights=[2, 1, 1], max_train_samples=100, **self.given)
        self.assertEqual(Counter(letters_of(packed.train)), {"a": 50, "b": 25, "c": 25})

    @parameterized.expand(MODES)
    def test_each_source_has_validation_rows_under_a_limit(self, _, streaming):
        packed = self.pack(streaming=streaming, max_eval_samples=6, validation_split_percentage=20)
        self.assertEqual(packed.validation_rows, {"a": 2, "b": 2, "c": 2})
        self.assertEqual(letters_of(packed.validation), list("aabbcc"))

    def test_validation_that_a_program_replaces_is_the_one_packed(self):
        corpus = self.load(train_file=self.files)
        corpus.validation = corpus.validation.map(lambda row: {"text": "z" * 31})
        self.assertEqual(set(letters_of(pack_corpus(corpus, ByT5Tokenizer(), LENGTH).validation)), {"z"})

    def test_the_size_of_a_compressed_stream_is_that_of_its_text(self):
        rng = random.Random(0)
        text = "".join(f"{rng.randbytes(500).hex()}\n" for _ in range(12_000))
        packed = gzip.compress(text.encode(), compresslevel=1)
        corpus = self.load(train_file=self.write("large.txt.gz", packed), streaming=True, **self.given)
        self.assertAlmostEqual(corpus.sources("train")[0].text_bytes / 12e6, 1, delta=0.1)

    @parameterized.expand(MODES)
    def test_the_tokenizers_sample_follows_the_shares(self, _, streaming):
        corpus = self.load(train_file=self.files, sampling_alpha=0.3, streaming=streaming, **self.given)
        counts = Counter(text[-1] for text in sample_corpus(corpus, 10**6))
        self.assertEqual(counts, {"a": 20, "b": 40, "c": 80})
        counts = Counter(text[-1] for text in sample_corpus(corpus, 10**6, min_characters=31_000))
        self.assertEqual(counts, {"a": 20, "b": 200, "c": 571})

    def test_only_a_source_that_is_repeated_often_is_warned_of(self):
        shares = [SourceShare("small", 100, 0.5), SourceShare("large", 1000, 0.5)]
        self.assertEqual([each.repeats(1000) for each in shares], [5, 0.5])
        self.assertEqual([warning.split()[0] for warning in describe_shares(shares, 1000)[1]], ["small"])
