"""Each objective's noise against its definition. Rows count upwards, so every token shows where it came from."""

import unittest
from collections import Counter
from functools import cache

import numpy as np
from parameterized import parameterized

from transformers import DataCollatorForT5MLM, MBart50Tokenizer, MBartTokenizer, T5Tokenizer
from transformers.data.byte_level_tokenizer_training import train_byte_level_tokenizer
from transformers.pretraining.objectives.bart import BartDenoising
from transformers.pretraining.objectives.base import make_arrays, make_batch
from transformers.pretraining.objectives.prefix_lm import PrefixLM
from transformers.pretraining.objectives.span import SpanCorruption
from transformers.pretraining.objectives.ul2 import DENOISERS, UL2


FIRST = 10_000


@cache
def t5_tokenizer():
    """Like t5-small's, it has 100 sentinels and spells a prefix in several tokens."""
    pieces = ["<pad>", "</s>", "<unk>", "▁[", "]", "NL", "U", "G", "S", "2"]
    return T5Tokenizer(vocab=[(each, 0.0) for each in pieces + [f"<extra_id_{n}>" for n in range(99, -1, -1)]])


def batches(objective, length, count, size=8):
    raw, generator = objective.lengths(length)[0], np.random.default_rng(0)
    rows = np.tile(np.arange(FIRST, FIRST + raw), (size, 1))
    return raw, [
        {name: ids.numpy() for name, ids in make_batch(objective, rows, generator).items()} for _ in range(count)
    ]


def hidden_spans(labels):
    """As (start, length), from labels with sentinels."""
    runs = np.split(labels, np.flatnonzero(labels < FIRST))
    return [(run[1] - FIRST, len(run) - 1) for run in runs if len(run) > 1]


def distance_from_uniform(values, low, high):
    """Kolmogorov and Smirnov's."""
    grid = np.arange(low, high + 1)
    return np.abs(np.searchsorted(np.sort(values), grid, "right") / len(values) - (grid - low + 1) / len(grid)).max()


class UL2Test(unittest.TestCase):
    @parameterized.expand([(16,), (64,), (512,), (1024,)])
    def test_every_example_fits_and_gives_back_its_whole_row(self, length):
        objective, tokenizer = UL2(t5_tokenizer()), t5_tokenizer()
        sentinels = tokenizer.convert_tokens_to_ids([f"<extra_id_{n}>" for n in range(100)])
        for _, task in objective.tasks().values():
            raw = objective.lengths(length)[0]
            batch = make_batch(task, np.tile(np.arange(FIRST, FIRST + raw), (4, 1)), np.random.default_rng(length))
            self.assertLessEqual(batch["input_ids"].shape[1], length)
            self.assertLessEqual(batch["labels"].shape[1], objective.lengths(length)[1])
            prefix = tokenizer.encode(task.denoiser.prefix, add_special_tokens=False)
            for inputs, labels in zip(batch["input_ids"].numpy(), batch["labels"].numpy()):
                spans, restored = dict(zip(sentinels, hidden_spans(labels))), []
                self.assertEqual(labels[labels < FIRST][: len(spans) + 1].tolist(), [*spans, 1])
                for token in inputs[inputs != 0].tolist():
                    start, size = spans.get(token, (token - FIRST, 1))
                    restored += range(FIRST + start, FIRST + start + size)
                self.assertEqual(restored, [*prefix, *range(FIRST, FIRST + raw), 1])

    @parameterized.expand([(text,) for text in DENOISERS[:-1]])
    def test_density_span_lengths_and_positions(self, text):
        span, density = map(float, text.split(",")[1:3])
        raw, found = batches(UL2(t5_tokenizer(), [text, "[S2S],tail,0.25,1e-12"]), 512, 1, size=1000)
        rows = [hidden_spans(labels) for labels in found[0]["labels"]]
        self.assertEqual({sum(size for _, size in row) for row in rows}, {round(raw * density)})
        self.assertEqual({len(row) for row in rows}, {round(round(raw * density) / span)})
        sizes = np.array([size for row in rows for _, size in row])
        if len(rows[0]) > 1:
            # A uniform split of n tokens into k runs gives a run of one with this chance.
            self.assertAlmostEqual((sizes == 1).mean(), (len(rows[0]) - 1) / (round(raw * density) - 1), delta=0.01)
            hidden = found[0]["labels"][found[0]["labels"] >= FIRST] - FIRST
            self.assertAlmostEqual((hidden < raw / 2).mean(), 0.5, delta=0.02)
        else:
            self.assertLess(distance_from_uniform([row[0][0] for row in rows], 0, raw - sizes[0]), 0.05)

    def test_the_tail_is_a_quarter_on_average(self):
        raw, found = batches(UL2(t5_tokenizer(), DENOISERS[-1:]), 512, 1000, size=2)
        starts, sizes = np.array([hidden_spans(labels) for batch in found for labels in batch["labels"]])[:, 0].T
        self.assertEqual(set(starts + sizes), {raw})
        self.assertAlmostEqual(sizes.mean() / raw, 0.25, delta=0.015)
        self.assertLess(distance_from_uniform(starts, round((raw - 1) / 2), raw - 1), 0.05)

    def test_shares_and_padding(self):
        _, found = batches(UL2(t5_tokenizer()), 512, 600, size=16)
        prefixes = Counter(t5_tokenizer().decode(batch["input_ids"][0, :4]) for batch in found)
        for prefix, share in {"[NLU]": 0.4, "[NLG]": 0.4, "[S2S": 0.2}.items():
            self.assertAlmostEqual(prefixes[prefix] / len(found), share, delta=0.06)
        for name, padding in (("input_ids", 0), ("labels", -100)):
            ids = np.concatenate([batch[name].ravel() for batch in found])
            self.assertLess((ids == padding).mean(), 0.02)
        for batch in found:
            self.assertTrue((batch.get("attention_mask", 1) == (batch["input_ids"] != 0)).all())

    def test_with_too_few_sentinels_the_density_stays_and_spans_grow(self):
        objective = UL2(t5_tokenizer(), ["[NLG],3,0.5"])
        raw, [batch] = batches(objective, 512, 1)
        spans = hidden_spans(batch["labels"][0])
        self.assertEqual((len(spans), sum(size for _, size in spans)), (100, round(raw / 2)))
        self.assertIn(f"{round(raw / 2) / 100:.1f}", objective.summary(512))

    @parameterized.expand(
        [([],), (["3,0.15"],), (["[NLU],0,0.15"],), (["[NLU],3,15"],), (["[NLU],3,nan"],), (["[S2S],tail,0.6"],)]
        + [(["[NLU],3,0.15,0"],), (["[NLU],3,0.15,1,1"],), (["[NLU],3,0.15"] * 2,), (["[x],3,0.15", "[y],8,0.15"],)]
    )
    def test_bad_denoisers(self, denoisers):
        with self.assertRaisesRegex(ValueError, "--denoisers"):
            UL2(t5_tokenizer(), denoisers)


class PrefixLMTest(unittest.TestCase):
    def test_the_cut_is_uniform_and_both_parts_end_in_eos(self):
        raw, [batch] = batches(PrefixLM(t5_tokenizer()), 32, 1, size=2000)
        cuts = batch["attention_mask"].sum(1) - 1
        self.assertEqual((raw, set(cuts)), (32, set(range(1, 32))))
        self.assertLess(distance_from_uniform(cuts, 1, 31), 0.04)
        for inputs, labels, cut in zip(batch["input_ids"].tolist(), batch["labels"].tolist(), cuts):
            self.assertEqual(inputs, [*range(FIRST, FIRST + cut), 1] + [0] * (31 - cut))
            self.assertEqual(labels, [*range(FIRST + cut, FIRST + raw), 1] + [-100] * (cut - 1))


class BartTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.tokenizer = train_byte_level_tokenizer(["A <s> cat sat on the <mask> mat.", "Der Hund schläft."], 290)

    def test_a_trained_tokenizer_is_laid_out_as_barts(self):
        tokenizer, text = self.tokenizer, "Ünïcode\n\t  天"
        ids = [getattr(tokenizer, f"{role}_token_id") for role in ("bos", "pad", "eos", "unk", "mask")]
        self.assertEqual(ids, [0, 1, 2, 3, len(tokenizer) - 1])
        self.assertEqual(tokenizer.decode(tokenizer.encode(text)), f"<s>{text}</s>")
        self.assertEqual(tokenizer.encode("A <mask>")[-3:], [tokenizer.convert_tokens_to_ids("A"), ids[-1], 2])

    def test_density_span_lengths_and_positions(self):
        raw, [batch] = batches(BartDenoising(self.tokenizer), 512, 1, size=200)
        self.assertTrue((batch["labels"] == [0, *range(FIRST, FIRST + 510), 2]).all())
        inputs, lengths = batch["input_ids"], batch["attention_mask"].sum(1)
        self.assertTrue((inputs[:, 0] == 0).all() and (inputs[np.arange(200), lengths - 1] == 2).all())
        self.assertEqual(set((inputs >= FIRST).sum(1)), {raw - 153})
        self.assertAlmostEqual(153 * 200 / (inputs == self.tokenizer.mask_token_id).sum(), 3.0, delta=0.1)
        self.assertLess(distance_from_uniform(inputs[inputs >= FIRST] - FIRST, 0, raw - 1), 0.01)

    def test_rows_have_the_frame_that_mbarts_tokenizers_give(self):
        for tokenizer in (MBartTokenizer(src_lang="de_DE"), MBart50Tokenizer(src_lang="de_DE")):
            _, [batch] = batches(BartDenoising(tokenizer), 16, 1)
            labels = batch["labels"][0]
            self.assertEqual((len(labels), labels[labels < FIRST].tolist()), (16, tokenizer.encode("")))


class SpanCorruptionTest(unittest.TestCase):
    @parameterized.expand([(length, roll) for length in (2, 9, 70, 568) for roll in (False, True)])
    def test_a_rows_noise_does_not_depend_on_the_rows_beside_it(self, length, roll):
        objective = SpanCorruption(DataCollatorForT5MLM(t5_tokenizer(), random_roll=roll))
        rows = np.arange(FIRST, FIRST + 5 * length).reshape(5, length)
        together = objective._corrupt_each(list(rows), [np.random.default_rng(seed) for seed in range(5)])
        alone = [make_arrays(objective, row[None], np.random.default_rng(seed)) for seed, row in enumerate(rows)]
        np.testing.assert_equal(together, alone)
