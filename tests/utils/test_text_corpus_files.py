import bz2
import csv
import gzip
import io
import json
import lzma
import random
import tracemalloc
import zipfile
from unittest.mock import patch

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
from parameterized import parameterized

from tests.utils.corpus_helper import CorpusTestCase, make_documents, texts_of
from transformers.data.corpus.blocks import Block, plan_blocks
from transformers.data.corpus.documents import MAX_DOCUMENT_CHARACTERS, cut_document
from transformers.data.corpus.files import find_files
from transformers.data.corpus.reading import CorpusFile


DOCUMENTS = ["Café, naïve; and so on.", '"Quoted," she said.', "NA", "1984", "A\u2028B | 中文 🙂", "null"]
LINES = "\n".join(DOCUMENTS) + "\n"
RECORDS = [{"id": index, "url": "a.org", "text": text} for index, text in enumerate(DOCUMENTS)]
JSON_LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
ROWS = [list(record.values()) for record in RECORDS]


def table(rows=ROWS, header=("id", "url", "text"), **options):
    output = io.StringIO()
    csv.writer(output, **options).writerows([header, *rows])
    return output.getvalue()


def parquet(columns, **options):
    output = io.BytesIO()
    pq.write_table(pa.table(columns), output, **options)
    return output.getvalue()


def zipped(members):
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return output.getvalue()


SAME_TEXT = {
    "plain.txt": LINES,
    "UPPER.TXT": LINES,
    "wiki_00": LINES,
    "no_last_newline.txt": LINES.rstrip(),
    "bom.txt": LINES.encode("utf-8-sig"),
    "joined_boms.txt": b"".join(f"{text}\n".encode("utf-8-sig") for text in DOCUMENTS),
    "crlf.txt": LINES.replace("\n", "\r\n"),
    "cr.txt": LINES.replace("\n", "\r"),
    "blank_lines.txt": "\n" + LINES.replace("\n", " \n\t\n\n "),
    "utf16.txt": LINES.encode("utf-16"),
    "utf16_be.txt": ("\ufeff" + LINES).encode("utf-16-be"),
    "a.txt.gz": gzip.compress(LINES.encode()),
    "a.txt.bz2": bz2.compress(LINES.encode("utf-16")),
    "a.txt.xz": lzma.compress(LINES.encode()),
    "a.jsonl.zst": pa.compress(JSON_LINES.encode(), "zstd", asbytes=True),
    "a.zip": zipped({"README.md": "About", "__MACOSX/._a.csv": "\0", "inner/a.csv": table()}),
    "a.jsonl": JSON_LINES,
    "lines.JSON.GZ": gzip.compress(JSON_LINES.encode()),
    "utf16.jsonl": JSON_LINES.replace("\n", "\r\n\r\n").encode("utf-16"),
    "nulls.jsonl": '{"text": null}\n{"id": 7}\n{"text": NaN}\n' + JSON_LINES + '{"text": " ", "url": "b"}\nnull\n',
    "capital.jsonl": JSON_LINES.replace('"text"', '"Text"'),
    "only_strings.jsonl": [json.dumps({"id": 1, "content": text}) for text in DOCUMENTS],
    "bare.jsonl": [json.dumps(text) for text in DOCUMENTS],
    "array.json": json.dumps(RECORDS),
    "indented.json": json.dumps(RECORDS, indent=2).encode("utf-8-sig"),
    "strings.json": json.dumps(DOCUMENTS),
    "columns.json": json.dumps({"text": DOCUMENTS}),
    "pandas.json": json.dumps({"text": dict(enumerate(DOCUMENTS))}),
    "wrapped.json": json.dumps({"version": "1", "data": RECORDS}, indent=1),
    "nested.jsonl": [json.dumps({"id": 1, "doc": {"text": text}}) for text in DOCUMENTS],
    "with_meta.jsonl": [json.dumps({"body": text, "meta": {"lang": "en"}}) for text in DOCUMENTS],
    "jq.json": [json.dumps(record, indent=2) for record in RECORDS],
    "joined.jsonl": JSON_LINES.replace("}\n", "}\n\ufeff"),
    "part.jsonl.1": JSON_LINES,
    # One frame with a window of 2 GiB, as `zstd --long=31` writes, that holds one raw block.
    "long.txt.zst": b"\x28\xb5\x2f\xfd\x00\xa8"
    + (len(LINES.encode()) << 3 | 1).to_bytes(3, "little")
    + LINES.encode(),
    "a.csv": table(),
    "two_row_header.csv": "Details,,Values\r\n" + table(),
    "title_like_a_column.csv": "Comments\n" + table(list(enumerate(DOCUMENTS)), ["id", "body"]),
    "semicolons.csv": table(delimiter=";").encode("utf-8-sig"),
    "excel_sep.csv": "sep=;\r\n" + table(delimiter=";"),
    "title.csv": "My notes, exported today\r\n,,\r\n" + table(header=("id", "url", " Text ")),
    "title_named_text.csv": "Text\r\n" + table(),
    "null_cells.csv": table([[7, "b", ""], [], ["", "", ""], *ROWS]),
    "joined.csv": table(ROWS[:2]) + "\ufeff" + table(ROWS[2:]),
    "one_column.csv": "Title\n" + table([[text] for text in DOCUMENTS], ["text"], delimiter=";"),
    "one_other_column.csv": table([[text] for text in DOCUMENTS], ["sentence"]),
    "pandas_index.csv": table(list(enumerate(DOCUMENTS)), ["", "content"]),
    "title_other_column.csv": "Notes, 2020 to 2024\n"
    + table(list(enumerate(DOCUMENTS)), ["id", "body"], delimiter=";"),
    "quoted.tsv": table(delimiter="\t").encode("utf-16"),
    "unquoted.tsv": ["id\ttext", *(f"{index}\t{text}" for index, text in enumerate(DOCUMENTS))],
    "a.parquet": parquet({"id": range(7), "TEXT": [None, *DOCUMENTS]}, row_group_size=2),
    "categorical.parquet": parquet({"body": pa.array(DOCUMENTS).dictionary_encode()}),
}

MANY = make_documents(400)
MANY_JSON = [json.dumps({"text": text}) for text in MANY]
UNREADABLE = {
    "cp1252.txt": ("\n".join(MANY).encode() + b"\ncaf\xe9\n", "line 401: .*'caf'.*UTF-8"),
    "utf16_no_bom.txt": (LINES.encode("utf-16-le"), "UTF-16"),
    "ascii_utf16_no_bom.txt": ("One\nTwo\n".encode("utf-16-be"), "UTF-16"),
    "utf32.txt": (("\ufeff" + LINES).encode("utf-32-le"), "UTF-32, save it as UTF-8"),
    "utf32_be.txt": (("\ufeff" + LINES).encode("utf-32-be"), "UTF-32, save it as UTF-8"),
    "utf16_cut_short.txt": (LINES.encode("utf-16")[:-1], "line 6: .*not valid utf-16"),
    "broken.jsonl": ([*MANY_JSON, '{"text": "cut', *MANY_JSON], "line 401: invalid JSON.*Repair or remove"),
    "broken_first.jsonl": (['{"text": cut}', *MANY_JSON], "line 1: invalid JSON.*Repair or remove"),
    "number.jsonl": ([*MANY_JSON, '{"text": 12}'], "line 401: expected a string"),
    "renamed.jsonl": ([*MANY_JSON, '{"content": "lost"}'], "line 401: .*no 'text'.*content"),
    "surrogate.jsonl": ([*MANY_JSON, r'{"text": "a \ud83d"}'], "line 401: .*surrogate"),
    "cut_short.json": ("[\n" + ",\n".join(MANY_JSON), "line 401: invalid JSON"),
    "ambiguous.jsonl": ('{"title": "a", "body": "b", "n": 1}', "'title', 'body', 'n'.*--text_column_name"),
    "ambiguous.csv": ("title;body\na;b, c\n", "'title', 'body'.*--text_column_name"),
    "value_named_text.csv": ("id,type,body\n1,text,a\n2,text,b\n", "'id', 'type', 'body'.*--text_column_name"),
    "ambiguous.parquet": (parquet({"title": ["a"], "body": ["b"]}), "'title', 'body'.*--text_column_name"),
    "numbers.parquet": (parquet({"text": [1]}), "does not hold strings"),
    "twice.csv": ("text,text\na,b\n", "several columns named"),
    "no_header.csv": ("1,It was a dark night.\n2,It rained.\n", "line 1: .*dark night.*--header_row"),
    "extra_cell.csv": ('id,text\n1,"a\nb"\n2,c, d\n', "line 4: 3 cell.*double quotes"),
    "open_quote.csv": ('id,text\n1,a\n2,"b\n3,c\n', "line 3: the quotes"),
    "cut_short.txt.gz": (gzip.compress("\n".join(MANY).encode())[:-20], "damaged, cut short"),
    "cut_short.txt.zst": (pa.compress("\n".join(MANY).encode(), "zstd", asbytes=True)[:-20], "damaged, cut short"),
    "not.parquet": (LINES, "not what its name says"),
    "not.zip": (LINES, "not a whole zip"),
    "a.tar.gz": (b"", "Unpack it"),
    "renamed_early.jsonl": (['{"text": "a"}', '{"content": "b"}'], "line 2: .*no 'text'.*content"),
    "deep.jsonl": ([*MANY_JSON, '{"text": ' + "[" * 100_000], "line 401: .*nested beyond the limit"),
    "deep.json": ("[" * 100_000, "nested beyond the limit"),
}
# What the refusal shows, the flags that settle it, and the text then.
AMBIGUOUS = {
    "chat.csv": ("type,content\ntext,Hi\ntext,Bye\n", "'content'", {"text_column_name": "content"}, ["Hi", "Bye"]),
    "pandas.csv": (",type,body\n0,text,Hi\n", "'type', 'body'", {"text_column_name": "body"}, ["Hi"]),
    "headless.csv": ("Hello\nGood day\n", "'Hello'", {"header_row": 0}, ["Hello", "Good day"]),
    "numbered.csv": ("1;Hello\n2;Good day\n", "'Hello'", {"header_row": 0}, ["Hello", "Good day"]),
    "odd_name.csv": ("Utterance\nGood day\n", "'Utterance'", {"header_row": 1}, ["Good day"]),
    "plain.tsv": ('id\ttext\n1\t"a\n2\tb"\n', "line 2", {"quoted_cells": False}, ['"a', 'b"']),
    "quoted.tsv": ('id\ttext\n1\t"f:\n\tb"\n', "line 2", {"quoted_cells": True}, ["f:\n\tb"]),
    "records.dat": (['{"text": "a"}'], "JSON", {"file_format": "json"}, ["a"]),
    "records.txt": (['{"text": "a"}'], "JSON", {"file_format": "text"}, ['{"text": "a"}']),
    "posts.jsonl": (
        ['{"body": "Post", "comments": [{"text": "A comment"}]}', '{"body": "Next", "comments": []}'],
        "'body'.*'comments.text'",
        {"text_column_name": "body"},
        ["Post", "Next"],
    ),
    "inner.jsonl": (
        ['{"id": "d0", "doc": {"text": "a"}}'] * 2,
        "'doc.text'",
        {"text_column_name": "doc.text"},
        ["a"] * 2,
    ),
    "version.json": (
        '{"version": "1.0", "data": ["one", "two"]}',
        "'data'",
        {"text_column_name": "data"},
        ["one", "two"],
    ),
    "inner.parquet": (
        parquet({"id": ["d0"] * 2, "doc": [{"text": "a"}] * 2}),
        "'doc.text'",
        {"text_column_name": "doc.text"},
        ["a"] * 2,
    ),
    "lists.parquet": (
        parquet({"id": ["d0"], "parts": [["One", "Two"]]}),
        "'parts'",
        {"text_column_name": "parts"},
        ["One", "Two"],
    ),
}


class CorpusFilesTest(CorpusTestCase):
    def read(self, *paths, **flags):
        """The training documents, which must be the same streamed or not."""
        flags.update(train_file=list(paths), validation_file=self.write("../valid.txt", '"Held out."'))
        on_disk = texts_of(self.load(**flags).train)
        self.assertEqual(texts_of(self.load(**flags, streaming=True).train), on_disk)
        return on_disk

    @parameterized.expand(SAME_TEXT)
    def test_same_text_gives_same_documents(self, name):
        self.assertEqual(self.read(self.write(name, SAME_TEXT[name])), DOCUMENTS)

    @parameterized.expand(UNREADABLE)
    def test_error_names_file_place_and_fix(self, name):
        content, message = UNREADABLE[name]
        with self.assertRaisesRegex(ValueError, f"{name}.*{message}"):
            self.read(self.write(name, content))
        self.assertEqual(list(self.cache.rglob("*.arrow")), [])

    @parameterized.expand(AMBIGUOUS)
    def test_ambiguity_is_refused_until_the_flag_that_it_names_settles_it(self, name):
        content, shown, flags, expected = AMBIGUOUS[name]
        path = self.write(name, content)
        with self.assertRaisesRegex(ValueError, f"{name}.*{shown}.*--{next(iter(flags))}"):
            self.read(path)
        self.assertEqual(self.read(path, **flags), expected)

    def test_named_encoding_yields_to_a_byte_order_mark(self):
        self.write("a.txt", "“café”".encode("cp1252"))
        self.write("b.txt", "naïve".encode("utf-16"))
        self.assertEqual(self.read(self.folder, encoding="cp1252"), ["“café”", "naïve"])

    def test_named_encoding_is_pythons_and_not_the_webs(self):
        self.assertEqual(self.read(self.write("a.txt", b"a\x93b"), encoding="latin-1"), ["a\x93b"])

    def test_named_column(self):
        self.write("a.csv", "Export\ntext;Body\na;b\n")
        self.write("b.jsonl", '{"text": "c", "body": "d"}')
        self.write("c.parquet", parquet({"text": ["e"], "body": ["f"]}))
        self.assertEqual(self.read(self.folder, text_column_name="body"), ["b", "d", "f"])
        with self.assertRaisesRegex(ValueError, "no column 'prose'. Its columns are: 'text', 'Body'"):
            self.read(self.folder, text_column_name="prose")

    def test_line_breaks_inside_a_cell(self):
        self.write("a.csv", 'text\r\n"a\r\n\r\nb"\r\n')
        self.write("b.jsonl", json.dumps({"text": "a\r\n\r\nb"}))
        self.assertEqual(self.read(self.folder), ["a\n\nb"] * 2)

    def test_unquoted_tsv_with_an_open_quote_loses_no_row(self):
        self.assertEqual(self.read(self.write("a.tsv", 'id\ttext\n1\t"a\n2\tb\n3\tc "d" e\n')), ['"a', "b", 'c "d" e'])

    def test_files_globs_and_folders(self):
        for name in ("a.txt", "b[1].txt", "sub/c.txt", "README.md", ".hidden.txt", "picture.png"):
            self.write(name, name)
        self.write("empty.csv", "")
        expected = ["a.txt", "b[1].txt", "sub/c.txt"]
        with self.assertLogs("transformers.data.corpus.sources", "WARNING") as logs:
            self.assertEqual(self.read(self.folder), expected)
        self.assertIn("picture.png", logs.output[0])
        self.assertEqual(self.read(f"{self.folder}/**/*.txt"), expected)
        self.assertEqual(self.read(self.folder / "b[1].txt", f"{self.folder}/*.txt"), ["b[1].txt", "a.txt"])
        with self.assertRaisesRegex(FileNotFoundError, r"matches .*\*\.jsonl"):
            self.read(f"{self.folder}/*.jsonl")

    def test_save_to_disk_folder(self):
        datasets.Dataset.from_list(RECORDS).save_to_disk(self.folder / "saved", num_shards=2)
        self.assertEqual(self.read(self.folder / "saved"), DOCUMENTS)

    def test_any_division_into_blocks_reads_each_line_once(self):
        rng = random.Random(0)
        for _ in range(30):
            lines = ["é" * rng.randrange(6) for _ in range(12)]
            content = "".join(line + rng.choice(["\n", "\r\n", "\r"]) for line in lines).encode()
            file = CorpusFile(self.write("a.txt", content))
            step = rng.randint(1, 9)
            blocks = [Block(file, (start, start + step)) for start in range(0, len(content), step)]
            self.assertEqual([text for block in blocks for text in block.documents()], list(filter(None, lines)))

    def test_long_document_is_cut_alike_in_every_format(self):
        text = " ".join(make_documents(4000))
        parts = self.read(self.write("a.txt", text))
        self.assertEqual(" ".join(parts), text)
        self.assertLessEqual(max(map(len, parts)), MAX_DOCUMENT_CHARACTERS)
        self.assertEqual(self.read(self.write("a.json", json.dumps([{"text": text}]))), parts)
        self.assertEqual(self.read(self.write("a.csv", table([[text]], ["text"]))), parts)
        self.assertEqual(list(cut_document(["abcde", "fg h"], limit=3)), ["abc", "def", "g h"])

    def test_file_without_line_breaks_is_read_in_bounded_memory(self):
        path = self.write("a.txt", "word " * 2_000_000)
        tracemalloc.start()
        self.addCleanup(tracemalloc.stop)
        blocks = plan_blocks(find_files([path], "train"), None, None)
        count = sum(text.count("word") for block in blocks for text in block.documents())
        self.assertEqual(count, 2_000_000)
        self.assertLess(tracemalloc.get_traced_memory()[1], 2_000_000)

    @parameterized.expand([("jsonl", '{"text": "%s"}'), ("csv", "text\n%s"), ("json", '["%s"]')])
    def test_record_over_the_limit_is_refused(self, suffix, template):
        path = self.write(f"a.{suffix}", template % ("word " * 100_000))
        limits = {"MAX_RECORD_CHARACTERS": 1000, "MAX_JSON_CHARACTERS": 2000}
        with (
            patch("transformers.data.corpus.reading.MAX_RECORD_CHARACTERS", 1000),
            patch.multiple("transformers.data.corpus.json_reader", **limits),
            self.assertRaisesRegex(ValueError, r"line \d: .*longer than the limit"),
        ):
            self.read(path)
