import itertools
import pickle
import random
import unittest
from collections import Counter

import numpy as np
from parameterized import parameterized

from transformers import (
    AutoTokenizer,
    ByT5Tokenizer,
    DataCollatorForT5MLM,
    T5Tokenizer,
    compute_input_and_target_lengths,
    is_torch_available,
)
from transformers.data.denoising.spans import hide_spans
from transformers.testing_utils import require_tokenizers, require_torch, slow


if is_torch_available():
    import torch

EOS = 1
PIECES = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), ("▁", -1.0), ("a", -2.0)]
SENTINELS = list(range(9999, 9000, -1))


def make_collator(**kwargs):
    return DataCollatorForT5MLM(T5Tokenizer(), **{"sentinel_ids": SENTINELS, "return_tensors": "np", **kwargs})


def weave(inputs, labels):
    """The row that `inputs` and `labels` were made from, and its mask."""
    assert inputs[-1] == labels[-1] == EOS
    spans = {}
    for token in labels[:-1]:
        if token > 9000:
            span = spans[token] = []
        else:
            span.append(token)
    assert list(spans) == [token for token in inputs if token > 9000] == SENTINELS[: len(spans)]
    assert all(spans.values())
    row = [each for token in inputs[:-1] for each in spans.get(token, [token])]
    return row, [token in spans for token in inputs[:-1] for _ in spans.get(token, [token])]


def unpadded(batch):
    masks = batch.get("attention_mask", np.ones_like(batch["input_ids"]))
    for inputs, mask, labels in zip(batch["input_ids"], masks, batch["labels"]):
        assert not inputs[mask == 0].any()
        yield inputs[mask == 1].tolist(), labels[labels != -100].tolist()


@require_tokenizers
class SpanCorruptionTest(unittest.TestCase):
    @parameterized.expand(
        [
            (64, 0.2, 2, 70, 22),
            (128, 0.15, 3, 141, 29),
            (512, 0.15, 3, 568, 114),
            (1024, 0.15, 3, 1137, 229),
        ]
    )
    def test_lengths(self, inputs, density, span, raw, labels):
        self.assertEqual(compute_input_and_target_lengths(inputs, density, span), (raw, labels))
        batch = make_collator(noise_density=density, mean_noise_span_length=span)([[5] * raw] * 2)
        shapes = {name: array.shape for name, array in batch.items()}
        self.assertEqual(shapes, {"input_ids": (2, inputs), "labels": (2, labels)})

    def test_labels_do_not_outgrow_inputs_at_half_density(self):
        self.assertEqual(compute_input_and_target_lengths(512, 0.5, 3), (766, 512))

    def test_worked_example(self):
        tokens, starts, stops = np.array([10, 11, 12, 13, 14, 15, EOS]), np.array([2, 5]), np.array([4, 6])
        (inputs, _), (labels, _) = hide_spans(tokens, starts, stops, np.array([6]), np.array([999, 998]))
        self.assertEqual(inputs.tolist(), [10, 11, 999, 14, 998, EOS])
        self.assertEqual(labels.tolist(), [999, 12, 13, 998, 15, EOS])

    def test_weaving_gives_any_rows_back(self):
        rng, tokenizer = random.Random(0), T5Tokenizer()
        for case in range(400):
            density, span = rng.choice([0.5, rng.uniform(0.01, 0.99)]), rng.choice([1, 2, rng.uniform(1, 20)])
            roll, longest = rng.random() < 0.5, rng.choice([1, 4, 30, 300])
            lengths = [rng.randint(0, longest) for _ in range(rng.randint(1, 6))]
            rows = [[rng.randrange(50) for _ in range(each)] for each in rng.choice([lengths, lengths[:1] * 3])]
            batch = DataCollatorForT5MLM(tokenizer, density, span, roll, SENTINELS, case, "np")(rows)
            for row, pair in zip(rows, unpadded(batch), strict=True):
                woven, mask = weave(*pair)
                self.assertEqual(woven, row, case)
                masked = min(max(round(len(row) * density), 1), max(len(row) - 1, 0))
                spans = min(max(round(masked / span), 1), masked, len(row) - masked)
                self.assertEqual(sum(mask), masked, case)
                self.assertEqual(sum(now and not mask[index - 1] for index, now in enumerate(mask)), spans, case)
                if masked and not roll:
                    self.assertEqual((mask[0], mask[-1]), (False, True), case)

    def test_every_allowed_mask_is_equally_likely(self):
        # 5 masked and 5 kept tokens in 3 runs each can be laid out in 6 × 6 ways. The longer rows must not matter.
        collator = make_collator(noise_density=0.5, mean_noise_span_length=1.7, seed=0)
        batch = collator([[5] * 10] * 7200 + [[5] * 40])
        counts = Counter(tuple(weave(*pair)[1]) for pair in itertools.islice(unpadded(batch), 7200))
        self.assertEqual(len(counts), 36)
        # The 99.9th percentile of chi-squared with 35 degrees of freedom.
        self.assertLess(sum((count - 200) ** 2 / 200 for count in counts.values()), 66.6)

    def test_span_lengths_at_t5s_settings(self):
        masks = [weave(*pair)[1] for pair in unpadded(make_collator(seed=0)([[5] * 568] * 300))]
        lengths = np.array([len(list(run)) for mask in masks for hidden, run in itertools.groupby(mask) if hidden])
        self.assertAlmostEqual(lengths.mean(), 85 / 28)
        # A span ends after each token with the chance that one of the 27 cuts falls on that one of the 84 places.
        self.assertAlmostEqual((lengths == 1).mean(), 27 / 84, delta=0.015)
        self.assertAlmostEqual((lengths == 2).mean(), 57 / 84 * 27 / 83, delta=0.015)

    def test_rotation_masks_every_position_alike(self):
        masks = [weave(*pair)[1] for pair in unpadded(make_collator(random_roll=True, seed=0)([[5] * 12] * 4000))]
        np.testing.assert_allclose(np.mean(masks, axis=0), 2 / 12, atol=0.02)

    @require_torch
    def test_forms_of_examples_agree(self):
        rows = [list(range(10, 40)), list(range(10, 22))]
        expected = make_collator(seed=3)(rows)
        padded = [{"input_ids": [0, *row], "attention_mask": [0] + [1] * len(row)} for row in rows]
        arrays = [{"input_ids": np.array(row, dtype=np.uint16)} for row in rows]
        for examples in (padded, arrays, [torch.tensor(row) for row in rows]):
            batch = pickle.loads(pickle.dumps(make_collator(seed=3, return_tensors="pt")))(examples)
            self.assertEqual(batch.keys(), expected.keys())
            for name, tensor in batch.items():
                self.assertEqual((tensor.dtype, tensor.tolist()), (torch.int64, expected[name].tolist()))

    def test_bad_input_is_explained(self):
        for call, message in [
            (lambda: make_collator(noise_density=15), "between 0 and 1"),
            (lambda: make_collator(mean_noise_span_length=0), "at least 1"),
            (lambda: compute_input_and_target_lengths(2, 0.15, 3), "at least 3"),
            (lambda: make_collator()([{"text": "a"}]), "Tokenize"),
            (lambda: make_collator()([{"input_ids": [[1, 2]]}]), "one row of token ids"),
            (lambda: make_collator()(["text"]), "one row of token ids"),
        ]:
            self.assertRaisesRegex(ValueError, message, call)


@require_tokenizers
class SentinelTest(unittest.TestCase):
    def first_sentinels(self, tokenizer):
        batch = DataCollatorForT5MLM(tokenizer, 0.5, 1, return_tensors="np")([[4] * 6])
        return batch["labels"][0, 0:6:2].tolist()

    @slow
    def test_t5_small(self):
        tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
        self.assertEqual(self.first_sentinels(tokenizer), [32099, 32098, 32097])

    def test_t5_and_umt5_count_down(self):
        self.assertEqual(self.first_sentinels(T5Tokenizer(extra_ids=300)), [303, 302, 301])

    def test_added_sentinels_count_up(self):
        self.assertEqual(self.first_sentinels(T5Tokenizer(vocab=PIECES)), [5, 6, 7])

    def test_newly_trained_tokenizer(self):
        tokenizer = T5Tokenizer().train_new_from_iterator(["some words to learn from"] * 9, vocab_size=130)
        names = tokenizer.convert_ids_to_tokens(self.first_sentinels(tokenizer))
        self.assertEqual(names, ["<extra_id_0>", "<extra_id_1>", "<extra_id_2>"])

    @parameterized.expand([0, 100])
    def test_mt5_uses_its_own_pieces(self, extra_ids):
        vocab = PIECES + [(f"▁<extra_id_{number}>", 0.0) for number in reversed(range(100))]
        self.assertEqual(self.first_sentinels(T5Tokenizer(vocab=vocab, extra_ids=extra_ids)), [104, 103, 102])

    def test_byt5(self):
        self.assertEqual(self.first_sentinels(ByT5Tokenizer()), [258, 257, 256])
        labels = DataCollatorForT5MLM(ByT5Tokenizer(), return_tensors="np")([[100] * 1137])["labels"][0]
        sentinels = {*labels.tolist()} - {100, 1}
        self.assertEqual((len(sentinels), sentinels & {*range(3, 3 + 0xF5)}), (57, set()))

    def test_none_or_too_few(self):
        with self.assertRaisesRegex(ValueError, "no sentinel"):
            DataCollatorForT5MLM(T5Tokenizer(vocab=PIECES, extra_ids=0))
        collator = DataCollatorForT5MLM(T5Tokenizer(), return_tensors="np")
        raw, _ = compute_input_and_target_lengths(2048, 0.15, 3)
        self.assertRaisesRegex(ValueError, "needs 114 sentinel", collator.check_length, raw)
        self.assertRaisesRegex(ValueError, "needs 114 sentinel", collator, [[4] * raw])

    def test_rotation_needs_one_more(self):
        self.assertEqual(make_collator().check_length(568), 28)
        self.assertEqual(make_collator(random_roll=True).check_length(568), 29)
