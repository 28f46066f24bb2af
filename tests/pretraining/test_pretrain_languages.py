"""mBART's language codes: one for each source, and new ones."""

import json
from pathlib import Path
from unittest.mock import patch

import torch
from parameterized import parameterized

from tests.pretraining.families_helper import BART
from tests.pretraining.pretrain_helper import SHORT, PretrainCase, make_texts, read, weights
from transformers import (
    AutoTokenizer,
    MBart50Tokenizer,
    MBartConfig,
    MBartForConditionalGeneration,
    MBartTokenizer,
)
from transformers.pretraining.objectives.bart import BartDenoising
from transformers.pretraining.objectives.languages import language_codes


TWO = SHORT | {"train_file": ["corpus.txt", "upper.txt"], "src_lang": ["de_DE", "hu_HU"]}


def save_mbart(cls=MBart50Tokenizer):
    Path("upper.txt").write_text("\n".join(make_texts(seed=1)).upper(), encoding="utf-8")
    pieces = [*["<s>", "<pad>", "</s>", "<unk>"][cls is MBart50Tokenizer :], "▁", *"abcdefghABCDEFGH"]
    tokenizer = cls(vocab=[(piece, -1.0) for piece in pieces])
    tokenizer.save_pretrained("base")
    sizes = {name: int(value) for name, value in (item.split("=") for item in BART.split(","))}
    model = MBartForConditionalGeneration(MBartConfig(**sizes | {"vocab_size": len(tokenizer)}))
    model.save_pretrained("base")
    return tokenizer, model.model.shared.weight.detach()


class LanguageCodesTest(PretrainCase):
    @parameterized.expand(
        [
            (MBart50Tokenizer, 0, {}),
            (MBartTokenizer, -1, {"streaming": True}),
            (MBart50Tokenizer, 0, {"data_order": "trainer", "replace_tokenizer": 120}),
        ]
    )
    def test_each_row_has_its_sources_code(self, cls, place, flags):
        save_mbart(cls)
        rows, corrupt = [], BartDenoising.corrupt

        def noted(objective, *args):
            rows.extend((batch := corrupt(objective, *args))["labels"].tolist())
            return batch

        with patch.object(BartDenoising, "corrupt", noted):
            tokenizer = self.call("base", **TWO, **flags).tokenizer
        found = {
            (tokenizer.decode(row[place]), tokenizer.decode(row, skip_special_tokens=True).isupper()) for row in rows
        }
        self.assertEqual((found, max(map(len, rows))), ({("de_DE", False), ("hu_HU", True)}, 32))
        self.call("base", **TWO | {"output_dir": "again"}, **flags, kill_at=4)
        self.call(resume_from_checkpoint="again")
        self.assertEqual(weights("again"), weights("out"))

    def test_a_new_code_starts_from_the_others_and_is_saved(self):
        old, before = save_mbart()
        run = self.call("base", **SHORT, train_file="corpus.txt", src_lang="hu_HU", learning_rate=0.0)
        others = before[old.convert_tokens_to_ids(language_codes(old))].mean(0)
        torch.testing.assert_close(run.model.model.shared.weight[len(old)], others)
        self.assertEqual(self.call(resume_from_checkpoint="out", max_steps=7).tokenizer("a").input_ids[0], len(old))
        self.assertEqual(AutoTokenizer.from_pretrained("out")("a").input_ids[0], len(old))
        self.assert_refused("new run", self.call, resume_from_checkpoint="out", max_steps=9, src_lang="sk_SK")

    def test_each_source_needs_a_code(self):
        save_mbart()
        for flags in ({"train_file": "corpus.txt"}, {"validation_file": "corpus.txt"}):
            self.assert_refused("one source for each", self.call, model="base", **TWO | flags)

    def test_a_stored_runs_one_code_still_matches_its_command(self):
        save_mbart()
        flags = SHORT | {"train_file": "corpus.txt", "src_lang": "de_DE"}
        self.call("base", **flags, kill_at=4)
        for path in Path("out").rglob("run_flags.json"):
            if path.parent.name == "out":
                stored = json.dumps(read(path) | {"format_version": 2, "contents": {}})
                path.write_text(stored.replace('["de_DE"]', '"de_DE"'), encoding="utf-8")
        self.call("base", **flags)
        self.assertEqual(self.steps, [3, 4, 5, 6])
