import json
import os
from unittest.mock import patch

import datasets
from parameterized import parameterized

from tests.utils.corpus_helper import CorpusTestCase, make_documents, texts_of
from transformers import CorpusArguments, HfArgumentParser
from transformers.data.corpus.sampling import sample_documents


DOCUMENTS = make_documents(1000)
MODES = [("on_disk", False), ("streamed", True)]


class CorpusArgumentsTest(CorpusTestCase):
    def test_command_line(self):
        flags = "--train_file a.txt b/*.txt --validation_file=c.txt --streaming --validation_split_percentage 0.5"
        (args,) = HfArgumentParser(CorpusArguments).parse_args_into_dataclasses(flags.split())
        self.assertEqual((args.train_file, args.validation_file), (["a.txt", "b/*.txt"], ["c.txt"]))
        self.assertEqual((args.streaming, args.validation_split_percentage), (True, 0.5))

    @parameterized.expand(
        [
            ({"dataset_name": "a", "train_file": "b"}, "only one"),
            ({"dataset_config_name": "a"}, "needs --dataset_name"),
            ({"validation_file": "a"}, "needs --train_file"),
            ({"text_column_name": "a"}, "needs --train_file"),
            ({"train_file": ""}, "empty"),
            ({"dataset_name": "a", "encoding": "cp1252"}, "only applies"),
            ({"train_file": "a", "encoding": "ansi-ish"}, "not a text encoding"),
            ({"streaming": True, "preprocessing_num_workers": 2}, "--dataloader_num_workers"),
            ({"streaming": True, "overwrite_cache": True}, "keeps no cache"),
            ({"shuffle_buffer_size": 10}, "needs --streaming"),
            ({"validation_split_percentage": 100}, "below 100"),
            ({"max_eval_samples": 0}, "at least 1"),
            ({"train_file": "a", "sampling_alpha": 0.3}, "several sources"),
            ({"train_file": ["a", "b"], "sampling_alpha": 3}, "from 0"),
            ({"train_file": ["a", "b"], "source_weights": [1]}, "one for each"),
            ({"train_file": ["a", "b"], "source_weights": [1, -1]}, "at least 0"),
            ({"train_file": ["a", "b"], "source_weights": [1, float("nan")]}, "at least 0"),
            ({"train_file": ["a", "b"], "source_weights": [1, 1], "sampling_alpha": 0}, "only one"),
            ({"dataset_name": "a", "document": "file"}, "only applies"),
            ({"train_file": "a", "document": "page"}, "line or paragraph or file"),
        ]
    )
    def test_contradictory_flags(self, flags, message):
        with self.assertRaisesRegex(ValueError, message):
            CorpusArguments(**flags)

    def test_column_name_for_plain_text(self):
        with self.assertRaisesRegex(ValueError, "has no columns"):
            self.load(train_file=self.write("a.txt", DOCUMENTS), text_column_name="body")


class CorpusSplitsTest(CorpusTestCase):
    def test_stream_holds_out_the_same_documents_in_any_order(self):
        corpus = self.load(train_file=self.write("a.txt", DOCUMENTS), streaming=True, validation_split_percentage=10)
        held_out = texts_of(corpus.validation)
        self.assertAlmostEqual(len(held_out), 100, delta=30)
        train = corpus.train.shuffle(seed=1)
        train.set_epoch(3)
        self.assertCountEqual(texts_of(train) + held_out, DOCUMENTS)

    def test_validation_file_inside_the_training_folder(self):
        self.write("train.txt", ["a", "b"])
        corpus = self.load(train_file=self.folder, validation_file=self.write("valid.txt", "c"))
        self.assertEqual((texts_of(corpus.train), texts_of(corpus.validation)), (["a", "b"], ["c"]))

    @parameterized.expand(MODES)
    def test_documents_that_the_validation_files_have_too_are_not_trained_on(self, _, streaming):
        train = [self.write("a.txt", DOCUMENTS[:500]), self.write("b.txt", DOCUMENTS[500:] + DOCUMENTS[:3])]
        validation = [self.write("c.txt", DOCUMENTS[:20]), self.write("d.txt", [f" {DOCUMENTS[-1]} ", "Other."])]
        corpus = self.load(train_file=train, validation_file=validation, streaming=streaming)
        self.assertEqual(texts_of(corpus.train), DOCUMENTS[20:-1])
        self.assertEqual(texts_of(corpus.sources("train")[1].texts), DOCUMENTS[500:-1])
        self.assertEqual(texts_of(corpus.validation), [*DOCUMENTS[:20], DOCUMENTS[-1], "Other."])

    def test_of_long_streamed_validation_data_only_the_start_is_read_and_scored(self):
        validation = [self.write("b.txt", DOCUMENTS[:500]), self.write("c.txt", ["Other."])]
        with patch("transformers.data.corpus.overlap._SCORED_FILE_CHARACTERS", len("".join(DOCUMENTS[:10]))):
            corpus = self.load(train_file=self.write("a.txt", DOCUMENTS), validation_file=validation, streaming=True)
        self.assertEqual(
            (texts_of(corpus.validation), texts_of(corpus.train)), ([*DOCUMENTS[:10], "Other."], DOCUMENTS[10:])
        )

    @parameterized.expand(MODES)
    def test_dataset_name_takes_a_folder(self, _, streaming):
        for split in ("train", "validation", "test"):
            self.write(f"{split}.jsonl", [json.dumps({"id": 1, "Text": text}) for text in (f" {split}\n", None, "")])
        corpus = self.load(dataset_name=str(self.folder), streaming=streaming)
        self.assertIsInstance(corpus.train, datasets.IterableDataset if streaming else datasets.Dataset)
        for split in ("train", "validation", "test"):
            self.assertEqual(list(getattr(corpus, split)), [{"text": split}])

    @parameterized.expand(["dataset_name", "train_file"])
    def test_saved_dataset_dict_brings_its_splits(self, flag):
        splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "validation", "test")}
        datasets.DatasetDict(splits).save_to_disk(self.folder)
        corpus = self.load(**{flag: str(self.folder)})
        for name in splits:
            self.assertEqual(texts_of(getattr(corpus, name)), [name])

    @parameterized.expand(MODES)
    def test_empty_corpus(self, _, streaming):
        for content in ("", " \n\n"):
            with self.assertRaisesRegex(ValueError, "no text in .*a.txt.*one sequence"):
                self.load(train_file=self.write("a.txt", content), streaming=streaming)

    def test_single_document(self):
        with self.assertRaisesRegex(ValueError, "at least 2"):
            self.load(train_file=self.write("a.txt", "One line."))

    def test_cache_follows_the_file(self):
        path = self.write("a.txt", ["a", "b"])
        self.load(train_file=path)
        [cached] = self.cache.rglob("documents.arrow")
        written = os.stat(cached).st_ino
        self.load(train_file=path)
        self.assertEqual(os.stat(cached).st_ino, written)
        self.load(train_file=path, overwrite_cache=True)
        self.assertNotEqual(os.stat(cached).st_ino, written)
        corpus = self.load(train_file=self.write("a.txt", ["a", "cd"]))
        self.assertCountEqual(texts_of(corpus.train) + texts_of(corpus.validation), ["a", "cd"])

    @parameterized.expand(MODES)
    def test_demonstration_corpus(self, _, streaming):
        corpus = self.load(streaming=streaming)
        documents = texts_of(corpus.train) + texts_of(corpus.validation)
        self.assertEqual(len(set(documents)), len(documents))
        self.assertGreater(sum(map(len, documents)), 150_000)
        self.assertFalse([text for text in documents if "::=" in text or "\n" in text])

    def test_the_docstrings_are_much_more_prose_and_only_stand_in_for_a_corpus(self):
        corpus = self.load(demonstration="docstrings")
        documents = texts_of(corpus.train) + texts_of(corpus.validation)
        self.assertEqual(len(set(documents)), len(documents))
        self.assertGreater(sum(len(text.split()) for text in documents), 300_000)
        self.assertFalse([text for text in documents if ">>>" in text or "\n" in text])
        with self.assertRaisesRegex(ValueError, "--demonstration"):
            self.load(demonstration="docstrings", train_file=self.write("a.txt", ["a"]))

    @parameterized.expand(MODES)
    def test_sample_is_bounded_repeatable_and_spread_out(self, _, streaming):
        train = self.load(train_file=self.write("a.txt", DOCUMENTS), streaming=streaming).train
        sample = sample_documents(train, 10_000)
        self.assertEqual(sample_documents(train, 10_000), sample)
        self.assertAlmostEqual(sum(map(len, sample)), 10_100, delta=100)
        numbers = [int(text.split()[0]) for text in sample]
        self.assertGreater(max(numbers) - min(numbers), 500)
