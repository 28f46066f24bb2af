import json

import datasets
import pyarrow as pa
from parameterized import parameterized

from tests.utils.corpus_helper import CorpusTestCase, make_documents, texts_of
from transformers import CorpusArguments, load_text_corpus


DOCUMENTS = make_documents(1000)
MODES = [("on_disk", False), ("streamed", True)]
LOGGER = "transformers.data.corpus.sources"
PROGRAM = "  # a comment\ndef f(x):\n    if x:\n\treturn  (x)\n\n"


class HoldOutTest(CorpusTestCase):
    @parameterized.expand(MODES)
    def test_it_comes_from_all_through_every_source_and_no_copy_is_trained_on(self, _, streaming):
        other = [text.upper() for text in DOCUMENTS]
        files = [self.write("a.txt", DOCUMENTS), self.write("b.txt", other + DOCUMENTS[::3])]
        corpus = self.load(train_file=files, streaming=streaming)
        train, validation = texts_of(corpus.train), texts_of(corpus.validation)
        self.assertCountEqual(train + validation, DOCUMENTS + other + DOCUMENTS[::3])
        self.assertEqual(set(train) & set(validation), set())
        self.assertAlmostEqual(len(validation) / len(train + validation), 0.05, delta=0.015)
        self.assertCountEqual([text for each in corpus.sources("train") for text in texts_of(each.texts)], train)
        for source in corpus.sources("validation"):
            # Even the start, which is all that a limit on samples takes.
            self.assertEqual({int(text.split()[0]) // 334 for text in texts_of(source.texts)[:25]}, {0, 1, 2})

    @parameterized.expand([(2,), (3,), (30,)])
    def test_a_small_table_has_both_sides_at_any_percentage(self, count):
        for percentage in (0.01, 99.9):
            corpus = self.load(
                train_file=self.write("a.txt", DOCUMENTS[:count]), validation_split_percentage=percentage
            )
            self.assertEqual(len(corpus.validation), 1 if percentage < 1 else count - 1)

    def test_a_small_table_gives_just_its_percentage(self):
        corpus = self.load(train_file=self.write("a.txt", [f"This is note number {n}." for n in range(500)]))
        self.assertEqual(len(corpus.validation), 25)

    def test_sources_of_one_document_each(self):
        corpus = self.load(train_file=[self.write(f"{name}.txt", name) for name in "abc"])
        self.assertEqual((len(corpus.train), len(corpus.validation)), (2, 1))

    def test_one_repeated_document_is_refused(self):
        self.assertRaisesRegex(
            ValueError, "--validation_file", self.load, train_file=self.write("a.txt", ["same"] * 100)
        )

    def test_head(self):
        corpus = self.load(train_file=self.write("a.txt", DOCUMENTS), hold_out="head")
        self.assertEqual((texts_of(corpus.validation), texts_of(corpus.train)), (DOCUMENTS[:50], DOCUMENTS[50:]))


class SourcesTest(CorpusTestCase):
    def load(self, **flags):
        return super().load(**flags, validation_file=self.write("../valid.txt", "Held out."))

    def test_names(self):
        for path in ("De.v2.jsonl.1", "hu/part-0.txt", "fi-0.txt", "x/train.txt", "y/train.txt", "code/a.txt"):
            self.write(path, json.dumps(path))
        values = ["De.v2.jsonl.1", "hu/*.txt", "fi-*.txt", "x/train.txt", "y/train.txt", "code/"]
        corpus = self.load(train_file=[f"{self.folder}/{value}" for value in values])
        names = [source.name for source in corpus.sources("train")]
        self.assertEqual(names, ["De.v2", "hu", "fi", "x_train", "y_train", "code"])

    def test_the_shards_that_a_shell_lists_are_one_source(self):
        files = [self.write(f"{index}.txt", DOCUMENTS[index]) for index in range(33)]
        self.assertEqual([len(source.texts) for source in self.load(train_file=files).sources("train")], [33])

    def test_a_stream_has_the_same_shards_as_one_source_or_as_several(self):
        files = [self.write("a.txt", DOCUMENTS), self.write("b.txt", "\n" * 9000)]
        apart, together = (self.load(train_file=each, streaming=True).train for each in (files, self.folder))
        self.assertEqual(texts_of(apart.shuffle(seed=0)), texts_of(together.shuffle(seed=0)))

    def test_a_source_without_text_of_its_own_can_have_no_share(self):
        path = self.write("a.txt", DOCUMENTS)
        with self.assertRaisesRegex(ValueError, "no text"):
            self.load(train_file=[path, path], source_weights=[1, 1])

    @parameterized.expand(MODES)
    def test_summary_shows_the_field_and_the_first_words(self, _, streaming):
        path = self.write("posts.jsonl", [json.dumps({"id": 1, "body": text}) for text in DOCUMENTS])
        self.assertRegex(
            self.load(train_file=path, streaming=streaming).summary(), f"posts.*body.*{DOCUMENTS[0][:20]}"
        )

    @parameterized.expand(MODES)
    def test_what_is_skipped_is_counted_on_every_start(self, _, streaming):
        records = [{"id": 1, "text": text} for text in DOCUMENTS] + [{"id": 2}, {"text": None}] * 6
        self.write("a.jsonl", [json.dumps(record) for record in [*records, {"text": "a\0" + "\ufffd" * 16}]])
        for name in ("notice.txt", ".hidden.txt", "picture.png"):
            self.write(name, "No data.")
        for _ in range(2):
            with self.assertLogs(LOGGER, "WARNING") as logs:
                self.assertEqual(len(texts_of(self.load(train_file=self.folder, streaming=streaming).train)), 1001)
            self.assertRegex(logs.output[0], "3 file.*hidden.*notice.*picture")
            self.assertRegex(logs.output[-1], "12 empty.*17 NUL")

    @parameterized.expand(MODES)
    def test_a_whole_file_keeps_its_layout(self, _, streaming):
        self.write("pkg/__init__.py", PROGRAM)
        self.write("pkg/windows.py", PROGRAM.replace("\n", "\r\n").encode("utf-8-sig"))
        self.write("requirements.txt", "a\nb")
        for name, content in {"a.png": b"\x89PNG\0\0", "latin.py": b"caf\xe9", "data.jsonl": '{"a": 1}'}.items():
            self.write(name, content)
        with self.assertLogs(LOGGER, "WARNING") as logs:
            train = texts_of(self.load(train_file=self.folder, document="file", streaming=streaming).train)
        self.assertEqual(train, [PROGRAM, PROGRAM, "a\nb"])
        self.assertRegex(" ".join(logs.output), "data.jsonl.*2 file")

    def test_a_long_file_is_cut_between_lines_and_loses_nothing(self):
        train = texts_of(self.load(train_file=self.write("a.py", PROGRAM * 30_000), document="file").train)
        self.assertEqual((len(train), "".join(train), train[0][-1]), (2, PROGRAM * 30_000, "\n"))

    def test_code_that_is_read_line_by_line_is_warned_of_and_indented_prose_is_not(self):
        with self.assertLogs(LOGGER, "WARNING"):
            self.load(train_file=self.write("a.py", PROGRAM * 9))
        with self.assertNoLogs(LOGGER, "WARNING"):
            self.load(train_file=self.write("a.txt", [f"    {text}." for text in DOCUMENTS]))

    @parameterized.expand([({"document": "file"},), ({"header_row": 0},), ({"quoted_cells": False},)])
    def test_a_flag_that_fits_no_file_is_refused(self, flags):
        path = self.write("a.jsonl", '"a"')
        with self.assertRaisesRegex(ValueError, next(iter(flags))):
            CorpusTestCase.load(self, train_file=path, **flags)

    @parameterized.expand(MODES)
    def test_dataset_name_reads_zstd(self, _, streaming):
        content = "".join(json.dumps({"text": text}) + "\n" for text in DOCUMENTS).encode()
        self.write("train.jsonl.zst", pa.compress(content, "zstd", asbytes=True))
        self.assertEqual(texts_of(self.load(dataset_name=str(self.folder), streaming=streaming).train), DOCUMENTS)

    @parameterized.expand(MODES)
    def test_a_datasets_id_is_not_taken_for_its_nested_text(self, _, streaming):
        rows = datasets.Dataset.from_list([{"id": "d0", "doc": {"text": text}} for text in ("One", None, "Two")])
        given = {"train_dataset": rows, "eval_dataset": rows, "keep_repeats": True}
        with self.assertRaisesRegex(ValueError, "'id'.*'doc.text'"):
            load_text_corpus(CorpusArguments(streaming=streaming), **given)
        args = CorpusArguments(text_column_name="doc.text", streaming=streaming, has_dataset=True)
        with self.assertLogs(LOGGER, "WARNING"):
            self.assertEqual(texts_of(load_text_corpus(args, **given).train), ["One", "Two"])
