"""No score is of text that the model was trained on."""

import shutil
from pathlib import Path
from unittest.mock import patch

import datasets
from parameterized import parameterized

from tests.pretraining.pretrain_helper import PretrainCase, make_texts, write_corpus
from transformers.pretraining.objectives.span import SpanCorruption
from transformers.pretraining.training.evaluation import FixedNoiseDataset
from transformers.testing_utils import CaptureLogger, require_torch
from transformers.utils import logging


TEXTS, OTHERS = make_texts(60), make_texts(12, seed=1)
MODES = [("table", {}), ("stream", {"streaming": True})]


def write(name, texts):
    Path(name).write_text("\n".join(texts), encoding="utf-8")
    return name


def documents_in(rows):
    """Those of which ByT5's `rows` have the start or the end."""
    text = " ".join(bytes(max(token - 3, 10) for token in row).decode() for row in rows)
    return {each for each in TEXTS + OTHERS if f"\n{each[:14]}" in text or f"{each[-14:]}\n" in text}


@require_torch
class ScoredTextTest(PretrainCase):
    def setUp(self):
        super().setUp()
        write("corpus.txt", TEXTS)
        self.trained, self.scored = set(), set()
        corrupt, build = SpanCorruption.corrupt, FixedNoiseDataset.__init__

        def note_scored(dataset, rows, *args):
            self.scored = documents_in(row["input_ids"] if isinstance(row, dict) else row for row in rows)
            build(dataset, rows, *args)

        def note_trained(objective, rows, generator):
            self.trained |= documents_in(rows) if self.is_training() else set()
            return corrupt(objective, rows, generator)

        # Each lane of so small a stream then has documents of its own.
        self.enterContext(patch("transformers.pretraining.data.lanes._ROWS_PER_PASSAGE", 0.1))
        self.enterContext(patch.object(FixedNoiseDataset, "__init__", note_scored))
        self.enterContext(patch.object(SpanCorruption, "corrupt", note_trained))

    def is_training(self):
        return bool(self.watcher.steps) and not self.scored

    def call(self, *args, **flags):
        self.scored = set()
        return super().call(*args, **flags)

    def train(self, **changes):
        """Two steps see half of the corpus."""
        usual = {"tokenizer_name": "bytes", "max_seq_length": 64, "per_device_train_batch_size": 16, "max_steps": 4}
        return super().train(**usual | {"max_eval_samples": None, "validation_split_percentage": 10} | changes)

    def score(self, model="out", **flags):
        return self.call(model, **{"do_eval": True, "train_file": "corpus.txt", "output_dir": "score"} | flags)

    def assert_apart(self):
        self.assertGreater(len(self.trained), 15)
        self.assertTrue(self.scored)
        self.assertEqual(self.scored & self.trained, set())

    @parameterized.expand([*MODES, ("trainers_order", {"streaming": True, "data_order": "trainer"})])
    def test_documents_that_a_validation_file_repeats_are_left_out_and_counted(self, _, mode):
        with CaptureLogger(logging.get_logger()) as logged:
            self.train(**mode, validation_file=write("valid.txt", TEXTS[:17]))
        self.assert_apart()
        self.assertEqual(self.scored - {*TEXTS[:17]}, set())
        self.assertIn("17 document", logged.out)

    @parameterized.expand(MODES)
    def test_so_are_those_of_a_datasets_other_splits(self, _, mode):
        parts = {"train": TEXTS, "validation": TEXTS[:10], "test": TEXTS[10:20]}
        splits = datasets.DatasetDict(
            {name: datasets.Dataset.from_dict({"text": each}) for name, each in parts.items()}
        )
        self.train(**mode, train_file=None, train_dataset=splits, do_predict=True)
        self.assert_apart()
        self.assertEqual(self.trained & {*TEXTS[:20]}, set())

    def test_so_are_copies_of_the_head(self):
        write("corpus.txt", TEXTS + TEXTS[:6])
        self.train(hold_out="head")
        self.assert_apart()

    @parameterized.expand(MODES)
    def test_nothing_to_train_on_is_refused(self, _, mode):
        self.assert_refused("nothing is left", self.train, **mode, validation_file="corpus.txt")

    @parameterized.expand([(name, first, later) for name, first in MODES for _, later in MODES])
    def test_a_later_score_has_only_what_the_run_held_out(self, _, first, later):
        own = self.train(**first).metrics["eval_loss"]
        score = self.score(**later).metrics["eval_loss"]
        self.assert_apart()
        if first == later:
            self.assertAlmostEqual(score, own, places=5)
        self.score(**later, validation_split_percentage=60)
        self.assert_apart()
        self.score("out/checkpoint-4", **later, validation_file=write("valid.txt", TEXTS[:30] + OTHERS))
        self.assert_apart()
        self.assertGreater(len(self.scored & {*OTHERS}), 9)

    @parameterized.expand(MODES)
    def test_a_run_that_held_nothing_out_cannot_be_scored_on_its_corpus(self, _, mode):
        own = self.train(**mode, validation_file=write("valid.txt", OTHERS))
        self.assert_refused("trained on all", self.score, **mode)
        score = self.score(**mode, validation_file="valid.txt")
        self.assertAlmostEqual(score.metrics["eval_loss"], own.metrics["eval_loss"], places=5)

    @parameterized.expand(
        [
            (name, mode, change)
            for name, mode in MODES
            for change in (
                {"validation_split_percentage": 60},
                {"validation_file": "valid.txt"},
                {"streaming": not mode},
                {"train_file": "half.txt"},
            )
        ]
    )
    def test_flags_that_change_on_a_resume(self, _, mode, change):
        write("valid.txt", TEXTS[:30] + OTHERS), write("half.txt", TEXTS[::2] + OTHERS)
        self.train(**mode, kill_at=3)
        self.call(resume_from_checkpoint="out", **change, save_steps=1, kill_at=4)
        self.call(resume_from_checkpoint="out")
        self.assert_apart()
        self.score(validation_file="valid.txt" if "validation_file" in change else None)
        self.assert_apart()

    def test_further_pretraining_remembers_the_first_corpus_after_it_is_gone(self):
        self.train()
        Path("corpus.txt").unlink()
        write_corpus("second.txt", seed=2)
        self.train(model="out", config_overrides=None, train_file="second.txt", output_dir="second")
        shutil.rmtree("out")
        self.score("second", train_file="second.txt", validation_file=write("valid.txt", TEXTS + OTHERS))
        self.assert_apart()

    def test_a_stream_that_is_too_large_to_check_keeps_its_validation_text(self):
        self.enterContext(patch("transformers.pretraining.data.trained_text._READ_BYTES", 0))
        self.train(streaming=True, kill_at=3)
        for change in ({"validation_split_percentage": 60}, {"validation_file": write("valid.txt", TEXTS[:30])}):
            self.assert_refused("may have been trained", self.call, resume_from_checkpoint="out", **change)
        self.call(resume_from_checkpoint="out", train_file=["corpus.txt", write("more.txt", OTHERS)])
        self.assert_apart()

    def test_the_same_files_cannot_be_cut_into_other_documents(self):
        Path("parts").mkdir()
        for start in range(0, 60, 10):
            write(f"parts/{start}.txt", TEXTS[start : start + 10])
        self.train(train_file="parts", kill_at=3)
        self.assert_refused("--document", self.call, resume_from_checkpoint="out", document="file")
        self.assert_refused("--document", self.score, model="out/checkpoint-2", train_file="parts", document="file")

    def test_a_score_of_the_runs_text_needs_its_transform(self):
        own = self.train(transform=str.upper).metrics["eval_loss"]
        self.assert_refused("transform", self.score)
        self.assertAlmostEqual(self.score(transform=str.upper).metrics["eval_loss"], own, places=5)
