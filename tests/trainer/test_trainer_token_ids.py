from unittest.mock import patch

from parameterized import parameterized

from transformers import (
    BigBirdConfig,
    BigBirdForMaskedLM,
    BigBirdTokenizer,
    DataCollatorWithPadding,
    Trainer,
    TrainingArguments,
)
from transformers.testing_utils import TestCasePlus, require_accelerate, require_tokenizers, require_torch


@require_torch
@require_accelerate
@require_tokenizers
class TokenIdsTest(TestCasePlus):
    def make_trainer(self, vocab_size, last_row, has_tokenizer=True):
        """The tokenizer has 12 tokens, and only the collator knows it. `last_row` is the third batch."""
        pieces = ["<pad>", "<s>", "</s>", "<unk>", "[CLS]", "[SEP]", "[MASK]", *"abcde"]
        tokenizer = BigBirdTokenizer(vocab=[(piece, 0.0) for piece in pieces])
        sizes = {"hidden_size": 12, "num_hidden_layers": 1, "intermediate_size": 12, "sep_token_id": 5}
        model = BigBirdForMaskedLM(BigBirdConfig(vocab_size=vocab_size, attention_type="original_full", **sizes))
        row = {"input_ids": [7, 8], "labels": [7, 8]}
        options = {"per_device_train_batch_size": 1, "num_train_epochs": 1, "train_sampling_strategy": "sequential"}
        args = TrainingArguments(self.get_auto_remove_tmp_dir(), use_cpu=True, **options)
        collator = DataCollatorWithPadding(tokenizer) if has_tokenizer else None
        return Trainer(model, args, collator, train_dataset=[row, row, row | last_row])

    @parameterized.expand(["input_ids", "labels"])
    def test_late_id_is_refused_before_the_model_sees_it(self, name):
        trainer, calls = self.make_trainer(9, {name: [7, 10]}), []
        trainer.model.register_forward_pre_hook(lambda *_: calls.append(None))
        with self.assertRaisesRegex(ValueError, r" 9 .* 12 .*len\(tokenizer\)"):
            trainer.train()
        self.assertEqual(len(calls), 2)

    def test_prediction_without_labels(self):
        with self.assertRaisesRegex(ValueError, " 9 .* 12 "):
            self.make_trainer(9, {}).predict([{"input_ids": [7, 10]}])

    def test_late_id_without_a_tokenizer(self):
        with self.assertRaisesRegex(ValueError, " 9 .* 11 "):
            self.make_trainer(9, {"input_ids": [7, 10]}, has_tokenizer=False).train()

    def test_larger_tokenizer_whose_last_ids_are_not_used(self):
        self.assertEqual(self.make_trainer(9, {}).train().global_step, 3)

    def test_the_advice_works_and_only_the_first_batch_is_read(self):
        trainer = self.make_trainer(9, {"input_ids": [7, 10]})
        trainer.model.resize_token_embeddings(12)
        check = trainer._token_ids
        with patch.object(check, "_raise_if_beyond", wraps=check._raise_if_beyond) as reads:
            self.assertEqual(trainer.train().global_step, 3)
        self.assertEqual(reads.call_count, 1)
