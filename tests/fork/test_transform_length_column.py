"""The length column serves the samplers and the dataset's transform at once."""

from datasets import Dataset

from tests.trainer.test_trainer_transform_columns import Classifier
from transformers import Trainer, TrainingArguments


def test_the_transform_reads_the_column_that_rows_are_grouped_by(tmp_path):
    dataset = Dataset.from_dict({"length": [1, 3, 2]})
    dataset.set_transform(lambda rows: {"input_ids": [[length] for length in rows["length"]]})
    args = TrainingArguments(tmp_path, use_cpu=True, train_sampling_strategy="group_by_length")
    trainer = Trainer(Classifier(1, 1), args, list, dataset, dataset)
    for loader in (trainer.get_train_dataloader(), trainer.get_eval_dataloader()):
        assert [row["input_ids"] for row in next(iter(loader))] == [[3], [2], [1]]
