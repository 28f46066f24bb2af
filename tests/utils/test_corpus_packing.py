import copy
import pickle
import string
from unittest.mock import patch

import datasets
import numpy as np
from parameterized import parameterized

from tests.utils.corpus_helper import WORDS, CorpusTestCase, make_documents, texts_of
from transformers import AutoTokenizer, ByT5Tokenizer, CorpusArguments, T5Tokenizer, TextCorpus, pack_corpus
from transformers.data.corpus.tokenizing import DocumentEncoder
from transformers.testing_utils import require_torch, slow


DOCUMENTS = make_documents(1500)
LENGTH = 32
SPELLED_OUT = "a <extra_id_0> b<extra_id_1></s> <pad> c"


def unigram_tokenizer(sentinel="<extra_id_{}>", extra_ids=4):
    """As in t5-small, the special tokens are also pieces, and have the best score."""
    vocab = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), ("▁", -2.0)]
    vocab += [(f"▁{word}", -3.0) for word in WORDS] + [(piece, -6.0) for piece in string.printable.strip()]
    vocab += [(sentinel.format(index), 0.0) for index in reversed(range(4))]
    return T5Tokenizer(vocab=vocab, extra_ids=extra_ids)


def rows_of(split):
    return [row["input_ids"].tolist() for row in split]


class DocumentEncoderTest(CorpusTestCase):
    def check_spelled_out(self, tokenizer):
        before = tokenizer(SPELLED_OUT).input_ids
        ids = pickle.loads(pickle.dumps(DocumentEncoder(tokenizer)))([SPELLED_OUT]).tolist()
        self.assertEqual(ids[-1], tokenizer.eos_token_id)
        self.assertFalse({tokenizer.eos_token_id, tokenizer.pad_token_id} & set(ids[:-1]))
        self.assertFalse([token for token in tokenizer.convert_ids_to_tokens(ids) if "extra_id" in token])
        self.assertEqual(tokenizer(SPELLED_OUT).input_ids, before)
        return tokenizer.decode(ids[:-1])

    @parameterized.expand(
        [("t5", unigram_tokenizer), ("mt5", lambda: unigram_tokenizer("▁<extra_id_{}>", 0)), ("byt5", ByT5Tokenizer)]
    )
    def test_spelled_out_special_tokens_stay_text(self, _, make_tokenizer):
        tokenizer = make_tokenizer()
        self.assertEqual(self.check_spelled_out(tokenizer), SPELLED_OUT)
        self.assertEqual(DocumentEncoder(tokenizer)(["<unk>"]).tolist(), [tokenizer.unk_token_id, 1])
        self.assertEqual(
            DocumentEncoder(tokenizer)(DOCUMENTS[:9]).tolist(), sum(tokenizer(DOCUMENTS[:9]).input_ids, [])
        )

    @slow
    def test_t5_small(self):
        tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
        self.check_spelled_out(tokenizer)
        # Full-width brackets only become a sentinel once they are normalized.
        self.assertLess(DocumentEncoder(tokenizer)(["＜extra_id_0＞"]).max(), 32000)

    def test_added_words_keep_their_ids(self):
        tokenizer = unigram_tokenizer()
        tokenizer.add_special_tokens({"mask_token": "<mask>"})
        tokenizer.add_tokens(["riverbank"])
        self.assertEqual(DocumentEncoder(tokenizer)(["a riverbank"]).tolist(), tokenizer("a riverbank").input_ids)
        self.assertNotIn(tokenizer.mask_token_id, DocumentEncoder(tokenizer)(["<mask>"]))

    @parameterized.expand([("t5", unigram_tokenizer), ("byt5", ByT5Tokenizer)])
    def test_the_users_special_tokens_keep_their_ids(self, _, make_tokenizer):
        tokenizer = make_tokenizer()
        tokenizer.add_tokens(["<de>"], special_tokens=True)
        tokenizer.add_special_tokens({"extra_special_tokens": ["<hu>"]})
        self.assertEqual(DocumentEncoder(tokenizer)(["<de> a<hu>"]).tolist(), tokenizer("<de> a<hu>").input_ids)

    def test_earlier_truncation_and_padding_do_not_carry_over(self):
        tokenizer = unigram_tokenizer()
        expected = sum(tokenizer(DOCUMENTS[:9]).input_ids, [])
        tokenizer(DOCUMENTS[:9], truncation=True, padding="max_length", max_length=12)
        self.assertEqual(DocumentEncoder(tokenizer)(DOCUMENTS[:9]).tolist(), expected)


class PackingTestCase(CorpusTestCase):
    tokenizer = unigram_tokenizer()

    def pack(self, documents=DOCUMENTS, length=LENGTH, seed=0, **flags):
        flags["train_file"] = self.folder / "a.txt"
        if not flags["train_file"].exists():
            self.write("a.txt", documents)
        self.corpus = self.load(**flags)
        return pack_corpus(self.corpus, self.tokenizer, length, CorpusArguments(**flags), seed)

    def expected_rows(self, split):
        ids = [index for row in self.tokenizer(texts_of(split)).input_ids for index in row]
        return [ids[end - LENGTH : end] for end in range(LENGTH, len(ids) + 1, LENGTH)], len(ids) % LENGTH


class PackOnDiskTest(PackingTestCase):
    @parameterized.expand([(2**20, None), (50, None), (3000, 2)])
    def test_only_the_end_is_dropped(self, batch_characters, workers):
        with patch("transformers.data.corpus.rows._BATCH_CHARACTERS", batch_characters):
            packed = self.pack(DOCUMENTS[:300], preprocessing_num_workers=workers)
        for split in ("train", "validation"):
            rows, dropped = self.expected_rows(getattr(self.corpus, split))
            self.assertEqual(rows_of(getattr(packed, split)), rows)
            self.assertIn(f"{len(rows) * LENGTH:,} tokens kept, {dropped} dropped", packed.summary())

    def test_limits_count_sequences(self):
        everything, limited = self.pack(), self.pack(max_train_samples=7, max_eval_samples=2)
        self.assertEqual(rows_of(limited.train), rows_of(everything.train)[:7])
        self.assertEqual(rows_of(limited.validation), rows_of(everything.validation)[:2])
        self.assertTrue(limited.counts["train"].is_capped)

    def test_limit_is_reached_when_the_first_documents_are_the_longest(self):
        packed = self.pack(
            ["the " * 9000] + ["a"] * 9000,
            max_train_samples=600,
            validation_file=self.write("b.txt", " ".join(WORDS * 9)),
        )
        self.assertEqual(len(packed.train), 600)

    def test_cache_is_used_for_the_same_tokenizer_and_length_only(self):
        first = self.pack().train.cache_files
        self.tokenizer = unigram_tokenizer()
        with patch.object(DocumentEncoder, "_encode", side_effect=AssertionError("tokenized again")):
            self.assertEqual(self.pack().train.cache_files, first)
        self.assertEqual(len(self.pack(length=9).train[0]["input_ids"]), 9)
        self.tokenizer = ByT5Tokenizer()
        self.assertEqual(rows_of(self.pack().validation), self.expected_rows(self.corpus.validation)[0])

    def test_short_test_split_is_counted_but_no_error(self):
        texts = datasets.Dataset.from_dict({"text": DOCUMENTS[:20]})
        packed = pack_corpus(TextCorpus(texts, texts, texts.select([0])), self.tokenizer, LENGTH)
        self.assertIsNone(packed.test)
        self.assertEqual(packed.counts["test"].dropped_tokens, len(self.tokenizer(DOCUMENTS[0]).input_ids))

    @parameterized.expand([(False,), (True,)])
    def test_too_small_says_how_much_is_needed(self, streaming):
        flags = {"validation_file": self.write("b.txt", "the river"), "streaming": streaming}
        with self.assertRaisesRegex(ValueError, "train split .* has 6 tokens.* at least 26 more"):
            self.pack(["the stone", "a house"], **flags)
        with self.assertRaisesRegex(ValueError, "validation split .* has 3 tokens.* at least 2 more"):
            self.pack(length=5, **flags)
        flags["validation_file"] = self.write("b.txt", "\n")
        with self.assertRaisesRegex(ValueError, "validation split .* has 0 tokens"):
            self.pack(length=5, **flags)


class PackStreamTest(PackingTestCase):
    def numbers(self, rows):
        """The numbers of the documents that lie whole within a row."""
        texts = [text for row in rows for text in self.tokenizer.decode(row).split("</s>")[1:-1]]
        return [int(text.split()[0]) for text in texts]

    def test_stream_keeps_nearly_everything_and_writes_nothing(self):
        with patch.object(datasets.config, "HF_DATASETS_CACHE", self.cache):
            packed = self.pack(streaming=True)
            rows = rows_of(packed.train)
        self.assertEqual([path for path in self.cache.rglob("*") if path.is_file() and path.stat().st_size], [])
        self.assertEqual({len(row) for row in rows}, {LENGTH})
        self.assertAlmostEqual(len(rows) / len(self.expected_rows(self.corpus.train)[0]), 0.995, delta=0.005)
        self.assertEqual(rows_of(packed.validation), self.expected_rows(self.corpus.validation)[0])
        held_out = {int(text.split()[0]) for text in texts_of(self.corpus.validation)}
        self.assertFalse(held_out & set(self.numbers(rows)))

    def test_order_depends_on_seed_and_epoch(self):
        train = self.pack(streaming=True).train
        first = rows_of(train)
        self.assertEqual(rows_of(self.pack(streaming=True).train), first)
        self.assertNotEqual(rows_of(self.pack(streaming=True, seed=1).train)[:5], first[:5])
        train.set_epoch(1)
        self.assertNotEqual(rows_of(train)[:5], first[:5])
        numbers = self.numbers(first)
        self.assertLess(abs(np.corrcoef(numbers, range(len(numbers)))[0, 1]), 0.2)

    @require_torch
    def test_one_file_is_shared_out_over_ranks_and_workers(self):
        from torch.utils.data import DataLoader

        train = self.pack(streaming=True, length=128).train
        shares = [
            self.numbers(rows_of(DataLoader(copy.deepcopy(train).shard(2, rank), batch_size=None, num_workers=2)))
            for rank in range(2)
        ]
        self.assertGreater(min(map(len, shares)), 450)
        self.assertEqual(len(set(shares[0] + shares[1])), len(shares[0] + shares[1]))

    def test_limits_count_sequences(self):
        packed = self.pack(streaming=True, max_train_samples=20, max_eval_samples=3)
        first = rows_of(packed.train)
        self.assertEqual((len(first), len(packed.validation)), (20, 3))
        packed.train.set_epoch(1)
        self.assertCountEqual(rows_of(packed.train), first)

    def test_one_word_a_line_still_fills_long_sequences(self):
        packed = self.pack(
            WORDS * 1000, length=2500, streaming=True, validation_file=self.write("b.txt", " ".join(WORDS * 199))
        )
        self.assertGreaterEqual(len(rows_of(packed.train)), 10)

    def test_dataset_name(self):
        self.write("train.txt", DOCUMENTS)
        corpus = self.load(dataset_name=str(self.folder), streaming=True)
        numbers = self.numbers(rows_of(pack_corpus(corpus, self.tokenizer, 128).train))
        self.assertGreater(len(numbers), 1100)
        self.assertEqual(len(set(numbers)), len(numbers))
