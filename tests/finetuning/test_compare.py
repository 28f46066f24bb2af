"""What `compare` makes of runs, and that their names stay text."""

import csv
import json
import re
import shutil
import statistics
from pathlib import Path
from unittest.mock import patch
from xml.etree import ElementTree

import torch
from markdown_it import MarkdownIt
from matplotlib import rc_context
from matplotlib.figure import Figure
from scipy import stats

from tests.finetuning.finetune_helper import FinetuneCase, make_rows, write_rows
from tests.pretraining.pretrain_helper import WIDE, read
from transformers import T5ForConditionalGeneration, compare
from transformers.cli.transformers import app


SAVEFIG = Figure.savefig


def named_in_notes(comparison):
    return " ".join(text for _, texts in comparison.notes for text in texts)


class CompareTest(FinetuneCase):
    def with_scores(self, name, scores, parts=(0, 0)):
        """A copy of the run `tuned`, as if it had had these results."""
        shutil.copytree("tuned", name)
        own = {"seeds": list(range(len(scores))), "test_scores": scores, "test_part_scores": parts}
        Path(name, "all_results.json").write_text(json.dumps(read("tuned/all_results.json") | own), "utf-8")
        return name

    def test_the_interval_is_paired_and_covers_seeds_and_test_rows(self):
        self.finetune()
        base, steady, noisy = [50, 60, 70], [53, 64, 73.5], [70, 50, 80]
        runs = [
            self.with_scores(*each) for each in {"base-3": base, "steady": steady, "noisy": noisy, "one": [99]}.items()
        ]
        runs.append(self.with_scores("few-rows", steady, parts=(-10, 17)))
        first, second, third, one, few_rows = compare(runs).rows
        self.assertEqual((first.mean, first.spread, first.difference), (60, 10, None))
        for row, scores in ((second, steady), (third, noisy)):
            low, high = stats.ttest_rel(scores, base).confidence_interval()
            self.assertAlmostEqual(row.low, low)
            self.assertAlmostEqual(row.high, high)
        self.assertEqual([row.beyond_noise for row in (second, third, one, few_rows)], [True, False, None, False])

    def test_fine_tunings_show_their_pretraining_and_what_differs(self):
        pretrained = self.pretrain()
        runs = [
            self.finetune("out", seeds=2, untrained=each, output_dir=f"untrained-{each}") for each in (True, False)
        ]
        write_rows("test.jsonl", make_rows(5, seed=9))
        other = self.finetune("out", output_dir="other-rows")
        shutil.rmtree("out")
        control, ours, apart = compare(*runs, other).rows
        self.assertEqual([row.scores for row in (control, ours)], [run.metrics["test_scores"] for run in runs])
        self.assertEqual((control.tokens, ours.tokens), (0, pretrained.metrics["train_tokens"]))
        self.assertEqual((ours.weights, ours.seconds > 0), (pretrained.model.num_parameters(), True))
        self.assertEqual((control.start, ours.start), ("untrained", "tuned"))
        self.assertEqual((ours.group, apart.group, apart.difference), (0, 1, None))

    def test_pretrainings_are_grouped_by_seed_and_meet_in_bits_per_byte(self):
        usual = [self.pretrain(seed=seed, output_dir=f"usual-{seed}") for seed in (1, 2)]
        wide = [self.pretrain(**WIDE, seed=seed, output_dir=f"wide-{seed}") for seed in (2, 1)]
        comparison = compare(usual + wide)
        losses = [[run.metrics["eval_loss"] for run in runs] for runs in (usual, wide[::-1])]
        self.assertEqual([row.scores for row in comparison.rows], losses)
        self.assertAlmostEqual(comparison.rows[1].low, stats.ttest_rel(*losses[::-1]).confidence_interval().low)
        self.assertEqual(comparison.rows[1].weights, wide[0].model.num_parameters())
        self.assertIn(["wide-2", "usual-1"], [texts for _, texts in comparison.notes])
        self.assertIn("d_model=64", named_in_notes(comparison))

        by_bytes = self.pretrain(tokenizer_name="bytes", output_dir="by-bytes")
        noisier = self.pretrain(mlm_probability=0.3, output_dir="noisier")
        rows = compare(*usual, by_bytes, noisier).rows
        bits = [statistics.fmean(run.metrics["eval_bits_per_byte"] for run in runs) for runs in (usual, [by_bytes])]
        self.assertEqual([row.mean for row in rows], [*bits, noisier.metrics["eval_loss"]])
        self.assertEqual([row.difference is None for row in rows], [True, False, True])

        self.finetune()
        for wrong in ("tuned", "bytes"):
            self.assert_refused("runs? of|either", lambda wrong=wrong: compare("usual-1", wrong))

    def test_a_variant_that_lacks_part_of_the_tuned_start_is_shown(self):
        class Other(T5ForConditionalGeneration):
            def __init__(self, config):
                super().__init__(config)
                self.encoder.block[0].layer[-1].DenseReluDense = torch.nn.Linear(config.d_model, config.d_model)

        runs = [self.pretrain(), self.pretrain(Other, output_dir="variant")]
        for comparison in (compare(runs), compare([self.finetune(run) for run in runs])):
            self.assertIn("encoder.block.0.layer.1.DenseReluDense.wo.weight", named_in_notes(comparison))
            self.assertNotEqual(*(row.start for row in comparison.rows))

    def test_names_stay_text_in_every_format(self):
        self.finetune()
        names = ["=SUM(A1)|*x*", r"[a] $\frac$ 5% <b>`&_"]
        runs = [self.with_scores(name, [1, 2]) for name in ("a", "b")]
        files = [f"out/table.{suffix}" for suffix in ("md", "csv", "tex", "svg")]
        with rc_context({"svg.fonttype": "none"}), patch.object(Figure, "savefig", SAVEFIG):
            app(["compare", *runs, "--names", *names, "--output", *files], standalone_mode=False)
        markdown, table, latex, plot = (Path(each).read_text(encoding="utf-8") for each in files)

        page = ElementTree.fromstring(f"<page>{MarkdownIt('js-default').render(markdown)}</page>")
        self.assertEqual([row.find("td/code").text for row in page.iterfind("table/tbody/tr")], names)
        self.assertEqual([row["name"] for row in csv.DictReader(table.splitlines())], [f"'{names[0]}", names[1]])
        rows = latex.partition("\\midrule\n")[2].splitlines()[:2]
        unescaped = [re.sub(r"\\text[a-z]+\{\}|\$\\pm\$|\\[&%$#_{}]|\{[\[*]\}", "", row[:-2]) for row in rows]
        self.assertEqual([re.findall(r"[\\%$#_^~<>|\[]", row) for row in unescaped], [[], []])
        self.assertEqual([row.count("&") for row in unescaped], [10, 10])
        self.assertLessEqual({*names}, {each.text for each in ElementTree.fromstring(plot).iter()})
        self.assert_refused("must end in", lambda: compare(runs, output="table.xlsx"))
