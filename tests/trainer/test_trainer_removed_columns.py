from itertools import product

from datasets import Dataset
from parameterized import parameterized

from transformers import BertConfig, is_torch_available
from transformers.testing_utils import TestCasePlus, require_accelerate, require_torch


if is_torch_available():
    import torch

    from transformers import BertForMaskedLM, Trainer, TrainingArguments


TEXT_ROWS = [{"text": "abc", "labels": [1, 2, 3]}] * 4
DATASET_KINDS = {
    "list": list,
    "table": Dataset.from_list,
    "transformed": lambda rows: Dataset.from_list(rows).with_transform(dict),
    "stream": lambda rows: Dataset.from_list(rows).to_iterable_dataset(),
}


def collate_text(rows, read=lambda row: row["text"]):
    ids = torch.tensor([[ord(letter) % 8 for letter in read(row)] for row in rows])
    return {"input_ids": ids, "labels": torch.tensor([row["labels"] for row in rows])}


@require_torch
@require_accelerate
class RemovedColumnsTest(TestCasePlus):
    def make_trainer(self, container, collator=collate_text, **options):
        config = BertConfig(vocab_size=8, hidden_size=12, intermediate_size=8, num_hidden_layers=1)
        args = TrainingArguments(
            self.get_auto_remove_tmp_dir(), max_steps=2, save_strategy="no", use_cpu=True, **options
        )
        dataset = DATASET_KINDS[container](TEXT_ROWS)
        return Trainer(BertForMaskedLM(config), args, collator, train_dataset=dataset, eval_dataset=dataset)

    @parameterized.expand(DATASET_KINDS)
    def test_error_names_the_column_and_the_flag(self, container):
        trainer = self.make_trainer(container)
        for run in (trainer.train, trainer.evaluate, lambda: trainer.predict(trainer.eval_dataset)):
            with self.assertRaisesRegex(ValueError, "'text'.*remove_unused_columns"):
                run()

    @parameterized.expand([("table", "train"), ("table", "evaluate"), ("list", "evaluate"), ("stream", "train")])
    def test_error_in_a_worker(self, container, method):
        with self.assertRaisesRegex(ValueError, "'text'.*remove_unused_columns"):
            getattr(self.make_trainer(container, dataloader_num_workers=1), method)()

    @parameterized.expand(DATASET_KINDS)
    def test_the_flag_mends_it(self, container):
        self.assertEqual(self.make_trainer(container, remove_unused_columns=False).train().global_step, 2)

    @parameterized.expand(DATASET_KINDS)
    def test_collator_that_can_do_without_the_column_does_not_get_it(self, container):
        seen = set()

        def optional(rows):
            seen.update(*rows)
            return collate_text(rows, lambda row: row.get("text", "xyz"))

        self.assertEqual(self.make_trainer(container, optional).train().global_step, 2)
        self.assertEqual(seen, {"labels"})

    @parameterized.expand(product(("list", "table"), (KeyError, TypeError)))
    def test_other_errors_stay_and_get_one_hint(self, container, kind):
        read = (lambda row: row["txet"]) if kind is KeyError else (lambda row: row.get("text"))
        trainer = self.make_trainer(container, lambda rows: collate_text(rows, read))
        with self.assertLogs("transformers.trainer_removed_columns", "WARNING") as logs, self.assertRaises(kind):
            trainer.train()
        self.assertEqual(len(logs.records), 1)
