"""A result belongs to the text and the code that gave it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import datasets
import psutil
import torch
from parameterized import parameterized

from tests.pretraining.pretrain_helper import SIZES, PretrainCase, make_texts, weights, write_corpus
from transformers import T5Config, T5ForConditionalGeneration, set_seed
from transformers.models.t5 import modeling_t5
from transformers.pretraining.fill import fill
from transformers.pretraining.folder import input_digests
from transformers.pretraining.folder.code_digest import CodeDigest
from transformers.pretraining.folder.input_digests import InputDigests
from transformers.pretraining.settings.inputs import Inputs
from transformers.testing_utils import require_torch


def run_cell(code):
    """As in a notebook, its classes and functions have no file."""
    exec(code, namespace := {"__name__": "__main__"})
    return namespace["code"]


def redact(path, keeps_time=False):
    """Changes one letter in the middle."""
    before, content = os.stat(path), bytearray(Path(path).read_bytes())
    content[content.index(b"a", len(content) // 2)] = ord("b")
    Path(path).write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + (0 if keeps_time else 10**9)))


# Each has one gap, for an `a` and then a `b`.
CELLS = {
    "constant": "code = lambda text: text + '%s'",
    "inner_function": "code = lambda text: ''.join(each + '%s' for each in text)",
    "helper": "def helper(text): return text + '%s'\ncode = lambda text: helper(text)",
    "table": "TABLE = {'x': ['%s']}\ncode = lambda text: TABLE.get(text)",
    "set": "code = lambda text: text in {'x', 'y', '%s'}",
    "number": "def make(n): return lambda text: text[:n]\ncode = make(ord('%s'))",
    "keyword": "def code(text, *, end='%s'): return text + end",
    "pattern": "import re\nRULE = re.compile('%s')\ncode = lambda text: RULE.sub('', text)",
    "bound_builtin": "import re\ncode = re.compile('%s').split",
    "partial": "import functools\ncode = functools.partial(lambda text, rules: text, rules={'x': '%s'})",
    "cached": "import functools\n@functools.cache\ndef code(text): return text + '%s'",
    "decorated": "import torch\n@torch.no_grad()\ndef code(text): return text + '%s'",
    "instance": "class A:\n def __init__(self, end): self.ends = [end]\n def __call__(self, t): pass\ncode = A('%s')",
    "slots": "class A:\n __slots__ = ['end']\n def run(self, text): pass\na = A()\na.end = '%s'\ncode = a.run",
    "base_class": "class Base:\n def forward(self): return '%s'\nclass code(Base): pass",
    "layer": "class Layer:\n @staticmethod\n def f(): return '%s'\nclass code:\n def __init__(self): Layer()",
    "property": "class code:\n @property\n def size(self): return '%s'",
    "library_object": "import string\nFORM = string.Template('%s')\ncode = lambda text: FORM.substitute()",
    "array": "import numpy\nROW = numpy.array([0] * 999 + [ord('%s')] + [0] * 999)\ncode = lambda text: ROW",
    "held_by_a_library": "import numpy\ncode = numpy.vectorize(lambda text: text + '%s')",
    "descriptor": "class A:\n def __get__(self, *_): return '%s'\nclass code:\n size = A()",
    "config": "import transformers\nclass code(transformers.T5Config):\n model_type = 'x'\n mode: str = '%s'",
    "dataclass": "import dataclasses\n@dataclasses.dataclass\nclass A:\n end: str\n def run(self): pass\ncode = A('%s').run",
    "recursion": "def code(text): return other(text)\ndef other(text): return code(text) + '%s'",
}
# How a transform may reach `rules.py`.
IMPORTS = {
    "module": "import rules\ndef swap(text): return rules.swap(text)",
    "name": "from rules import swap as inner\ndef swap(text): return inner(text)",
    "late": "def swap(text):\n    from rules import swap\n    return swap(text)",
    "getattr": "import rules\ndef swap(text): return getattr(rules, 'sw' + text[:0] + 'ap')(text)",
}
VARIANT = """
import torch, transformers
def change(states): return states * %s
class code(transformers.T5ForConditionalGeneration):
    def __init__(self, config):
        super().__init__(config)
        self.encoder.embed_tokens.register_forward_hook(lambda _, ids, states: change(states))
"""


@require_torch
class CodeDigestTest(PretrainCase):
    @parameterized.expand(CELLS.items())
    def test_it_follows_an_edit_and_not_a_comment(self, _, cell):
        first, again, edited = (run_cell(each) for each in (cell % "a", f"# A note.\n\n{cell % 'a'}", cell % "b"))
        self.assertEqual(CodeDigest(first).steady, CodeDigest(again).steady)
        self.assertEqual(CodeDigest(first).exact, CodeDigest(again).exact)
        self.assertNotEqual(CodeDigest(first).steady, CodeDigest(edited).steady)

    def test_it_is_the_same_in_another_process(self):
        cells = [cell % "a" for cell in (*CELLS.values(), VARIANT.replace("%s", "ord('%s')"))]
        cells += [
            "from random import choice\nimport logging\nlog = logging.getLogger('x')\ncode = lambda: (choice, log)"
        ]
        program = "from transformers.pretraining.folder.code_digest import CodeDigest\n"
        program += f"for cell in {cells!r}:\n exec(cell, space := {{'__name__': '__main__'}})\n"
        program += " print((found := CodeDigest(space['code'])).steady, found.exact)"
        environment = self.get_env() | {"PYTHONHASHSEED": "7"}
        printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True).split()
        here = [CodeDigest(run_cell(cell)) for cell in cells]
        self.assertEqual(printed, [each for found in here for each in (found.steady, found.exact)])


@require_torch
class ChangedInputsTest(PretrainCase):
    def assert_recalled(self, **flags):
        self.assertEqual((Path(self.train(**flags).output_dir).name, self.steps), ("out", []))

    def assert_trained_anew(self, **flags):
        run = self.train(**flags)
        self.assertNotEqual(Path(run.output_dir).name, "out")
        self.assertEqual(len(self.steps), 6)
        return run

    def test_a_class_that_was_edited_in_a_notebook(self):
        first = self.train(model=run_cell(VARIANT % 1))
        self.assert_recalled(model=run_cell(VARIANT % 1))
        self.assert_refused("model_class", self.train, model=run_cell(VARIANT % 2), resume_from_checkpoint=True)
        self.assertNotEqual(self.assert_trained_anew(model=run_cell(VARIANT % 2)).metrics, first.metrics)

    def test_a_model_object_with_another_hook_or_one_other_weight(self):
        def model(factor=1, last=0.0):
            set_seed(0)
            built = T5ForConditionalGeneration(T5Config(**SIZES))
            built.encoder.final_layer_norm.register_forward_hook(lambda _, given, states: states * factor)
            built.shared.weight.data[-1, -1] = last
            return {"model": built, "config_overrides": None}

        self.train(**model())
        self.assert_recalled(**model())
        self.assert_trained_anew(**model(factor=2))
        self.assert_trained_anew(**model(last=1.0))

    def test_a_layer_of_the_library_that_a_program_has_replaced(self):
        self.train()
        with patch.object(modeling_t5.T5LayerFF, "forward", lambda self, states: torch.tanh(states)):
            self.assert_trained_anew()

    @parameterized.expand(IMPORTS.items())
    def test_a_helper_module_of_a_transform(self, _, code):
        for letter in "XY":
            self.write_module("rules", f"def swap(text): return text.replace('a', '{letter}')")
            self.write_module("mine", code)
            vocabulary = self.train(transform="mine:swap").tokenizer.get_vocab()
            self.assertEqual({*"".join(vocabulary)} & {*"XY"}, {letter})

    def test_a_file_that_a_transform_names(self):
        cell = "import pathlib\ncode = lambda text: text.replace('a', pathlib.Path('letter.txt').read_text())"
        for letter in "XY":
            Path("letter.txt").write_text(letter, encoding="utf-8")
            self.assertIn(letter, "".join(self.train(transform=run_cell(cell)).tokenizer.get_vocab()))

    def test_a_transforms_own_cache_is_no_change(self):
        transform = run_cell("SEEN = {}\ncode = lambda text: SEEN.setdefault(text, text.upper())")
        self.train(transform=transform, kill_at=4)
        self.train(transform=transform)
        self.assertEqual(self.steps, [3, 4, 5, 6])
        self.assert_recalled(transform=transform)

    def test_code_that_cannot_be_followed_resumes_but_returns_no_old_result(self):
        cell = "def helper(text): return text\ncode = lambda text: globals()['helper'](text)"
        self.train(transform=run_cell(cell), kill_at=4)
        self.train(transform=run_cell(cell))
        self.assertEqual(self.steps, [3, 4, 5, 6])
        self.assert_trained_anew(transform=run_cell(cell))

    @parameterized.expand([(streams, is_large) for streams in (False, True) for is_large in (False, True)])
    def test_an_edit_that_keeps_a_files_size(self, streaming, is_large):
        self.enterContext(
            patch("transformers.pretraining.folder.input_digests._STREAMED_BYTES", 100 if is_large else 10**6)
        )
        write_corpus(count=600)
        self.train(streaming=streaming)
        self.assert_recalled(streaming=streaming)
        self.train(streaming=streaming, output_dir="unfinished", kill_at=4)
        redact("corpus.txt", keeps_time=True)
        self.assert_trained_anew(streaming=streaming)
        redact("corpus.txt")
        self.assert_refused("train_file", self.train, streaming=streaming, output_dir="unfinished")
        self.assert_refused("train_file", self.train, streaming=streaming, resume_from_checkpoint=True)

    @parameterized.expand([(False, shutil.copyfile), (True, shutil.copy2)])
    def test_a_copy_of_a_large_corpus_is_the_same(self, streaming, copy):
        self.enterContext(patch("transformers.pretraining.folder.input_digests._STREAMED_BYTES", 100))
        self.train(streaming=streaming, kill_at=4)
        os.replace(copy("corpus.txt", "copy.txt"), "corpus.txt")
        self.train(streaming=streaming)
        self.assertEqual(self.steps, [3, 4, 5, 6])

    def test_a_large_stream_is_not_read_whole_and_a_large_table_only_once(self):
        def bytes_read(**flags):
            before = psutil.Process().io_counters().read_chars
            InputDigests(Inputs({}), {"train_file": ["large.txt"], **flags}, self.folder / "out")
            return psutil.Process().io_counters().read_chars - before

        if not psutil.LINUX:
            self.skipTest("needs Linux's count of bytes read")
        Path("large.txt").write_bytes(b"Some text.\n" * 10**6)
        self.assertEqual(
            [each > 10**6 for each in (bytes_read(streaming=True), bytes_read(), bytes_read())], [0, 1, 0]
        )

    def test_one_other_row_of_a_table(self):
        texts = make_texts()
        self.train(train_file=None, train_dataset=texts)
        self.assert_recalled(train_file=None, train_dataset=make_texts())
        self.assert_trained_anew(train_file=None, train_dataset=[*texts[:70], "abc", *texts[71:]])

    @parameterized.expand(["map", "file"])
    def test_a_stream_resumes_only_if_its_functions_and_files_are_the_same(self, edited):
        def flags(end="a"):
            stream = datasets.load_dataset("text", data_files="corpus.txt", split="train", streaming=True)
            cell = f"code = lambda row: {{'text': row['text'].replace('hhh', '{end}')}}"
            return {"train_file": None, "train_dataset": stream.map(run_cell(cell))}

        self.train(**flags(), kill_at=4)
        self.train(**flags(), kill_at=6)
        self.assertEqual(self.steps, [3, 4, 5])
        if edited == "file":
            redact("corpus.txt")
        self.assert_refused("train_dataset", self.train, **flags("b" if edited == "map" else "a"))

    def test_a_large_dataset_on_disk_is_hashed_once_and_known_by_its_rows(self):
        def saved(folder, seed):
            datasets.Dataset.from_dict({"text": make_texts(seed=seed)}).save_to_disk(folder)
            return {"train_file": None, "train_dataset": datasets.load_from_disk(folder)}

        self.enterContext(patch.object(input_digests, "_STREAMED_BYTES", 100))
        hashed = self.enterContext(patch.object(input_digests, "_table_digest", wraps=input_digests._table_digest))
        self.train(**(first := saved("first", 0)))
        self.assert_recalled(**first)
        self.assertEqual(hashed.call_count, 1)
        self.assert_recalled(**saved("copy", 0))
        self.assert_trained_anew(**saved("other", 1))

    def test_a_finished_stream_object_is_trained_anew(self):
        stream = datasets.Dataset.from_dict({"text": make_texts()}).to_iterable_dataset()
        self.train(train_file=None, train_dataset=stream)
        self.assert_trained_anew(train_file=None, train_dataset=stream)

    @parameterized.expand([({},), ({"learning_rate": 0.01},)])
    def test_a_run_that_changed_on_the_way_is_not_the_one_of_its_last_flags(self, flags):
        self.train(kill_at=4)
        if not flags:
            redact("corpus.txt")
        self.call(resume_from_checkpoint="out", **flags)
        self.assertEqual(self.steps, [3, 4, 5, 6])
        self.assert_trained_anew(**flags)

    def test_damaged_weights_are_neither_scored_nor_tried(self):
        self.train()
        Path("out/model.safetensors").write_bytes(weights("out")[:-50] + bytes(50))
        self.assert_refused("model.safetensors", self.call, model="out", do_eval=True, train_file="corpus.txt")
        self.assertRaisesRegex(ValueError, "model.safetensors", fill, "out", "a <extra_id_0>")

    @parameterized.expand(["model.safetensors", "tokenizer.json", "all_results.json"])
    def test_a_finished_run_with_a_damaged_file_is_refused_and_can_be_repaired(self, name):
        first = self.train()
        sound = Path("out", name).read_bytes()
        for damage in (lambda path: path.write_bytes(sound[:-50] + bytes(50)), Path.unlink):
            damage(Path("out", name))
            self.assert_refused(f"{name}.*checkpoint-6", self.train)
            self.assert_refused(name, self.call, resume_from_checkpoint="out")
        self.call(resume_from_checkpoint="out/checkpoint-6")
        self.assertEqual((self.steps, weights("out")), ([], weights("out/checkpoint-6")))
        self.assertEqual(self.train().metrics["eval_loss"], first.metrics["eval_loss"])
