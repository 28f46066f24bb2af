import itertools

import numpy as np
from parameterized import parameterized

from transformers import (
    DataCollatorForLanguageModeling,
    DataCollatorForMultipleChoice,
    DataCollatorForSeq2Seq,
    DataCollatorForTokenClassification,
    DataCollatorWithPadding,
    is_torch_available,
)
from transformers.testing_utils import TestCasePlus, require_torch


if is_torch_available():
    import torch

    from tests.models.big_bird.big_bird_test_models import pegasus_tokenizer, tiny_model, tiny_tokenizer


COLLATORS = [
    (DataCollatorForMultipleChoice, "pt"),
    *itertools.product(
        [
            DataCollatorWithPadding,
            DataCollatorForTokenClassification,
            DataCollatorForSeq2Seq,
            DataCollatorForLanguageModeling,
        ],
        ["pt", "np"],
    ),
]


def rows_for(collator_class, length):
    if collator_class is DataCollatorForMultipleChoice:
        return [{"input_ids": [[7] * length, [7] * 3], "label": 0}]
    if collator_class in (DataCollatorForTokenClassification, DataCollatorForSeq2Seq):
        return [{"input_ids": [7] * size, "labels": [1] * size} for size in (3, length)]
    return [{"input_ids": [7] * size} for size in (3, length)]


@require_torch
class BlockPaddingTest(TestCasePlus):
    def width(self, collator, length):
        batch = collator(rows_for(type(collator), length))
        self.assertEqual(batch["attention_mask"].sum(), length + 3)
        if "labels" in batch and batch["labels"].ndim == 2:
            self.assertEqual(batch["labels"].shape, batch["input_ids"].shape)
            self.assertTrue((batch["labels"][batch["attention_mask"] == 0] == -100).all())
        return batch["input_ids"].shape[-1]

    @parameterized.expand(COLLATORS)
    def test_lengths_with_only_a_tokenizer(self, collator_class, return_tensors):
        tokenizer = tiny_tokenizer(model_max_length=4096)
        for multiple, expected in [
            (None, {130: 192, 704: 704, 3900: 3904, 4096: 4096, 4100: 4100}),
            ("block_sparse", {130: 768, 704: 768, 705: 768, 769: 832, 3900: 3904, 4096: 4096}),
            (1, {130: 130}),
            (100, {130: 200}),
        ]:
            collator = collator_class(tokenizer, pad_to_multiple_of=multiple, return_tensors=return_tensors)
            self.assertEqual({length: self.width(collator, length) for length in expected}, expected)
            self.assertEqual(collator.pad_to_multiple_of, multiple)

    @parameterized.expand(COLLATORS)
    def test_other_tokenizers_have_no_default(self, collator_class, return_tensors):
        self.assertEqual(self.width(collator_class(pegasus_tokenizer(), return_tensors=return_tensors), 130), 130)

    @parameterized.expand(
        [
            ({}, None, 24),
            ({}, "block_sparse", 64),
            ({"num_random_blocks": 2}, "block_sparse", 80),
            ({"attention_type": "original_full"}, None, 20),
            ({"is_decoder": True}, None, 20),
            ({"max_position_embeddings": 22}, None, 20),
        ]
    )
    def test_config_decides(self, config, multiple, expected):
        for family, tokenizer in [("big_bird", tiny_tokenizer()), ("bigbird_pegasus", pegasus_tokenizer())]:
            collator = DataCollatorForSeq2Seq(tokenizer, tiny_model(family, **config), pad_to_multiple_of=multiple)
            self.assertEqual(self.width(collator, 20), expected)

    def test_checkpoint_name_as_model_leaves_it_to_the_tokenizer(self):
        self.assertEqual(self.width(DataCollatorForSeq2Seq(tiny_tokenizer(), model="a/checkpoint"), 130), 192)

    @parameterized.expand([(None, 10, 16), ("block_sparse", 10, 16), (None, 98, 98)])
    def test_targets_get_whole_blocks_at_most(self, multiple, length, expected):
        model = tiny_model("bigbird_pegasus", max_position_embeddings=100)
        collator = DataCollatorForSeq2Seq(pegasus_tokenizer(), model, pad_to_multiple_of=multiple)
        batch = collator([{"input_ids": [7] * 20, "labels": [8] * length}])
        self.assertEqual(batch["labels"].tolist(), [[8] * length + [-100] * (expected - length)])
        self.assertTrue(model(**batch).loss.isfinite())

    @parameterized.expand([(list, "pt"), (tuple, "np"), (np.array, "np"), (lambda row: torch.tensor(row), "pt")])
    def test_bare_rows_get_an_attention_mask(self, make_row, return_tensors):
        collator = DataCollatorForLanguageModeling(tiny_tokenizer(), return_tensors=return_tensors)
        batch = collator([make_row([7] * 130)] * 2)
        self.assertEqual(batch["attention_mask"].tolist(), [[1] * 130 + [0] * 62] * 2)

    def test_columns_and_single_examples(self):
        collator = DataCollatorWithPadding(tiny_tokenizer())
        self.assertEqual(collator({"input_ids": [[7] * 130, [7]]})["input_ids"].shape, (2, 192))
        self.assertEqual(collator({"input_ids": torch.full((2, 130), 7)})["input_ids"].shape, (2, 192))
        self.assertEqual(collator({"input_ids": [7] * 130})["input_ids"].shape, (192,))

    def test_default_keeps_columns_aligned_that_nothing_would_pad(self):
        tokenizer = tiny_tokenizer()
        batch = DataCollatorWithPadding(tokenizer)([{"input_ids": [7] * 130, "labels": [7] * 130}] * 2)
        self.assertEqual(batch["input_ids"].shape, batch["labels"].shape)

        row = tokenizer("a b c", return_offsets_mapping=True)
        collator = DataCollatorForLanguageModeling(
            tokenizer, whole_word_mask=True, mask_replace_prob=1, random_replace_prob=0
        )
        self.assertEqual(collator([row])["labels"].shape, (1, 5))

    def test_exact_lengths_stay_exact(self):
        tokenizer = tiny_tokenizer()
        self.assertEqual(self.width(DataCollatorForSeq2Seq(tokenizer, padding="max_length", max_length=99), 20), 99)
        batch = DataCollatorWithPadding(tokenizer, padding=False)([{"input_ids": [7] * 20}])
        self.assertEqual(batch["input_ids"].shape, (1, 20))

    def test_block_sparse_rounds_max_length_up(self):
        settings = {"padding": "max_length", "max_length": 1000, "pad_to_multiple_of": "block_sparse"}
        self.assertEqual(self.width(DataCollatorForSeq2Seq(tiny_tokenizer(), **settings), 20), 1024)

    def test_errors(self):
        tokenizer, full = tiny_tokenizer(model_max_length=512), tiny_model(attention_type="original_full")
        for settings, message in [
            ({}, "needs 768 positions for a batch of 20 tokens, but the model has 512"),
            ({"model": tiny_model(max_position_embeddings=56)}, "needs 64 positions .* has 56"),
            ({"model": full}, "needs a BigBird or BigBirdPegasus encoder"),
            ({"tokenizer": pegasus_tokenizer()}, "Give such a model to `Trainer`"),
            ({"padding": False}, "no effect without padding"),
            ({"pad_to_multiple_of": "sparse"}, "must be an integer.* not 'sparse'"),
        ]:
            collator = DataCollatorForSeq2Seq(
                **{"tokenizer": tokenizer, "pad_to_multiple_of": "block_sparse"} | settings
            )
            with self.subTest(message), self.assertRaisesRegex(ValueError, message):
                self.width(collator, 20)
