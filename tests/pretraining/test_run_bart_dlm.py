import json
import runpy
import sys
from pathlib import Path
from unittest.mock import patch

import torch

from tests.pretraining.families_helper import BART
from tests.pretraining.pretrain_helper import PretrainCase, read
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, BartConfig
from transformers.pretraining.fill import fill
from transformers.testing_utils import slow


SCRIPT = str(Path(__file__).resolve().parents[2] / "examples/pytorch/run_bart_dlm.py")
SMALL = f"--config_overrides {BART} --train_file corpus.txt --max_seq_length 32 --max_eval_samples 5 --save_steps 2"


class RunBartTest(PretrainCase):
    def run_script(self, flags):
        with patch.object(sys, "argv", [SCRIPT, *flags.split()]):
            runpy.run_path(SCRIPT, run_name="__main__")

    def test_with_no_model_it_trains_a_bart_and_its_tokenizer(self):
        self.run_script(f"{SMALL} --max_steps 2")
        Path("bart-dlm").rename("moved")
        self.run_script("--resume_from_checkpoint moved --max_steps 3")
        self.assertEqual((read("moved/config.json")["model_type"], read("moved/run_flags.json")["step"]), ("bart", 3))
        tokenizer = AutoTokenizer.from_pretrained("moved")
        self.assertEqual(tokenizer.decode(tokenizer.encode("ab <mask>")), "<s>ab<mask></s>")

    def test_the_flax_scripts_flags_work_in_a_file_too(self):
        sizes = {name: int(value) for name, value in (item.split("=") for item in BART.split(","))}
        BartConfig(**sizes).save_pretrained("start")
        flags = {
            **{"output_dir": "flax", "config_name": "start", "model_type": "bart", "train_file": "corpus.txt"},
            **{"mlm_probability": 0.2, "permute_sentence_ratio": 0.5, "poisson_lambda": 2.0, "max_seq_length": 64},
            **{"learning_rate": 1e-4, "warmup_steps": 2, "num_train_epochs": 1, "eval_steps": 2, "dtype": "float32"},
            **{"use_fast_tokenizer": False, "train_ref_file": "unread.txt", "overwrite_output_dir": True},
        }
        Path("flags.json").write_text(json.dumps(flags), encoding="utf-8")
        with self.assertLogs("transformers", "WARNING") as logs:
            self.run_script("flags.json")
        self.assertIn("--train_ref_file", str(logs.output))
        plan = read("flax/run_flags.json")["plan"]
        self.assertEqual((plan["objective"], plan["poisson_lambda"]), ("bart", 2.0))
        # The rate is absolute, as it was there.
        [state] = Path("flax").glob("checkpoint-*/optimizer.pt")
        self.assertFalse(any(group.get("scale_parameter") for group in torch.load(state)["param_groups"]))

    @slow
    def test_barts_own_weights_know_our_batches(self):
        from pydoc_data.topics import topics

        texts = [" ".join(text.split()) for text in topics.values()]
        flags = {"train_dataset": texts[10:], "eval_dataset": texts[:10], "max_seq_length": 128, "max_eval_samples": 8}
        before = self.call("facebook/bart-base", **flags, do_eval=True, output_dir="before").metrics
        self.assertGreater(before["eval_context_gain"], 2)
        after = self.call("facebook/bart-base", **flags, max_steps=4, per_device_train_batch_size=2, output_dir="out")
        self.assertLess(after.metrics["eval_loss"], before["eval_loss"])
        self.assertIn("Paris", fill("out", "The capital of France is <mask>."))
        self.assertEqual(AutoModelForSeq2SeqLM.from_pretrained("out").generation_config.forced_bos_token_id, 0)
