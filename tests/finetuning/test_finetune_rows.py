"""A task's rows are read alike from every format, and what is amiss with them is counted or refused."""

import gzip
import json
from pathlib import Path

import datasets
import pandas as pd
import pytest

from tests.finetuning.finetune_helper import FinetuneCase, make_rows, read_rows, write_rows
from transformers.finetuning.metrics import metric_of
from transformers.finetuning.rows import Row
from transformers.finetuning.splits import load_splits


ROWS = [Row('Say "hi", Zoë', "007"), Row("two\nlines", "NA"), Row("plain", "null")]
TABLE = pd.DataFrame(ROWS + [Row("unlabelled", None)]).assign(id=range(4))


def rows_of(**flags):
    tables = dict.fromkeys(("train", "validation", "test")) | {"validation": [{"input": "a", "target": "b"}]}
    if "input_column" in flags:
        tables["validation"] = [{flags["input_column"]: "a", flags["target_column"]: "b"}]
    splits, counts = load_splits(flags, tables)
    return splits["train"], counts["train_empty_rows"]


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.csv", TABLE.to_csv),
        ("a.csv", lambda path: TABLE.to_csv(path, sep=";", encoding="utf-8-sig", lineterminator="\r\n", index=False)),
        ("a.csv", lambda path: Path(path).write_text("Export of May\n\n" + TABLE.to_csv(), encoding="utf-8")),
        ("a.tsv", lambda path: TABLE.rename(columns=str.title).to_csv(path, sep="\t", encoding="utf-16")),
        ("a.jsonl.gz", lambda path: TABLE.to_json(path, orient="records", lines=True)),
        ("a.json", lambda path: TABLE.to_json(path, orient="records", indent=2)),
        ("a.json", TABLE.to_json),
        ("a.parquet", TABLE.to_parquet),
        ("saved", lambda path: datasets.Dataset.from_pandas(TABLE).save_to_disk(path)),
    ],
)
def test_every_format_gives_the_same_rows(tmp_path, name, write):
    write(path := str(tmp_path / name))
    assert rows_of(train_file=[path]) == (ROWS, 1)


def test_numbers_tags_and_inner_fields_become_text(tmp_path):
    records = [{"row": {"x": ["a", "b"], "y": ["A", "B"]}}, {"row": {"x": 1.5, "y": 2.0}}, {"row": {"x": "c", "y": 0}}]
    (path := tmp_path / "a.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, records)).encode()))
    found, _ = rows_of(train_file=[str(path)], input_column="row.x", target_column="row.y")
    assert found == [("a b", "A B"), ("1.5", "2"), ("c", "0")]


@pytest.mark.parametrize(
    ("name", "content", "fix"),
    [
        ("a.csv", "text,target\na,b\n", "--input_column"),
        ("a.jsonl", '{"input": "a", "label": "b"}\n', "--target_column"),
        ("a.jsonl", '{"input": "a", "target": ["b", "c"]}\n', "row 1"),
        ("a.txt", "a\tb\n", "--file_format"),
        ("a.csv", "input,target\na, with a comma,b\n", "line 2"),
        ("a.csv", "input,target\na,\n", "--train_file"),
    ],
)
def test_an_unclear_file_is_refused_with_its_fix(tmp_path, name, content, fix):
    (tmp_path / name).write_text(content, encoding="utf-8")
    with pytest.raises(ValueError, match=fix):
        rows_of(train_file=[str(tmp_path / name)])


def test_held_out_rows_share_no_input_with_training_and_a_sample_has_every_class():
    rows = [{"input": f"text {n // 2}", "target": f"class {n // 100}"} for n in range(400)]
    splits, _ = load_splits({"max_train_samples": 50}, {"train": rows, "validation": None, "test": None})
    assert [len(each) for each in splits.values()] == [50, 40]
    assert not {row.input for row in splits["train"]} & {row.input for row in splits["validation"]}
    assert len({row.target for row in splits["train"]}) == 4


@pytest.mark.parametrize(
    ("name", "predictions", "targets", "score"),
    [
        ("exact_match", ["a  b", "é", "A", "x"], ["a b", "e\u0301", "a", "y"], 50),
        ("word_accuracy", ["N V", "N N N", ""], ["N V D", "N V", "D"], 50),
        # F1 is 2/3 for a and 1 for b. The answer that names no class adds none.
        ("macro_f1", ["a", "nonsense", "b"], ["a", "a", "b"], 250 / 3),
        # Of the pairs of letters half are right, and of the letters two in three.
        ("chrf", ["abc"], ["abd"], 100 * (2 / 3 + 1 / 2 + 0) / 3),
        ("rouge", ["The cat, sat", "Кошка спит", "猫睡"], ["the cat lay", "кошка ест", "猫吃"], 100 * (2 / 3 + 1) / 3),
    ],
)
def test_metrics(name, predictions, targets, score):
    assert metric_of(name)(predictions, targets) == pytest.approx(score)


class FlawsTest(FinetuneCase):
    def test_each_flaw_is_counted_in_its_split(self):
        self.pretrain()
        train = [{"input": row["input"], "target": row["input"]} for row in make_rows(24)]
        train += [{"input": "ab " * 40, "target": "a"}, {"input": " ", "target": "a"}, {"input": "b", "target": "ő"}]
        write_rows("train.jsonl", train)
        write_rows("test.jsonl", [train[0], {"input": "aő", "target": "ab " * 40}, {"input": "c", "target": None}])
        metrics = self.finetune("out", max_seq_length=24).metrics
        counted = {name.removesuffix("_rows"): n for name, n in metrics.items() if name.endswith("_rows") and n}
        expected = "train_empty train_cut_input train_unspellable_target test_empty test_shared test_cut_target"
        expected = dict.fromkeys([*expected.split(), "test_unspellable_input"], 1)
        self.assertEqual(counted, expected | {"train": 26, "validation": 6, "test": 2})
        self.assertEqual(read_rows("tuned/test_predictions.jsonl")[1]["target"], ("ab " * 40).strip())

        for rows in (
            [*make_rows(40), {"input": "a", "target": "ő"}],
            [{"input": "a", "target": "ő" * n} for n in (1, 2)],
        ):
            write_rows("train.jsonl", rows)
            self.assert_refused("ő", self.finetune, model="out", output_dir="refused")
        self.assertFalse(Path("refused").exists())
