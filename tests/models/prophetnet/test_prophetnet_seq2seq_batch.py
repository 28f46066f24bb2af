from pathlib import Path

from parameterized import parameterized

from transformers import ProphetNetTokenizer, logging
from transformers.testing_utils import CaptureLogger, TestCasePlus, require_torch


LONG = ["a b " * 600, "a"]


class ProphetNetSeq2SeqBatchTest(TestCasePlus):
    def make_tokenizer(self, vocab=("[PAD]", "[UNK]", "[SEP]", "a", "b"), **options):
        path = Path(self.get_auto_remove_tmp_dir(), "vocab.txt")
        path.write_text("\n".join(vocab), encoding="utf-8")
        return ProphetNetTokenizer(str(path), **options)

    def test_output(self):
        tokenizer = self.make_tokenizer()
        batch = tokenizer.prepare_seq2seq_batch(["a b", "b"], ["b", "a a a"])
        inputs = {"input_ids": [[3, 4, 2], [4, 2, 0]], "attention_mask": [[1, 1, 1], [1, 1, 0]]}
        self.assertEqual(dict(batch), {**inputs, "labels": [[4, 2, -100, -100], [3, 3, 3, 2]]})
        self.assertEqual(dict(tokenizer.prepare_seq2seq_batch(["a b", "b"])), inputs)

    @require_torch
    def test_positional_arguments_and_label_padding(self):
        prepare = self.make_tokenizer().prepare_seq2seq_batch
        batch = prepare(["a b a"], ["b"], 3, 4, "max_length", "pt", True, label_pad_token_id=0)
        self.assertEqual(batch["input_ids"].tolist(), [[3, 4, 2]])
        self.assertEqual(batch["labels"].tolist(), [[4, 2, 0, 0]])

    @parameterized.expand(
        [
            (None, {}, (512, 510), 0),
            (512, {}, (512, 510), 0),
            (512, {"max_length": 512}, (512, 510), 0),
            (512, {"max_length": 20}, (20, 20), 0),
            (512, {"max_length": 20, "max_target_length": 510}, (20, 510), 0),
            (512, {"max_target_length": 511}, (512, 510), 1),
            (512, {"max_length": 1024, "max_target_length": 56}, (512, 56), 1),
            (None, {"max_length": 1024, "max_target_length": 1024}, (512, 510), 1),
            (None, {"max_length": 1024, "padding": "max_length"}, (512, 510), 1),
            (None, {"pad_to_multiple_of": 8}, (512, 504), 0),
            (1024, {}, (1024, 1022), 0),
            (1024, {"max_length": 1024, "max_target_length": 600}, (1024, 600), 0),
            (1024, {"max_length": 2048}, (1024, 1022), 1),
            (64, {}, (64, 62), 0),
        ]
    )
    def test_lengths(self, model_max_length, options, lengths, warnings):
        tokenizer = self.make_tokenizer(model_max_length=model_max_length)
        logging.warning_once.cache_clear()
        with CaptureLogger(logging.get_logger("transformers")) as log:
            for _ in range(2):
                batch = tokenizer.prepare_seq2seq_batch(LONG, tgt_texts=LONG, return_tensors="np", **options)
        self.assertEqual((batch["input_ids"].shape[1], batch["labels"].shape[1]), lengths)
        self.assertEqual([batch["input_ids"][0, -1], batch["labels"][0, -1]], [tokenizer.sep_token_id] * 2)
        self.assertEqual(len(log.out.splitlines()), warnings)

    def test_padding_id_takes_positions_from_the_labels(self):
        tokenizer = self.make_tokenizer(vocab=("[UNK]", "[SEP]", "a", "[PAD]", "b"))
        self.assertEqual(len(tokenizer.prepare_seq2seq_batch(LONG, LONG)["labels"][0]), 507)

    def test_truncation_can_be_turned_off(self):
        batch = self.make_tokenizer().prepare_seq2seq_batch(LONG, LONG, truncation=False)
        self.assertEqual([len(batch["input_ids"][0]), len(batch["labels"][0])], [1201, 1201])
