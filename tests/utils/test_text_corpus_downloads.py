import bz2
import gzip
import heapq
import json
import os
import random
import textwrap
import uuid
import zipfile
from pathlib import Path
from unittest.mock import patch

import datasets
from parameterized import parameterized

from tests.utils.corpus_helper import WORDS, CorpusTestCase, texts_of
from transformers import CorpusArguments, load_text_corpus


RNG = random.Random(0)


def words(least, most):
    return " ".join(RNG.choices(WORDS, k=RNG.randint(least, most)))


SENTENCES = [words(5, 25).capitalize() + "." for _ in range(300)]
PARAGRAPHS = [" ".join(SENTENCES[start : start + 5]) for start in range(0, 300, 5)]
NUMBERED = [f"{number}\t{text}" for number, text in enumerate(SENTENCES, 1)]
TABLE = [f"{number}\t{7 * number}\t3" for number in range(3000)]
WIKI = "".join(
    f'<doc id="{number}" url="https://example.org/?curid={number}" title="T">\nT{number}\n\n{text}\n&lt;3\n\n</doc>\n'
    for number, text in enumerate(PARAGRAPHS)
)
ORDINARY = {
    "sentences": SENTENCES,
    "no_punctuation": [words(14, 14) for _ in range(300)],
    "cut_without_punctuation": textwrap.wrap(words(3000, 3000), 70),
    "verse": [words(11, 13).capitalize() + RNG.choice(["", "", ",", ".\n"]) for _ in range(300)],
    "lowercase_verse": [words(11, 13) + RNG.choice(["", ",", ";", ".\n"]) for _ in range(300)],
    "chat": [
        f"[2024-03-01 12:{n % 60:02}:07] <al> {RNG.choice(['ok', 'www.example.org', words(1, 9)])}" for n in range(300)
    ],
    "phonemes": [" ".join(RNG.choices(["ðə", "ˈɹɪvɚ", "ni3", "AH0", "tʃ"], k=20)) for _ in range(300)],
    "chinese": ["".join(RNG.choices("山水日月人中文，2024", k=RNG.randint(55, 70))) + "。" for _ in range(300)],
    "marked_sentences": [f"<s> {text} </s>" for text in SENTENCES],
    "code": Path(heapq.__file__).with_name("argparse.py").read_text("utf-8").splitlines(),
}
NOT_TEXT = {
    "html": [f'<p class="body">{text}</p>' for text in SENTENCES],
    "wikitext": [f"[[River|{text}]] {text}" for text in SENTENCES],
    "numbers": TABLE,
    "urls": [f"https://example.org/page/{number}" for number in range(300)],
    "ids": [str(uuid.UUID(int=RNG.getrandbits(128))) for _ in range(300)],
}


class DownloadCase(CorpusTestCase):
    def read(self, path, **flags):
        valid = datasets.Dataset.from_dict({"text": ["Held out."], flags.get("text_column_name", "text"): ["Held."]})
        args = CorpusArguments(train_file=[str(path)], **flags)
        return texts_of(load_text_corpus(args, str(self.cache), eval_dataset=valid).train)

    def zip(self, members):
        with zipfile.ZipFile(path := self.folder / "download.zip", "w") as archive:
            for name, lines in members.items():
                archive.writestr(name, "\n".join(lines))
        return path

    def assert_needs(self, path, expected, **flag):
        """It is refused until it has the one `flag`, which the error names."""
        [(name, value)] = flag.items()
        for streaming in (False, True):
            with self.assertRaisesRegex(ValueError, f"--{name} {value}" if value is not True else f"--{name}"):
                self.read(path, streaming=streaming)
            self.assertEqual(self.read(path, streaming=streaming, **flag), expected)


class LayoutTest(DownloadCase):
    def test_wikiextractor(self):
        redirect = '<doc id="99" url="u" title="Old">\nOld\n\n</doc>\n'
        self.write("AA/wiki_00", WIKI + redirect)
        self.write("AA/wiki_01.bz2", bz2.compress(WIKI.replace("\n", "\r\n").encode("utf-8-sig")))
        articles = [f"T{number}\n{text}\n<3" for number, text in enumerate(PARAGRAPHS)] * 2
        self.assert_needs(self.folder, articles, file_format="wikiextractor")
        self.write("SOURCE.md", "Downloaded in May.")
        with self.assertRaisesRegex(ValueError, "wiki_00"):
            self.read(self.folder)
        self.assertEqual(self.read(self.folder, file_format="wikiextractor"), articles)
        self.assertEqual(self.read(self.folder, text_as_is=True), ["Downloaded in May."])

    @parameterized.expand([(WIKI + "Stray text.\n",), (WIKI[:-8],), ("No tags.",)])
    def test_what_is_not_wikiextractors_is_not_dropped(self, content):
        with self.assertRaises(ValueError):
            self.read(self.write("wiki_00", content), file_format="wikiextractor")

    def test_leipzig(self):
        self.assert_needs(self.write("renamed/news.txt", NUMBERED), SENTENCES, file_format="leipzig")
        for name in ("co_n", "inv_w", "inv_so"):
            self.write(f"hun/hun_news_10K-{name}.txt", TABLE)
        self.write("hun/hun_news_10K-words.txt", [f"{number}\t{word}\t5" for number, word in enumerate(WORDS * 50)])
        self.write("hun/hun_news_10K-sentences.txt", NUMBERED)
        self.assert_needs(self.folder / "hun", SENTENCES, file_format="leipzig")
        with self.assertRaisesRegex(ValueError, "line 301"):
            self.read(self.write("broken.txt", [*NUMBERED, "No number."]), file_format="leipzig")

    @parameterized.expand([("ids", "en/a.xml.gz\thu/a.xml.gz\ts1\ts1"), ("xml", '<link xtargets="1;1" />')])
    def test_moses(self, suffix, row):
        english, hungarian = SENTENCES[:150], SENTENCES[150:]
        sides = {"Books.en-hu.en": english, "Books.en-hu.hu": hungarian, "README": ["About."]}
        path = self.zip(sides | {f"Books.en-hu.{suffix}": [row] * 150})
        self.assert_needs(path, SENTENCES, file_format="moses")
        self.assertEqual(self.read(path, file_format="moses", text_column_name="hu"), hungarian)
        with self.assertRaisesRegex(ValueError, "'en', 'hu'"):
            self.read(path, file_format="moses", text_column_name="de")
        self.assertEqual(self.read(self.zip(sides)), SENTENCES)

    @parameterized.expand([(60, "\n"), (72, "\r\n"), (100, "\n")])
    def test_a_wrapped_book(self, width, end):
        book = "\n \n\n".join(textwrap.fill(each, width, initial_indent="  ") for each in PARAGRAPHS)
        self.assert_needs(self.write("book.txt", book.replace("\n", end)), PARAGRAPHS, document="paragraph")

    def test_wrapped_chinese_gets_no_spaces(self):
        path = self.write("book.txt", "山水日月\n人中文。\n\n水 a\nb 月")
        self.assertEqual(self.read(path, document="paragraph"), ["山水日月人中文。", "水 a b 月"])


class TextCheckTest(DownloadCase):
    @parameterized.expand(ORDINARY.items())
    def test_ordinary_text_is_read(self, _, lines):
        self.assertEqual(self.read(self.write("a.txt", lines)), [line.strip() for line in lines if line.strip()])

    @parameterized.expand(NOT_TEXT.items())
    def test_other_text_stops_until_it_is_meant(self, _, lines):
        self.assert_needs(self.write("a.txt", lines), lines, text_as_is=True)
        self.assert_needs(
            self.write("a.jsonl", [json.dumps({"text": each}) for each in lines]), lines, text_as_is=True
        )
        with self.assertRaisesRegex(ValueError, "--text_as_is"):
            load_text_corpus(CorpusArguments(), train_dataset=datasets.Dataset.from_dict({"text": lines}))

    def test_the_sample_comes_from_all_over(self):
        self.assertEqual(len(self.read(self.write("a.txt", TABLE[:500] + SENTENCES))), 800)
        with self.assertRaisesRegex(ValueError, "numbers"):
            self.read(self.write("b.txt", SENTENCES[:100] + TABLE))

    def test_code_may_be_markup(self):
        self.write("page.jsx", NOT_TEXT["html"])
        self.assertEqual(len(self.read(self.folder, document="file")), 1)

    def test_a_title_is_not_taken_for_text_that_starts_late(self):
        records = [{"title": "A page", "body": None if number < 150 else "Text."} for number in range(200)]
        table = ["title,body", *(f"A page,{each['body'] or ''}" for each in records)]
        for path, flags in (
            (self.write("a.jsonl", [*map(json.dumps, records)]), {}),
            (self.write("a.csv", table), {"header_row": 1}),
        ):
            with self.assertRaisesRegex(ValueError, "--text_column_name"):
                self.read(path, **flags)
        self.assertEqual(self.read(self.write("b.jsonl", [*map(json.dumps, records[:150])])), ["A page"] * 150)


class FilesTest(DownloadCase):
    def test_brackets_in_a_name_are_that_name(self):
        for name in ("set[1]/a.txt", "set1/a.txt", "set[1]/part2.txt"):
            self.write(name, name)
        self.assertEqual(self.read(self.folder / "set[1]/a*.txt"), ["set[1]/a.txt"])
        self.assertEqual(self.read(self.folder.parent / "*/set[1]/a.txt"), ["set[1]/a.txt"])
        self.assertEqual(self.read(self.folder / "set[1]/part[0-9].txt"), ["set[1]/part2.txt"])

    @parameterized.expand([("cp1252",), ("utf-16-le",)])
    def test_one_file_in_another_encoding_gets_no_advice_for_all(self, encoding):
        self.write("b.txt", "Un café.".encode(encoding))
        with self.assertRaisesRegex(ValueError, f"b.txt.*--encoding {encoding}"):
            self.read(self.folder)
        self.write("a.txt", "Naïve.")
        with self.assertRaisesRegex(ValueError, "b.txt") as raised:
            self.read(self.folder)
        self.assertNotIn(encoding, str(raised.exception))

    def test_an_archives_list_is_not_read_for_each_member(self):
        path = self.zip({f"{number:03}.txt": [text] for number, text in enumerate(SENTENCES)})
        with patch("zipfile.ZipFile", wraps=zipfile.ZipFile) as opened:
            self.assertEqual(self.read(path), SENTENCES)
        self.assertLess(opened.call_count, 5)
        self.assertEqual(self.read(self.zip({"000.txt": ["Another."]})), ["Another."])

    def test_json_past_the_limit_is_not_parsed(self):
        content = json.dumps(["é" * 50] * 100, ensure_ascii=False).encode()
        for path in (self.write("a.json", content), self.write("a.json.gz", gzip.compress(content))):
            with patch("transformers.data.corpus.json_reader.MAX_JSON_CHARACTERS", 6000):
                self.assertEqual(len(self.read(path)), 100)
            with patch.multiple("transformers.data.corpus.json_reader", MAX_JSON_CHARACTERS=5000, json_records=None):
                with self.assertRaisesRegex(ValueError, "limit"):
                    self.read(path)

    def test_only_a_files_content_makes_a_new_cache(self):
        path = self.write("a.txt", "One.")
        self.read(path)
        os.chmod(path, 0o600)
        os.utime(path, ns=(1, 1))
        self.assertEqual((self.read(path), len(list(self.cache.rglob("documents.arrow")))), (["One."], 1))
        os.utime(self.write("a.txt", "Two."), ns=(1, 1))
        self.assertEqual(self.read(path), ["Two."])

    @parameterized.expand([(False,), (True,)])
    def test_indentation_is_kept_and_changes_no_split(self, streaming):
        lines = [" " * (number % 3) + f"line {number}" for number in range(400)]
        for path in (self.write("a.txt", lines), self.write("a.jsonl", [json.dumps(each) for each in lines])):
            kept, plain = (
                self.load(train_file=path, streaming=streaming, keep_indentation=each) for each in (True, False)
            )
            self.assertCountEqual(texts_of(kept.train) + texts_of(kept.validation), lines)
            self.assertEqual([each.strip() for each in texts_of(kept.train)], texts_of(plain.train))
