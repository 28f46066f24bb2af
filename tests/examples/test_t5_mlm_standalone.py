import json
import math
import random
import runpy
import sys
from pathlib import Path
from unittest.mock import patch

from transformers import AutoModelForSeq2SeqLM, ByT5Tokenizer
from transformers.testing_utils import TestCasePlus


class T5MLMExampleTests(TestCasePlus):
    def setUp(self):
        super().setUp()
        self.folder = Path(self.get_auto_remove_tmp_dir())
        ByT5Tokenizer().save_pretrained(self.folder)
        # Each line repeats one of 16 letters, so only the input tells what a span hides.
        letters = random.Random(0).choices("abcdefghijklmnop", k=200)
        (self.folder / "text.txt").write_text(
            "".join(f"{letter * (40 + index)}\n" for index, letter in enumerate(letters))
        )

    def run_t5_mlm(self, name, flags):
        script = str(self.examples_dir / "pytorch/language-modeling/run_t5_mlm.py")
        flags += f" --train_file {self.folder}/text.txt --cache_dir {self.folder} --output_dir {self.folder / name}"
        with patch.object(sys, "argv", [script, *flags.split(), "--max_seq_length", "32", "--do_eval", "--use_cpu"]):
            runpy.run_path(script, run_name="__main__")
        return json.loads((self.folder / name / "eval_results.json").read_text())

    def new_model(self, overrides=""):
        size = "d_model=32,d_kv=8,d_ff=32,num_heads=4,num_layers=1,dropout_rate=0"
        return f"--model_type t5 --tokenizer_name {self.folder} --config_overrides {size}{overrides}"

    def test_run_t5_mlm_learns_from_its_input(self):
        flags = "--do_train --max_steps 80 --learning_rate 0.05 --line_by_line --mean_noise_span_length 1"
        result = self.run_t5_mlm("run", f"{self.new_model()} {flags}")
        # Without its input, a model must guess the first letter: a loss of ln(16) in about 12 labels.
        self.assertLess(result["eval_loss"], 0.1)
        self.assertGreater(result["eval_accuracy"], 0.97)

    def test_run_t5_mlm_keeps_a_separate_head(self):
        flags = f"{self.new_model(',tie_word_embeddings=false')} --do_train --max_steps 2"
        trained = self.run_t5_mlm("run", flags)
        self.assertLess(trained["eval_loss"], math.log(384) + 1)
        model = AutoModelForSeq2SeqLM.from_pretrained(self.folder / "run")
        self.assertFalse(model.lm_head.weight.equal(model.shared.weight))
        flags = f"--model_name_or_path {self.folder}/run --seed 1 --per_device_eval_batch_size 3"
        self.assertAlmostEqual(self.run_t5_mlm("again", flags)["eval_loss"], trained["eval_loss"], places=4)
