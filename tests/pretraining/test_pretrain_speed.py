"""What a run chooses in order to be fast, and how it counts its work."""

import os
from unittest.mock import patch

import torch
from parameterized import parameterized
from torch.utils.flop_counter import FlopCounterMode

from tests.pretraining.families_helper import MASKED, STACKS
from tests.pretraining.pretrain_helper import SHORT, WIDE, PretrainCase, read, weights
from transformers import AutoConfig, AutoModelForSeq2SeqLM, TrainingArguments, optimization_muon
from transformers.pretraining.families import family_of
from transformers.pretraining.model.config import override
from transformers.pretraining.model.operations import COUNTED_TYPES, Operations, operations_of, peak_of
from transformers.pretraining.model.short_head import use_short_head
from transformers.pretraining.settings import hardware
from transformers.pretraining.settings.flags import parse_overrides
from transformers.testing_utils import TestCasePlus


class OperationsTest(TestCasePlus):
    @parameterized.expand([(name, act) for name in COUNTED_TYPES for act in ("relu", "gated-gelu")])
    def test_the_count_is_torchs(self, model_type, activation):
        sizes = {"vocab_size": 50, "d_model": 12, "d_kv": 5, "d_ff": 7, "num_heads": 3, "num_layers": 3}
        config = AutoConfig.for_model(
            model_type, **sizes, num_decoder_layers=2, feed_forward_proj=activation, decoder_start_token_id=0
        )
        model = AutoModelForSeq2SeqLM.from_config(config, attn_implementation="eager")
        with FlopCounterMode(display=False) as counter:
            model(input_ids=torch.randint(50, (2, 11)), labels=torch.randint(50, (2, 4))).loss.backward()
        self.assertEqual(Operations.of(model).of_batch(2, 11, 4), counter.get_total_flops())

    @parameterized.expand(STACKS)
    def test_a_masked_or_causal_models_count_is_torchs(self, name):
        config = override(
            AutoConfig.for_model(name, pad_token_id=0), parse_overrides(STACKS[name]["config_overrides"])
        )
        model = family_of(name).architecture.auto_class.from_config(config, attn_implementation="eager")
        use_short_head(model)
        ids = torch.randint(1, 50, (2, 48))
        labels = ids.masked_fill(torch.arange(48) >= 12, -100) if name in MASKED else ids
        with FlopCounterMode(display=False) as counter:
            model(input_ids=ids, labels=labels)["loss"].backward()
        counted = operations_of(model, name, 0.25 if name in MASKED else None).of_batch(2, 48, 48)
        # Rotary angles and BigBird's masks and pooler are small products too.
        self.assertAlmostEqual(counted / counter.get_total_flops(), 1, delta=0.005)

    def test_a_peak_goes_by_whole_words_of_the_name(self):
        names = ["A100-SXM4-80GB", "H100 80GB HBM3", "H100 PCIe", "A10", "A10G", "L40", "GeForce RTX 4090 Laptop GPU"]
        peaks = [peak_of(f"NVIDIA {name}") for name in names]
        self.assertEqual(peaks, [312e12, 989e12, 756e12, 125e12, None, None, None])


class ChoiceTest(PretrainCase):
    def test_a_run_logs_its_operations_and_their_share_of_the_peak(self):
        run = self.train(max_steps=2, logging_steps=1, peak_tflops=1e-3)
        self.assertEqual(run.metrics["total_flos"], Operations.of(run.model).of_batch(8, 32, 8))
        words = next(line for line in self.printed.getvalue().splitlines() if line.startswith("step 2/2")).split()
        rate, share = words[words.index("TFLOP/s") + 1 :][:2]
        self.assertAlmostEqual(float(share.strip("(%")) / 100, float(rate) / 1e-3, delta=0.01)

    @parameterized.expand(
        [
            ({"per_device_train_batch_size": 24}, True, 0.04),
            ({"per_device_train_batch_size": 1, "gradient_accumulation_steps": 24}, True, 0.04),
            ({"per_device_train_batch_size": 1}, False, 0.02),
            ({"per_device_train_batch_size": 16}, False, 0.02),
            ({"per_device_train_batch_size": 1, "learning_rate": 0.03}, True, 0.03),
            ({"per_device_train_batch_size": 1, "optim": "muon"}, True, 0.04),
        ]
    )
    def test_muon_is_chosen_where_it_is_cheap_or_asked_for(self, flags, is_muon, rate):
        self.train(max_steps=1, **WIDE, **flags)
        self.assertEqual(read("out/run_flags.json")["plan"]["embedding_rate"], 5 if is_muon else 10)
        self.assertEqual((self.watcher.group.get("halley", False), self.watcher.group["initial_lr"]), (is_muon, rate))

    @parameterized.expand(
        [({}, 0.8), ({"optim": "adamw_rms"}, 0.8), ({"init": "stock"}, 0.9), ({"adam_beta1": 0.9}, 0.9)]
    )
    def test_adamw_rms_has_less_momentum_from_the_tuned_start(self, flags, momentum):
        self.train(per_device_train_batch_size=1, kill_at=4, **WIDE, **flags)
        self.call(resume_from_checkpoint="out")
        self.assertEqual((self.watcher.group["betas"][0], self.watcher.args.adam_beta1), (momentum, momentum))
        self.assertEqual(self.watcher.group["weight_decay"], 0 if "init" in flags else 0.01)

    @parameterized.expand([({}, 0.8), ({"init": "stock"}, 0.9), ({"adam_beta1": 0.5}, 0.5)])
    def test_so_have_the_embeddings_under_muon(self, flags, momentum):
        self.train(optim="muon", kill_at=4, **flags)
        self.call(resume_from_checkpoint="out")
        groups = torch.load("out/checkpoint-6/optimizer.pt")["param_groups"]
        self.assertEqual({group["betas"][0] for group in groups if not group["use_muon"]}, {momentum})

    @parameterized.expand([(1, 24), (24, 1)])
    def test_the_choice_holds_for_the_whole_run(self, rows, later_rows):
        flags = {**WIDE, "per_device_train_batch_size": rows}
        self.train(**flags, output_dir="whole")
        self.train(**flags, kill_at=4)
        self.train(**flags)
        self.assertEqual(weights("out"), weights("whole"))
        self.call(resume_from_checkpoint="out", max_steps=7, per_device_train_batch_size=later_rows)
        self.assertEqual((self.steps, "use_muon" in self.watcher.group), ([7], rows == 24))

    def test_ddp_searches_for_unused_weights_only_in_a_model_that_may_have_some(self):
        model = self.train(max_steps=1).model
        self.assertIs(self.watcher.args.ddp_find_unused_parameters, False)
        model.unused = torch.nn.Linear(2, 2)
        self.call(model, **SHORT | {"output_dir": "object"}, tokenizer_name="out", train_file="corpus.txt")
        self.assertIsNot(self.watcher.args.ddp_find_unused_parameters, False)

    def test_iterations_that_are_asked_for_are_taken(self):
        with patch.object(optimization_muon, "orthogonalize", wraps=optimization_muon.orthogonalize) as calls:
            self.train(max_steps=1, optim_args="ns_steps=3")
        self.assertEqual({call.args[1] for call in calls.call_args_list}, {3})


class GpuDefaultsTest(TestCasePlus):
    def test_a_gpu_gets_the_fast_settings_unless_the_cpu_is_asked_for(self):
        self.enterContext(patch.multiple(torch.cuda, is_available=lambda: True, is_bf16_supported=lambda **_: True))
        self.enterContext(patch("torch.accelerator.is_available", return_value=True))
        self.enterContext(patch.object(hardware, "is_torch_tf32_available", return_value=True))
        names = ("bf16", "tf32", "dataloader_pin_memory", "fast_training")
        self.assertEqual([hardware.hardware_defaults({})[name] for name in names], [True] * 4)
        self.assertEqual(
            [hardware.hardware_defaults({"use_cpu": True})[name] for name in names], [False, None, False, True]
        )

        self.enterContext(patch("psutil.Process.cpu_affinity", return_value=list(range(12))))
        self.enterContext(patch.dict(os.environ, LOCAL_WORLD_SIZE="4"))
        values = {"use_cpu": False, "data_order": "portable", "objective": "span"}
        changes = [{}, {"use_cpu": True}, {"data_order": "trainer"}, {"transform": "a:b"}, {"objective": "a:B"}]
        self.assertEqual([hardware.default_workers(values | each, ()) for each in changes], [2, 0, 0, 0, 0])

    def test_torch_can_still_say_whether_tf32_is_on(self):
        self.addCleanup(setattr, torch.backends, "fp32_precision", "none")
        self.addCleanup(torch.set_float32_matmul_precision, "highest")
        self.enterContext(patch.object(hardware, "is_torch_tf32_available", return_value=True))
        self.enterContext(patch("transformers.training_args.is_torch_tf32_available", return_value=True))
        for tf32, precision in [(True, "high"), (False, "highest")]:
            TrainingArguments(self.get_auto_remove_tmp_dir(), tf32=hardware.for_this_machine({"tf32": tf32})["tf32"])
            self.assertEqual(torch.get_float32_matmul_precision(), precision)
            self.assertEqual(torch.backends.cuda.matmul.allow_tf32, tf32)
