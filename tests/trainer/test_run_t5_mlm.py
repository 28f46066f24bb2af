import contextlib
import importlib.util
import json
import math
import random
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

from parameterized import parameterized

from tests.pretraining.pretrain_helper import capture_printed
from transformers import AutoModelForSeq2SeqLM, ByT5Tokenizer, T5Config, is_torch_available, logging
from transformers.testing_utils import (
    CaptureLogger,
    TestCasePlus,
    get_torch_dist_unique_port,
    require_torch,
    require_torch_gpu,
    slow,
)


if is_torch_available():
    import torch
    from safetensors.torch import load_file

    from transformers import Trainer, pretrain

SCRIPT = Path(__file__).parents[2] / "examples/pytorch/run_t5_mlm.py"
SMALL = "--config_overrides vocab_size=200,d_model=32,d_kv=8,d_ff=32,num_layers=1,dropout_rate=0.1"
QUICK = "--max_seq_length 32 --per_device_train_batch_size 4 --max_eval_samples 6 --use_cpu"
FLAX_FLAGS = """
    --model_type=t5 --max_seq_length=128 --per_device_train_batch_size=32 --per_device_eval_batch_size=32 --adafactor
    --learning_rate=0.005 --weight_decay=0.001 --warmup_steps=2000 --overwrite_output_dir --logging_steps=500
    --save_steps=10000 --eval_steps=500 --num_train_epochs=10
"""


def write_text(path, lines, seed=0):
    """Lines that each repeat one word, so that a hidden word can be told from its neighbours and from nothing else."""
    rng = random.Random(seed)
    words = [first + second for first in ("ka", "lo", "mi", "nu") for second in ("ter", "san", "dor", "vik")]
    path.parent.mkdir(exist_ok=True)
    # Files of two seeds share no line.
    path.write_text(
        "".join(" ".join([rng.choice(words)] * (70 + seed)) + ".\n" for _ in range(lines)), encoding="utf-8"
    )


def read(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


@require_torch
class RunT5MLMTest(TestCasePlus):
    def setUp(self):
        super().setUp()
        self.folder = Path(self.get_auto_remove_tmp_dir())
        self.enterContext(contextlib.chdir(self.folder))
        write_text(self.folder / "data/train.txt", 100)
        spec = importlib.util.spec_from_file_location("run_t5_mlm", SCRIPT)
        self.example = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self.example)

    def run_example(self, flags):
        """Runs the script in this process, keeps its Trainer, and returns what the script printed."""

        def keep_trainer(trainer, *args, **kwargs):
            self.trainer = trainer
            set_up(trainer, *args, **kwargs)

        set_up = Trainer.__init__
        with (
            patch.object(sys, "argv", [str(SCRIPT), *flags.split()]),
            patch.object(Trainer, "__init__", keep_trainer),
            patch("datasets.config.HF_DATASETS_CACHE", self.folder / "cache"),
            capture_printed() as printed,
            CaptureLogger(logging.get_logger("transformers")) as warnings,
        ):
            self.example.main()
        return warnings.out + printed.getvalue().rstrip()

    def test_the_script_is_short_and_writes_what_the_call_writes(self):
        self.assertLessEqual(len(SCRIPT.read_text(encoding="utf-8").splitlines()), 120)
        self.run_example("--max_steps 2 --max_eval_samples 2 --use_cpu --demonstration reference")
        run = pretrain(max_steps=2, max_eval_samples=2, use_cpu=True, demonstration="reference", output_dir="call")
        for name in ("model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"):
            self.assertEqual(Path("t5-mlm", name).read_bytes(), Path(run.output_dir, name).read_bytes(), name)

    def test_the_demonstration_leaves_a_whole_run_and_spares_it_the_next_time(self):
        log = self.run_example(f"{QUICK} --max_steps 3 --logging_steps 1 --report_to tensorboard")
        self.assertRegex(log, r"(?s)tokens per word.* dropped.*Held-out text.*\[.* \| \S.*\].*saved in \S*t5-mlm$")
        self.assertGreater(read("t5-mlm/train_results.json")["train_tokens_per_second"], 0)
        wanted = {"eval_loss", "eval_accuracy", "eval_context_gain", "eval_bits_per_byte"}
        self.assertLessEqual(wanted, read("t5-mlm/eval_results.json").keys())
        self.assertIn("trained from scratch", Path("t5-mlm/README.md").read_text(encoding="utf-8"))
        self.assertEqual(Path("t5-mlm/loss.png").read_bytes()[1:4], b"PNG")
        self.assertTrue(list(Path("t5-mlm").rglob("events.out.tfevents*")))

        weights = Path("t5-mlm/model.safetensors").read_bytes()
        self.assertTrue(self.run_example(f"{QUICK} --max_steps 1").endswith("t5-mlm-2"))
        self.assertEqual(Path("t5-mlm/model.safetensors").read_bytes(), weights)

    def test_the_default_recipe_learns_to_use_its_input(self):
        write_text(self.folder / "data/valid.txt", 5, seed=1)
        files = "--train_file data/train.txt --validation_file data/valid.txt"
        self.run_example(f"{SMALL} {QUICK} {files} --max_steps 200 --per_device_train_batch_size 8")
        results = read("t5-mlm/eval_results.json")
        self.assertGreater(results["eval_context_gain"], 0.5)
        self.assertTrue(0 < results["eval_blank_accuracy"] <= results["eval_accuracy"])

    def test_the_flax_command_line_means_the_same(self):
        T5Config(d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2).save_pretrained("model")
        ByT5Tokenizer().save_pretrained("model")
        write_text(self.folder / "data/train.txt", 15)
        write_text(self.folder / "data/test.txt", 2, seed=1)
        flags = (
            f"{FLAX_FLAGS} --config_name=model --tokenizer_name=model --output_dir=model --dataset_name=data --use_cpu"
        )
        log = self.run_example(flags)
        args, [group, *_] = self.trainer.args, self.trainer.optimizer.param_groups
        self.assertEqual((group["scale_parameter"], group["weight_decay"], group["initial_lr"]), (True, 0, 0.005))
        self.assertEqual((args.max_grad_norm, args.lr_scheduler_type, args.eval_strategy), (0, "linear", "steps"))
        self.assertIn("applies no --weight_decay", log)
        self.assertEqual(self.trainer.state.global_step, read("model/train_results.json")["train_samples"] // 32 * 10)
        self.assertEqual(read("model/config.json")["vocab_size"], 384)

        extra = "--do_train --do_eval --do_predict --evaluation_strategy steps --num_train_epochs 1"
        log = self.run_example(f"{flags} {extra} --mlm_probability 0.3 --mean_noise_span_length 10")
        self.assertIn("128 input and 58 label tokens", log)
        self.assertGreater(read("model/test_results.json")["test_loss"], 0)

    @parameterized.expand(["", "--streaming --shuffle_buffer_size 8"])
    def test_a_resumed_run_ends_on_the_same_weights(self, streaming):
        flags = f"{SMALL} {QUICK} --train_file data/train.txt --max_steps 6 --save_steps 3 {streaming}"
        self.run_example(flags)
        self.run_example(f"{flags} --resume_from_checkpoint t5-mlm/checkpoint-3 --output_dir resumed")
        weights = [load_file(f"{folder}/model.safetensors") for folder in ("t5-mlm", "resumed")]
        torch.testing.assert_close(*weights, rtol=0, atol=0)

    def test_a_saved_model_is_evaluated_or_continued(self):
        write_text(self.folder / "data/valid.txt", 20, seed=1)
        common = f"{QUICK} --train_file data/train.txt --validation_file data/valid.txt"
        self.run_example(f"{SMALL} {common} --max_steps 10")
        loss = read("t5-mlm/eval_results.json")["eval_loss"]
        self.run_example(f"{common} --model_name_or_path t5-mlm --do_eval --output_dir scored")
        self.assertAlmostEqual(read("scored/eval_results.json")["eval_loss"], loss, places=5)
        self.assertFalse(Path("scored/model.safetensors").exists())
        self.run_example(f"{common} --model_name_or_path t5-mlm --max_steps 20 --output_dir continued")
        self.assertLess(read("continued/eval_results.json")["eval_loss"], loss)

    @parameterized.expand(["t5", "mt5", "umt5"])
    def test_an_untied_model_starts_near_a_uniform_guess(self, model_type):
        sizes = {"d_model": 64, "d_kv": 8, "d_ff": 32, "num_layers": 1, "feed_forward_proj": "gated-gelu"}
        Path("config.json").write_text(
            json.dumps({"model_type": model_type, "tie_word_embeddings": False, **sizes}), encoding="utf-8"
        )
        ByT5Tokenizer().save_pretrained("bytes")
        self.run_example(f"{QUICK} --config_name . --tokenizer_name bytes --train_file data/train.txt --max_steps 1")
        self.assertAlmostEqual(read("t5-mlm/train_results.json")["train_loss"], math.log(384), delta=1.5)
        model = AutoModelForSeq2SeqLM.from_pretrained("t5-mlm")
        self.assertFalse(torch.equal(model.lm_head.weight, model.shared.weight))

    def test_a_diverging_run_stops_and_saves_no_model(self):
        with self.assertRaisesRegex(SystemExit, "step"):
            self.run_example(
                f"{SMALL} {QUICK} --train_file data/train.txt --max_steps 9 --optim sgd --learning_rate 1e38"
            )
        self.assertEqual(list(Path("t5-mlm").rglob("*.safetensors")), [])

    def test_two_processes_train_and_score_as_one_does(self):
        flags = f"{SMALL} {QUICK} --train_file data/train.txt --max_steps 4 --save_steps 2 --max_eval_samples 5"
        launch = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", "2", "--master_addr", "127.0.0.1"]
        launch += [
            "--master_port",
            str(get_torch_dist_unique_port()),
            str(SCRIPT),
            *flags.replace("--use_cpu", "").split(),
        ]
        environment = {**self.get_env(), "CUDA_VISIBLE_DEVICES": "", "HF_DATASETS_CACHE": str(self.folder / "cache")}
        result = subprocess.run(launch, env=environment, capture_output=True, text=True, timeout=300)
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertTrue(Path("t5-mlm/checkpoint-2/rng_state_1.pth").exists())
        self.run_example(f"{flags.removeprefix(SMALL)} --model_name_or_path t5-mlm --do_eval --output_dir alone")
        losses = [read(f"{folder}/eval_results.json")["eval_loss"] for folder in ("t5-mlm", "alone")]
        self.assertAlmostEqual(*losses, places=5)

    @require_torch_gpu
    def test_a_gpu_trains_in_bf16(self):
        write_text(self.folder / "data/valid.txt", 5, seed=1)
        files = "--train_file data/train.txt --validation_file data/valid.txt"
        self.run_example(f"{SMALL} {QUICK.replace('--use_cpu', '')} {files} --max_steps 300")
        self.assertEqual(self.trainer.args.bf16, torch.cuda.is_bf16_supported(including_emulation=False))
        self.assertGreater(read("t5-mlm/eval_results.json")["eval_context_gain"], 0.5)

    @slow
    def test_t5_small_is_good_at_its_own_objective(self):
        self.run_example(
            "--model_name_or_path google-t5/t5-small --do_eval --max_seq_length 128 --max_eval_samples 32"
        )
        metrics = read("t5-mlm/eval_results.json")
        self.assertLess(metrics["eval_loss"], 4.5)
        self.assertGreater(metrics["eval_context_gain"], 1)
