"""The flags, the data and the output of `pretrain` and of the commands."""

import json
import re
import shlex
from pathlib import Path
from unittest.mock import patch

import datasets
import numpy as np
import torch
from parameterized import parameterized
from safetensors.torch import load_file

from tests.pretraining.pretrain_helper import FLAGS, MODEL, SHORT, PretrainCase, make_texts, read, weights
from transformers import ByT5Tokenizer, SchedulerType, TrainerCallback
from transformers.cli.transformers import app
from transformers.pretraining.command_line import main
from transformers.pretraining.settings.defaults import with_defaults
from transformers.pretraining.settings.flags import spell
from transformers.pretraining.settings.hardware import hardware_defaults
from transformers.testing_utils import require_torch
from transformers.trainer import DEFAULT_CALLBACKS


def command(*words):
    app(list(words), standalone_mode=False)


@require_torch
class FlagsTest(PretrainCase):
    def test_the_result_is_what_was_saved(self):
        run = self.train()
        self.assertEqual(run.output_dir, str(self.folder / "out"))
        self.assertEqual(run.metrics, read("out/all_results.json"))
        self.assertTrue(torch.equal(run.model.shared.weight, load_file("out/model.safetensors")["shared.weight"]))
        ids = run.tokenizer("abc def", return_tensors="pt").input_ids
        self.assertIsNotNone(run.model.train()(ids, labels=ids).logits)

    def test_call_command_and_files_write_the_same_model(self):
        flags = FLAGS | {"learning_rate": 0.01}
        self.call(**flags | {"train_file": Path("corpus.txt"), "learning_rate": np.float64(0.01)})
        command("pretrain", *shlex.split(spell(flags | {"output_dir": "command"})))
        Path("flags.json").write_text(json.dumps(flags), encoding="utf-8-sig")
        command("pretrain", "flags.json", "--output_dir", "json")
        lines = [f"{name}: {value}" for name, value in (flags | {"learning_rate": "1e-2"}).items()]
        Path("flags.YAML").write_text("\r\n".join(lines), encoding="utf-16")
        self.call("flags.YAML", output_dir="yaml")
        for folder in ("command", "json", "yaml"):
            self.assertEqual(weights(folder), weights("out"), folder)
            self.assertEqual(read(f"{folder}/run_flags.json")["flags"], read("out/run_flags.json")["flags"])

    def test_calls_in_one_process_do_not_affect_each_other(self):
        first = self.train()
        other = self.train(output_dir="other", bf16=True, seed=1, lr_scheduler_type=SchedulerType.COSINE)
        self.train(output_dir="again")
        self.assertEqual(weights("again"), weights("out"))
        self.assertNotEqual(other.metrics["eval_loss"], first.metrics["eval_loss"])
        ids = torch.tensor([[5, 6]])
        self.assertEqual(other.model(ids, labels=ids).encoder_last_hidden_state.dtype, torch.float32)
        self.assertFalse(hasattr(other.model, "_is_accelerate_prepared"))

    def test_a_misspelt_flag_is_refused_with_the_nearest(self):
        self.assert_refused("--learning_rate", self.train, lerning_rate=0.1)
        Path("flags.yaml").write_text("max_stpes: 3", encoding="utf-8")
        self.assert_refused("--max_steps", self.call, flags_file="flags.yaml")
        with self.assertRaisesRegex(SystemExit, "--train_file"):
            main(["--trian_file", "corpus.txt"])

    @parameterized.expand(
        [
            ({"max_seq_length": 10**9}, "1,048,576"),
            ({"max_seq_length": 10**6}, "sentinel"),
            ({"num_train_epochs": -1}, "num_train_epochs"),
            ({"max_steps": 0}, "max_steps"),
            ({"max_steps": 2.5}, "whole number"),
            ({"learning_rate": float("nan")}, "finite"),
            ({"learning_rate": -1}, "at least 0"),
            ({"per_device_train_batch_size": 10**9}, "1,048,576"),
            ({"gradient_accumulation_steps": 0}, "from 1"),
            ({"seed": -1}, "seed"),
            ({"dtype": "half"}, "bfloat16"),
            ({"streaming": "perhaps"}, "true or false"),
            ({"config_overrides": "num_layers=1000000"}, "4,096"),
            ({"config_overrides": "d_model=1000000,d_ff=1000000"}, "GiB"),
            ({"config_overrides": "d_model"}, "d_model=256"),
            ({"config_overrides": "width=3"}, "width"),
            ({"optim_args": "momentun=0.9"}, "momentum"),
            ({"mlm_probability": 15}, "mlm_probability"),
            ({"streaming": True, "max_steps": None, "num_train_epochs": 1}, "needs --max_steps"),
            ({"adafactor": True, "optim": "sgd"}, "--adafactor chooses"),
            ({"model_type": "vit"}, "not a language model"),
            ({"z_loss": 1e-4, "fast_training": False}, "--z_loss"),
            ({"resume_from_checkpoint": True}, "no checkpoint"),
            ({"train_dataset": ["text"]}, "train_file"),
            ({"train_file": None, "train_dataset": "corpus.txt"}, "train_file"),
        ]
    )
    def test_bad_values_are_refused_before_any_work(self, flags, message):
        with patch("transformers.pretraining.data.run_corpus.load_text_corpus") as load:
            self.assert_refused(message, self.train, **flags)
        load.assert_not_called()
        self.assertFalse(Path("out").exists())

    @parameterized.expand(
        [
            ({}, "muon", "scale_parameter=True", 0.04),
            ({"optim_args": "momentum=0.9"}, "muon", "scale_parameter=True,momentum=0.9", 0.04),
            ({"optim": "adafactor", "learning_rate": 0.3}, "adafactor", "scale_parameter=True", 0.3),
            ({"optim": "adamw_rms"}, "adamw_rms", None, 0.02),
            ({"model_name_or_path": "folder"}, "adafactor", "scale_parameter=True", 0.001),
            ({"optim_args": "scale_parameter=False"}, "muon", "scale_parameter=False", None),
            ({"optim": "adamw_torch"}, "adamw_torch", None, None),
        ]
    )
    def test_a_relative_rate_comes_only_with_an_optimizer_that_scales_it(self, given, *expected):
        plan = with_defaults(given)
        self.assertEqual((plan["optim"], plan["optim_args"], plan.get("learning_rate")), expected)

    def test_the_fast_step_is_not_the_default_on_an_accelerator_without_cuda(self):
        for has_gpu, flags, expected in [(False, {}, True), (True, {}, False), (True, {"use_cpu": True}, True)]:
            with self.subTest(flags=flags), patch("torch.accelerator.is_available", return_value=has_gpu):
                self.assertIs(hardware_defaults(flags)["fast_training"], expected)

    def test_processes_on_a_mac_train_together_on_its_cpu(self):
        self.enterContext(patch("torch.accelerator.is_available", return_value=True))
        self.enterContext(patch("torch.backends.mps.is_available", return_value=True))
        for processes in (1, 2):
            with patch.dict("os.environ", LOCAL_RANK="0", WORLD_SIZE=str(processes)):
                self.assertEqual(hardware_defaults({})["use_cpu"], processes > 1)

    def test_overrides_reach_the_values_that_derive_from_them(self):
        changes = ",num_layers=2, feed_forward_proj=gated-gelu,tie_word_embeddings=false"
        config = self.train(config_overrides=MODEL["config_overrides"] + changes).model.config
        self.assertEqual((config.num_decoder_layers, config.is_gated_act), (2, True))
        self.assertEqual((config.tie_word_embeddings, config.scale_decoder_outputs), (False, False))

    def test_a_data_seed_of_zero_counts(self):
        flags = {"streaming": True, "tokenizer_name": "bytes", "data_seed": 0}
        with patch("datasets.IterableDataset.shuffle", autospec=True, side_effect=lambda rows, **_: rows) as shuffle:
            self.train(**flags)
        self.assertEqual(shuffle.call_args.kwargs["seed"], 0)


@require_torch
class DatasetsTest(PretrainCase):
    def test_a_table_or_a_list_gives_the_model_of_the_same_text_in_a_file(self):
        self.train()
        table = datasets.Dataset.from_dict({"id": range(150), "body": make_texts()}).with_format("torch")
        self.train(train_file=None, train_dataset=table, text_column_name="body", output_dir="table")
        self.train(train_file=None, train_dataset=make_texts(), output_dir="list")
        self.assertEqual([weights("table"), weights("list")], [weights("out")] * 2)

    def test_the_text_to_evaluate_on_is_the_one_given(self):
        table, held_out = (datasets.Dataset.from_dict({"text": text}) for text in (make_texts(), ["x" * 200]))
        flags = {**MODEL, **SHORT, "tokenizer": ByT5Tokenizer(), "max_eval_samples": None}
        splits = datasets.DatasetDict(train=table, validation=held_out, test=held_out)
        runs = [
            self.call(train_dataset=table, eval_dataset=held_out.to_iterable_dataset(), **flags),
            self.call(train_dataset=splits, do_predict=True, **flags),
            self.call(train_file="corpus.txt", eval_dataset=held_out, **flags),
        ]
        self.assertEqual(
            {(run.metrics["eval_samples"], run.metrics["eval_loss"]) for run in runs},
            {(5, runs[0].metrics["eval_loss"])},
        )
        self.assertIn("test_loss", runs[1].metrics)

    def test_a_stream_resumes_exactly_and_another_is_another_run(self):
        def flags(seed=0):
            stream = datasets.Dataset.from_dict({"text": make_texts(seed=seed)}).to_iterable_dataset(3)
            return {"train_file": None, "train_dataset": stream.map(lambda row: {"text": row["text"].title()})}

        self.train(**flags(), output_dir="unbroken")
        self.train(**flags(), kill_at=4)
        self.assert_refused("train_dataset", self.call, resume_from_checkpoint="out")
        self.assertEqual(Path(self.train(**flags(seed=1)).output_dir).name, "out-2")
        self.train(**flags())
        self.assertEqual((self.steps, weights("out")), ([3, 4, 5, 6], weights("unbroken")))


@require_torch
class OutputTest(PretrainCase):
    def test_the_short_help_fits_two_screens_and_names_real_flags(self):
        texts = []
        for flag in ("--help", "--help_all"):
            start = self.printed.tell()
            with self.assertRaisesRegex(SystemExit, "0"):
                command("pretrain", flag)
            texts.append(self.printed.getvalue()[start:])
        self.assertLessEqual(len(texts[0].splitlines()), 48)
        short, whole = (set(re.findall(r"--\w+", text)) for text in texts)
        self.assertLess(short, whole)
        self.assertIn("--ddp_timeout", whole)

    def test_log_lines_count_the_tokens_of_the_whole_run(self):
        self.train(logging_steps=1, gradient_accumulation_steps=2, kill_at=3)
        run = self.train(logging_steps=1, gradient_accumulation_steps=2)
        lines = re.findall(
            r"step (\d)/6 .* tokens ([\d,]+)  tokens/s [\d,]+  TFLOP/s \S+  left \d+:\d\d:\d\d",
            self.printed.getvalue(),
        )
        self.assertEqual(lines, [(str(step), f"{step * 2 * 4 * 32:,}") for step in range(1, 7)])
        self.assertEqual(run.metrics["train_tokens"], 6 * 2 * 4 * 32)

    def test_ctrl_c_ends_with_one_line_that_names_the_checkpoint(self):
        class Interrupts(TrainerCallback):
            def on_step_end(self, args, state, control, **kwargs):
                if state.global_step == 5:
                    raise KeyboardInterrupt

        with patch("transformers.trainer.DEFAULT_CALLBACKS", [*DEFAULT_CALLBACKS, Interrupts]):
            with patch("sys.stderr", self.printed), self.assertRaisesRegex(SystemExit, "130"):
                main(shlex.split(spell(FLAGS)))
        self.assertIn("checkpoint-4", self.printed.getvalue().splitlines()[-1])
        self.train()
        self.assertEqual(self.steps, [5, 6])

    def test_the_cards_commands_repeat_a_run_whose_flags_were_changed(self):
        name = "my ```` corpus\n# <script>.txt"
        Path("corpus.txt").rename(name)
        self.train(train_file=name, token="secret", kill_at=5)
        self.call(resume_from_checkpoint="out", learning_rate=0.01)
        card = Path("out/README.md").read_text(encoding="utf-8")
        fence, script = re.search(r"^(`{5,})bash\n(.*?)\n\1$", card, re.DOTALL | re.MULTILINE).groups()
        words = shlex.split(script)
        second = words.index("transformers", 1)
        command(*words[1:second])
        command(*words[second + 1 :])
        self.assertEqual(weights("repeated"), weights("out"))
        self.assertNotIn("\n# <script>", card.replace(script, ""))
        self.assertIn(f"{read('out/eval_results.json')['eval_loss']:.4f}", card)
        self.assertEqual([path for path in Path("out").rglob("*.*") if b"secret" in path.read_bytes()], [])

    @parameterized.expand([(None,), ("bytes",)])
    def test_fill_shows_what_the_model_has_learned(self, tokenizer):
        sizes = {"config_overrides": "vocab_size=130,d_model=32,d_kv=8,d_ff=64,num_layers=1", "save_steps": 100}
        word = "ka " if tokenizer is None else "k"
        lines = [word * (count + (400 if tokenizer is None else 1000)) for count in range(20)]
        Path("corpus.txt").write_text("\n".join(lines), encoding="utf-8")
        self.train(**sizes, tokenizer_name=tokenizer, max_steps=40, max_seq_length=8, mean_noise_span_length=1)
        command("fill", "out", f"{word * 6}<extra_id_0>")
        self.assertEqual(self.printed.getvalue().splitlines()[-1], f"{word * 6}[{word.strip()}]")
        with self.assertRaisesRegex(SystemExit, "no blank"):
            command("fill", "out", "Nothing is missing.")

    def test_fill_takes_an_unfinished_run_at_its_checkpoint(self):
        self.train(kill_at=4)
        for folder in ("out", "out/checkpoint-2"):
            command("fill", folder, "abc <extra_id_0> de <extra_id_1>.")
        first, second = self.printed.getvalue().splitlines()[-2:]
        self.assertRegex(first, r"^abc \[.*\] de \[.*\]\.$")
        self.assertEqual(first, second)
