"""With block padding and the fix for short batches together, BigBird trains on texts of any length."""

from parameterized import parameterized

from tests.models.big_bird.big_bird_test_models import tiny_model, tiny_tokenizer
from transformers import DataCollatorForLanguageModeling, Trainer, TrainingArguments, logging
from transformers.testing_utils import TestCasePlus, require_torch_gpu


class MixedLengthsTest(TestCasePlus):
    def train_on_mixed_lengths(self, multiple, **arguments):
        tokenizer = tiny_tokenizer()
        model = tiny_model(block_size=64, num_random_blocks=3, max_position_embeddings=4096, num_hidden_layers=1)
        rows = [tokenizer("a " * (length - 2)) for length in (130, 4096, 704, 900)]
        collator = DataCollatorForLanguageModeling(tokenizer=tokenizer, pad_to_multiple_of=multiple)
        arguments = {"use_cpu": True, "save_strategy": "no", "train_sampling_strategy": "sequential"} | arguments
        args = TrainingArguments(self.get_auto_remove_tmp_dir(), per_device_train_batch_size=1, **arguments)
        trainer = Trainer(model, args, collator, rows)

        seen = []

        def record(layer, args, kwargs):
            seen.append((args[0].shape[1], "full" if kwargs["band_mask"] is None else "sparse"))

        model.bert.encoder.layer[0].register_forward_pre_hook(record, with_kwargs=True)
        with self.assertNoLogs(logging.get_logger("transformers.models.big_bird"), "WARNING"):
            loss = trainer.train().training_loss
        self.assertGreater(loss, 0)
        self.assertEqual(model.bert.attention_type, "block_sparse")
        return seen

    @parameterized.expand(
        [
            (None, [(192, "full"), (4096, "sparse"), (704, "full"), (960, "sparse")]),
            ("block_sparse", [(768, "sparse"), (4096, "sparse"), (768, "sparse"), (960, "sparse")]),
        ]
    )
    def test_masked_lm_on_texts_of_130_to_4096_tokens(self, multiple, expected):
        self.assertEqual(self.train_on_mixed_lengths(multiple, num_train_epochs=1), expected)

    @require_torch_gpu
    def test_masked_lm_on_a_gpu(self):
        seen = self.train_on_mixed_lengths(None, max_steps=2, use_cpu=False, bf16=True, activation_checkpointing=True)
        self.assertEqual(seen[-1][1], "sparse")
