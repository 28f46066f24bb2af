"""A file of flags means what the same words mean on the command line."""

from contextlib import redirect_stderr
from functools import cache
from io import StringIO
from pathlib import Path
from unittest.mock import patch

from parameterized import parameterized

from tests.pretraining.pretrain_helper import PretrainCase
from transformers import HfArgumentParser
from transformers.pretraining.command_line import parse
from transformers.pretraining.settings.flags import GROUPS, _types, normalize
from transformers.pretraining.settings.flags_file import read_flags_file
from transformers.testing_utils import require_torch


WORDS = "no off yes true False 042 01000 1e-3 1_000 0x1F 1:30 1.10 2024-05-01 .5 none 2023".split()


def from_file(text, name="flags.yaml"):
    Path(name).write_text(text, encoding="utf-8")
    return normalize(read_flags_file(name))


@require_torch
class FlagsFileTest(PretrainCase):
    def test_each_word_under_each_type_of_flag(self):
        names, differences = {str(kinds): name for name, kinds in _types(GROUPS).items()}.values(), []
        parser = cache(lambda: HfArgumentParser(GROUPS, add_help=False, conflict_handler="resolve"))
        self.enterContext(patch("transformers.pretraining.command_line.HfArgumentParser", lambda *_, **__: parser()))
        self.enterContext(redirect_stderr(StringIO()))
        compared = 0
        for name, word in ((name, word) for name in names for word in WORDS):
            try:
                typed = normalize(parse([f"--{name}", word]))
            except (SystemExit, ValueError):
                continue
            # One value may be given with or without its list.
            read, compared = from_file(f"{name}: {word}"), compared + 1
            differences += [(name, word, typed, read)] if typed not in (read, {name: [read.get(name)]}) else []
        self.assertEqual(differences, [])
        self.assertGreater(compared, 100)

    @parameterized.expand(
        [
            ("train_file: [2023, 010]", {"train_file": ["2023", "010"]}),
            ("train_file: my notes.txt", {"train_file": ["my notes.txt"]}),
            ("special_tokens: <de> <hu>", {"special_tokens": ["<de>", "<hu>"]}),
            ("special_tokens: 'two words'", {"special_tokens": ["two words"]}),
            ("source_weights: 9 1e-1", {"source_weights": [9.0, 0.1]}),
            ("fsdp: no\nresume_from_checkpoint: no\nvalidation_file: null", {"fsdp": False}),
            ("<<: {seed: 1, max_steps: 2}\nseed: 3", {"seed": 3, "max_steps": 2}),
            (
                "lr_scheduler_kwargs: {min_lr: 1e-5, steps: 010, on: false, name: '7'}",
                {"lr_scheduler_kwargs": {"min_lr": 1e-5, "steps": 10, "on": False, "name": "7"}},
            ),
        ]
    )
    def test_lists_and_mappings(self, text, expected):
        self.assertEqual(from_file(text), expected)

    @parameterized.expand(
        [
            ("seed: 1\nseed: 2", "flags.yaml", "seed"),
            ('{"seed": 1, "seed": 2}', "flags.json", "seed"),
            ('{"train_file": [2023]}', "flags.json", "train_file"),
            ("streaming:", "flags.yaml", "streaming"),
            ("special_tokens: [[NLU]]", "flags.yaml", "special_tokens"),
        ]
    )
    def test_what_is_ambiguous_is_refused_by_name(self, text, file, flag):
        self.assertRaisesRegex(ValueError, flag, from_file, text, file)
