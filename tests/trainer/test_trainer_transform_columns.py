import unittest

from transformers import TrainingArguments, is_torch_available
from transformers.testing_utils import TestCasePlus, require_torch
from transformers.utils import is_datasets_available


if is_torch_available() and is_datasets_available():
    import torch
    from datasets import Dataset

    from transformers import Trainer

    class Classifier(torch.nn.Linear):
        def forward(self, input_ids, labels=None):
            return {"loss": self.weight.sum()}


def tokenize(texts):
    return [list(text.encode()) for text in texts]


@require_torch
@unittest.skipUnless(is_datasets_available(), "needs datasets")
class TransformColumnsTest(TestCasePlus):
    def first_row(self, columns, transform, /, **layout):
        """What the collator gets, in training and in evaluation."""
        dataset = Dataset.from_dict({name: [value] for name, value in columns.items()})
        dataset.set_transform(transform, **layout)
        args = TrainingArguments(self.get_auto_remove_tmp_dir(), use_cpu=True)
        trainer = Trainer(Classifier(1, 1), args, lambda rows: rows[0], dataset, dataset)
        row = next(iter(trainer.get_train_dataloader()))
        self.assertEqual(next(iter(trainer.get_eval_dataloader())), row)
        self.assertIs(dataset.format["format_kwargs"]["transform"], transform)
        return row

    def test_raw_text(self):
        row = self.first_row({"text": "a"}, lambda rows: {**rows, "input_ids": tokenize(rows["text"]), "size": [1]})
        self.assertEqual(row, {"input_ids": [97]})

    def test_raw_text_with_a_label(self):
        def in_place(rows):
            rows["input_ids"] = tokenize(rows["text"])
            return rows

        def pops(rows):
            return {"input_ids": tokenize(rows.pop("text")), **rows}

        def asks_first(rows):
            made = tokenize(rows.get("text")) if "text" in rows else None
            del rows["url"]
            return {"input_ids": made, "label": rows["label"]}

        for transform in (in_place, pops, asks_first):
            row = self.first_row({"text": "a", "url": "b", "label": 1}, transform)
            self.assertEqual(row, {"input_ids": [97], "label": 1})

    def test_transform_of_every_column_still_sees_only_the_models(self):
        def double(rows):
            return {name: [sum(row) * 2 for row in values] for name, values in rows.items()} | {"for_collator": [0]}

        self.assertEqual(self.first_row({"text": "a", "input_ids": [2]}, double), {"input_ids": 4, "for_collator": 0})

    def test_transform_of_some_columns(self):
        columns, layout = {"text": "a", "url": "b", "label": 1}, {"columns": ["text"], "output_all_columns": True}
        row = self.first_row(columns, lambda rows: {"input_ids": tokenize(rows["text"])}, **layout)
        self.assertEqual(row, {"input_ids": [97], "label": 1})

    def test_transform_that_feeds_only_the_collator(self):
        self.assertEqual(
            self.first_row({"text": "a"}, lambda rows: {"tokens": tokenize(rows["text"])}), {"tokens": [97]}
        )

    def test_grouping_by_length_beside_a_length_column(self):
        dataset = Dataset.from_dict({"text": ["a", "bc"], "length": [1, 2]})
        dataset.set_transform(lambda rows: {"input_ids": tokenize(rows["text"])})
        folder = self.get_auto_remove_tmp_dir()
        args = TrainingArguments(folder, use_cpu=True, train_sampling_strategy="group_by_length")
        trainer = Trainer(Classifier(1, 1), args, list, dataset, dataset)
        for loader in (trainer.get_train_dataloader(), trainer.get_eval_dataloader()):
            self.assertEqual(next(iter(loader)), [{"input_ids": [98, 99]}, {"input_ids": [97]}])
