import math
from collections import Counter
from itertools import permutations

import numpy as np
from datasets import Dataset
from parameterized import parameterized

from tests.trainer.bart_denoising_helper import SENTENCES, make_tokenizer
from transformers import (
    BertTokenizer,
    ByT5Tokenizer,
    DataCollatorForBartDenoisingLM,
    DataCollatorForSeq2Seq,
    T5Tokenizer,
    logging,
)
from transformers.data.denoising.sentences import SentenceSplitter
from transformers.testing_utils import CaptureLogger, TestCasePlus, require_tokenizers, require_torch


TEXT = " ".join(SENTENCES)
# Ids outside the vocabulary, so that none is special or ends a sentence.
FIRST = 1000


def make_bart_collator(tokenizer=None, **options):
    return DataCollatorForBartDenoisingLM(
        tokenizer or make_tokenizer(), **{"seed": 0, "return_tensors": "np", **options}
    )


def counting_row(length):
    return [make_tokenizer().bos_token_id, *range(FIRST, FIRST + length), make_tokenizer().eos_token_id]


def unpadded_inputs(batch):
    return [row[mask == 1] for row, mask in zip(batch["input_ids"], batch["attention_mask"])]


def span_lengths(row, length):
    """What each mask in a corrupted `counting_row` hides, provided that no two masks touch."""
    values = np.concatenate([[FIRST - 1], row[1:-1], [FIRST + length]])
    masks = np.flatnonzero(values == make_tokenizer().mask_token_id)
    return values[masks + 1] - values[masks - 1] - 1


@require_tokenizers
class TextInfillingTest(TestCasePlus):
    def test_any_row_loses_its_exact_share_and_every_loss_is_marked(self):
        rng, mask_id = np.random.default_rng(0), make_tokenizer().mask_token_id
        for percent in (0, 7, 30, 50, 90, 100):
            for poisson_lambda in (0.2, 3.5, 40):
                rows = [counting_row(length) for length in (0, 1, 2, 100, *rng.integers(3, 80, 12))]
                batch = make_bart_collator(mask_ratio=percent / 100, poisson_lambda=poisson_lambda)(rows)
                for row, noisy, label in zip(rows, unpadded_inputs(batch), batch["labels"]):
                    length, body = len(row) - 2, noisy[1:-1]
                    self.assertEqual(label.tolist(), row + [-100] * (102 - len(row)))
                    self.assertEqual([noisy[0], noisy[-1]], [row[0], row[-1]])
                    self.assertEqual((body != mask_id).sum(), length - math.ceil(percent * length / 100))
                    values = np.concatenate([[FIRST - 1], body, [FIRST + length]])
                    kept = np.flatnonzero(values != mask_id)
                    steps = np.diff(values[kept])
                    self.assertTrue((steps >= 1).all() and (steps[np.diff(kept) == 1] == 1).all())

    @parameterized.expand([(1.0,), (3.5,)])
    def test_span_lengths_are_poisson(self, poisson_lambda):
        rows = unpadded_inputs(make_bart_collator(poisson_lambda=poisson_lambda)([counting_row(20_000)] * 10))
        lengths = np.concatenate([span_lengths(row, 20_000) for row in rows])
        self.assertEqual(lengths.sum(), 10 * 6000)
        for k in range(8):
            expected = math.exp(-poisson_lambda) * poisson_lambda**k / math.factorial(k)
            error = math.sqrt(expected * (1 - expected) / len(lengths))
            self.assertAlmostEqual((lengths == k).mean(), expected, delta=4 * error)

    def test_masks_fall_evenly(self):
        rows = unpadded_inputs(make_bart_collator()([counting_row(100)] * 2000))
        hidden = 1 - np.bincount(np.concatenate(rows))[FIRST:] / len(rows)
        # A token at the edge can be covered from one side only.
        np.testing.assert_allclose(hidden[5:-5], 0.3, atol=0.045)
        self.assertAlmostEqual(hidden[:50].mean(), hidden[50:].mean(), delta=0.015)
        self.assertGreater(hidden.min(), 0.05)

    def test_inserted_masks_never_outgrow_max_length(self):
        batch = make_bart_collator(poisson_lambda=0.1, max_length=22)([counting_row(20)] * 50)
        for row in unpadded_inputs(batch):
            self.assertEqual([len(row), (row >= FIRST).sum(), row[-1]], [22, 14, make_tokenizer().eos_token_id])


@require_tokenizers
class SentenceShufflingTest(TestCasePlus):
    def orders(self, text, count=600, **options):
        collator = make_bart_collator(mask_ratio=0, **options)
        return Counter(collator.tokenizer.decode(row[1:-1]) for row in collator([text] * count)["input_ids"])

    def test_three_sentences_take_all_six_orders_equally_and_intact(self):
        sentences = [SENTENCES[0], " " + SENTENCES[1], " " + SENTENCES[2]]
        orders = self.orders("".join(sentences))
        self.assertEqual(set(orders), {"".join(order) for order in permutations(sentences)})
        np.testing.assert_allclose(list(orders.values()), 100, atol=35)

    def test_share_of_sentences(self):
        self.assertEqual(set(self.orders(TEXT, permute_sentence_ratio=0)), {TEXT})
        # Two of four sentences stay or swap, which makes the original order and six others.
        self.assertEqual(len(self.orders(TEXT, permute_sentence_ratio=0.5)), 7)
        self.assertEqual(len(self.orders(TEXT)), 24)

    def test_script_without_spaces(self):
        tokenizer = make_tokenizer()
        self.assertEqual(len(tokenizer.tokenize("天。地。")), 4)
        self.assertEqual(set(self.orders("天。地。", 40)), {"天。地。", "地。天。"})

    def test_vocabulary_that_does_not_record_spaces(self):
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", "a", "b"]
        tokenizer = BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})
        rows = make_bart_collator(tokenizer, mask_ratio=0)(["a. b b."] * 40)["input_ids"]
        self.assertEqual(set(map(tuple, rows)), {(2, 6, 5, 7, 7, 5, 3), (2, 7, 7, 5, 6, 5, 3)})

    @parameterized.expand(
        [
            (["»Komm her!«", " Er kam.", " „Gut.“", " Es kostet 3.50 Euro"],),
            (["« Viens ! »", " Il vint"],),
            (["「行こう。」", "彼は来た！", "３．５です"],),
            (["他来了。", "“好吗？”", "好吗?", "好"],),
            (["वह आया।", " ठीक है॥", " अब"],),
            (["هل أتى؟", " وہ آیا۔", " نعم"],),
            (["Τι κάνεις;", " Καλά.", " a; b"],),
            (["Նա եկավ։", " ሰላም ነው።", " သူလာသည်။", " ខ្ញុំទៅ។", " x"],),
            (["ฉันไปตลาด", " เขามาแล้ว"],),
        ]
    )
    def test_other_languages_in_bytes_and_in_pieces(self, sentences):
        text = "".join(sentences)
        pieces = ["<pad>", "</s>", "<unk>", "▁", *sorted(set(text) - {" "})]
        for tokenizer in (
            make_tokenizer(),
            ByT5Tokenizer(),
            T5Tokenizer([(each, 0.0) for each in pieces], extra_ids=0),
        ):
            found = SentenceSplitter(tokenizer)(np.array(tokenizer.encode(text, add_special_tokens=False)))
            self.assertEqual([tokenizer.decode(ids).strip() for ids in found], [each.strip() for each in sentences])

    def test_own_sentence_ends(self):
        orders = self.orders("Yes, it is! Yes", 40, sentence_end_ids=make_tokenizer().convert_tokens_to_ids([","]))
        self.assertEqual(set(orders), {"Yes, it is! Yes", " it is! YesYes,"})

    def test_shuffling_comes_before_masking(self):
        # One span hides two of six tokens. Only after shuffling can it hide the first and the last together.
        collator = make_bart_collator(mask_ratio=1 / 3, poisson_lambda=50, sentence_end_ids=[FIRST + 2])
        kept = {tuple(row[row >= FIRST] - FIRST) for row in collator([counting_row(6)] * 200)["input_ids"]}
        self.assertIn((3, 4, 1, 2), kept)


@require_tokenizers
class BartCollatorInterfaceTest(TestCasePlus):
    def test_all_forms_of_an_example_give_the_same_batch(self):
        tokenizer = make_tokenizer()
        ids, padded = tokenizer(TEXT)["input_ids"], tokenizer(TEXT, padding="max_length", max_length=99)
        expected = make_bart_collator()([TEXT])
        self.assertEqual(expected["labels"].tolist(), [ids])
        texts = [{"text": TEXT + "\n", "title": "a"}, {"body": TEXT, "id": 3}]
        for example in [*texts, ids, np.array(ids, dtype=np.int32), padded, padded["input_ids"]]:
            np.testing.assert_equal(make_bart_collator()([example]), expected)
        np.testing.assert_equal(make_bart_collator(text_column_name="body")([{"text": "a", "body": TEXT}]), expected)

    def test_special_tokens_in_the_text_are_only_text(self):
        tokenizer = make_tokenizer()
        label = make_bart_collator()(["a <mask> b </s> c <pad>"])["labels"][0]
        self.assertEqual(set(label[1:-1]) & set(tokenizer.all_special_ids), set())
        self.assertEqual(tokenizer.decode(label[1:-1]), "a <mask> b </s> c <pad>")

    def test_long_examples_are_cut_with_one_warning(self):
        logging.warning_once.cache_clear()
        with CaptureLogger(logging.get_logger("transformers.data")) as log:
            batch = make_bart_collator(max_length=12)([counting_row(30), counting_row(40)])
        self.assertEqual(batch["labels"].tolist(), [counting_row(10)] * 2)
        self.assertEqual(log.out.count("longer than 12 tokens"), 1)

    def test_fixed_shape(self):
        batch = make_bart_collator(max_length=64, pad_to_max_length=True)([TEXT, ""])
        self.assertEqual([array.shape for array in batch.values()], [(2, 64)] * 3)

    @require_torch
    def test_decoder_inputs_are_the_ones_bart_makes(self):
        from transformers.models.bart.modeling_bart import shift_tokens_right

        batch = make_bart_collator(decoder_start_token_id=2, return_tensors="pt")([TEXT, "Yes"])
        expected, used = shift_tokens_right(batch["labels"], make_tokenizer().pad_token_id, 2), batch["labels"] >= 0
        self.assertEqual(batch["decoder_input_ids"][used].tolist(), expected[used].tolist())

    def test_as_a_transform(self):
        dataset = Dataset.from_dict({"body": [TEXT, "Yes"], "id": [0, 1]}).with_transform(make_bart_collator())
        np.testing.assert_equal(dataset[:], {k: v.tolist() for k, v in make_bart_collator()([TEXT, "Yes"]).items()})
        self.assertNotEqual(dataset[0]["input_ids"], dataset[0]["input_ids"])
        batch = DataCollatorForSeq2Seq(make_tokenizer(), return_tensors="np")([dataset[0], dataset[1]])
        np.testing.assert_equal(batch["labels"], make_bart_collator()([TEXT, "Yes"])["labels"])

    def test_sources_of_randomness(self):
        def draw(collator):
            return collator([counting_row(60)])["input_ids"].tolist()

        seeded = make_bart_collator()
        self.assertIsNone(seeded.generator)
        self.assertEqual(draw(seeded), draw(make_bart_collator()))
        self.assertNotEqual(draw(seeded), draw(make_bart_collator()))
        draws = []
        for _ in range(2):
            seeded.generator = np.random.default_rng(5)
            np.random.seed(5)
            draws.append((draw(seeded), draw(make_bart_collator(seed=None))))
        self.assertEqual(*draws)

    @parameterized.expand(
        [
            ({"mask_ratio": 30}, [TEXT], "mask_ratio"),
            ({"permute_sentence_ratio": -1}, [TEXT], "permute_sentence_ratio"),
            ({"poisson_lambda": 0}, [TEXT], "poisson_lambda"),
            ({"max_length": 2}, [TEXT], "no room"),
            ({"pad_to_max_length": True}, [TEXT], "needs a `max_length`"),
            ({"tokenizer": ByT5Tokenizer()}, [TEXT], "mask_token"),
            ({}, [], "without examples"),
            ({}, [{"title": "a", "body": "b"}], r"\['title', 'body'\]"),
            ({"text_column_name": "body"}, [{"text": "a"}], "remove_unused_columns"),
            ({}, [{"text": "a"}, {"text": None}], "one is None"),
            ({}, [[1.5, 2.5]], "rows of token ids"),
        ]
    )
    def test_bad_input(self, options, examples, message):
        with self.assertRaisesRegex(ValueError, message):
            make_bart_collator(**options)(examples)
