"""A variant of a model is trained on equal terms with the plain one, or its run says where it is not."""

import json
from copy import deepcopy
from pathlib import Path

import torch
from parameterized import parameterized
from torch import nn

from tests.pretraining.pretrain_helper import SHORT, SIZES, PretrainCase, read, weights
from tests.pretraining.test_pretrain_init import OTHERS, TYPES, OwnT5, new_model, other_model
from transformers import RMSScaledAdamW, T5Config, T5ForConditionalGeneration
from transformers.pretraining.families import T5
from transformers.pretraining.training.parameter_groups import raise_least_scales
from transformers.pretraining.tuned_init import TunedStart, _tuning, tune_initial_values
from transformers.testing_utils import TestCasePlus


OUTPUTS = [f"{name}.DenseReluDense.wo.weight" for name in ("encoder.block.0.layer.1", "decoder.block.0.layer.2")]


def rename(model, *names):
    """Gives these layers other names, and declares them in the opposite order. Only `forward` finds the old names."""
    for module in list(model.modules()):
        if old := [name for name in reversed(module._modules) if name in names]:
            found = {name: property(lambda self, name=name: self._modules[f"{name}_2"]) for name in old}
            module._modules.update({f"{name}_2": module._modules.pop(name) for name in old})
            module.__class__ = type("Renamed", (type(module),), found)
    return model


def plain_names(model):
    return {name.replace("_2.", "."): each for name, each in model.state_dict().items()}


class FeedForward(nn.Module):
    def __init__(self, old, power):
        super().__init__()
        self.down, self.up, self.dropout, self.power = old.wo, old.wi, old.dropout, power

    def forward(self, states):
        return self.down(self.dropout(self.up(states).relu() ** self.power))


class OtherNames(T5ForConditionalGeneration):
    power = 1

    def __init__(self, config):
        super().__init__(config)
        for block in (*self.encoder.block, *self.decoder.block):
            block.layer[-1].DenseReluDense = FeedForward(block.layer[-1].DenseReluDense, self.power)
        attention = self.decoder.block[0].layer[1].EncDecAttention
        attention.q = nn.Sequential(attention.q) if self.power == 1 else attention.q


class Squared(OtherNames):
    power = 2


class CounterpartsTest(TestCasePlus):
    @parameterized.expand([*TYPES, "uneven_bart", "mbart", "uneven_t5gemma"])
    def test_a_plain_model_gets_just_what_its_tuning_gives(self, name):
        model = other_model(name) if name in OTHERS else new_model(name)
        with torch.no_grad():
            _tuning(model)(expected := deepcopy(model), torch.Generator().manual_seed(3 ^ 0x5EED))
        self.assertEqual(tune_initial_values(model, seed=3), [])
        torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)

    @parameterized.expand(
        [
            ("t5", "q k v o wi wo"),
            ("umt5", "DenseReluDense EncDecAttention"),
            ("bart", "fc1 fc2 q_proj k_proj"),
            ("t5gemma", "post_feedforward_layernorm pre_feedforward_layernorm q_proj k_proj"),
        ]
    )
    def test_other_names_get_the_same_values(self, name, layers):
        plain = other_model(name) if name in OTHERS else new_model(name, d_ff=128)
        variant = rename(deepcopy(plain), *layers.split()).train()
        self.assertEqual(TunedStart(variant).untuned, [])
        for model in (plain, variant):
            self.assertEqual(tune_initial_values(model), [])
        torch.testing.assert_close(plain_names(variant), plain.state_dict(), rtol=0, atol=0)
        self.assertTrue(variant.training)

    def test_further_layers_are_tuned_or_named_and_change_nothing_else(self):
        plain, variant = new_model(), new_model()
        variant.encoder.block.append(deepcopy(variant.encoder.block[1]))
        variant.gate = nn.Parameter(torch.ones(1))
        tune_initial_values(plain)
        kept = tune_initial_values(variant)
        self.assertEqual(["gate" in kept, "encoder.block.2.layer.1.DenseReluDense.wo.weight" in kept], [True, False])
        self.assertTrue(all(variant.get_parameter(name).equal(each) for name, each in plain.named_parameters()))


class UntunedTest(PretrainCase):
    def test_other_names_give_the_same_run(self):
        flags = {"max_steps": 2, "fast_training": False, "per_device_train_batch_size": 1}
        runs = [self.train(**flags, model=each) for each in (OwnT5, OtherNames)]
        self.assertAlmostEqual(*(run.metrics["eval_loss"] for run in runs), places=5)
        self.assertEqual(read(f"{runs[1].output_dir}/run_flags.json")["plan"]["untuned"], [])

    def test_what_a_variant_lacks_is_recorded_across_a_resume_and_on_its_card(self):
        self.train(model=Squared, max_steps=3, kill_at=3)
        self.train(model=Squared, max_steps=3)
        self.assertEqual(read("out/run_flags.json")["plan"]["untuned"], OUTPUTS)
        self.assertTrue(all(name in Path("out/README.md").read_text("utf-8") for name in OUTPUTS))
        self.assertIn(OUTPUTS[0].replace("wo", "down"), self.printed.getvalue())

    def test_an_object_that_keeps_its_weights_lacks_all(self):
        self.call(T5ForConditionalGeneration(T5Config(**SIZES)), **SHORT | {"max_steps": 1}, train_file="corpus.txt")
        self.assertLess(set(OUTPUTS), set(read("out/run_flags.json")["plan"]["untuned"]))


class Adapted(T5ForConditionalGeneration):
    def __init__(self, config):
        super().__init__(config)
        self.prior = nn.Parameter(torch.zeros(config.vocab_size))
        self.adapter = nn.Linear(config.d_model, config.d_model, bias=False)
        nn.init.zeros_(self.adapter.weight)
        self.lm_head.register_forward_pre_hook(lambda _, states: states[0] + self.adapter(states[0]))
        self.lm_head.register_forward_hook(lambda _, __, logits: logits + self.prior)


class ZeroStartTest(PretrainCase):
    def first_steps(self, **flags):
        model = self.train(model=Adapted, max_steps=1, warmup_steps=0, do_eval=False, **flags).model
        return [each.square().mean().sqrt().item() for each in (model.prior, model.adapter.weight)]

    @parameterized.expand([("muon", 4e-3, 6e-4), ("adamw_rms", 2e-3, 2e-3), ("adafactor", 2e-3, 2e-3)])
    def test_it_takes_steps_of_adamws_size(self, optim, *expected):
        torch.testing.assert_close(self.first_steps(optim=optim), expected, rtol=0.4, atol=0)

    @parameterized.expand([({"adafactor": True, "learning_rate": 0.02},), ({"optim_args": "min_scale=0.001"},)])
    def test_flags_that_say_otherwise_win(self, flags):
        self.assertLess(self.first_steps(**flags)[0], 5e-5)

    def test_it_starts_at_zero_beside_pretrained_weights_that_lack_it(self):
        T5ForConditionalGeneration(T5Config(**SIZES | {"vocab_size": 384})).save_pretrained("bytes")
        steps = self.first_steps(model_name_or_path="bytes", config_overrides=None)
        torch.testing.assert_close(steps, [1e-4, 1e-4], rtol=0.4, atol=0)

    def test_a_resume_is_exact_also_of_a_run_that_had_no_such_groups(self):
        flags = {"model": Adapted, "max_steps": 3, "do_eval": False, "save_checksums": False}
        for name, scale in {"new": None, "old": "min_scale=0.001"}.items():
            self.train(**flags, optim_args=scale, output_dir=name)
            if scale:
                record = read(path := Path(name, "run_flags.json"))
                self.assertNotIn("zero_starts", record["plan"])
                for part in ("flags", "plan"):
                    record[part]["optim_args"] = "scale_parameter=True"
                path.write_text(json.dumps(record), encoding="utf-8")
            self.call(Adapted, resume_from_checkpoint=f"{name}/checkpoint-2", output_dir=f"{name}-again")
            self.assertEqual((self.steps, weights(f"{name}-again")), ([3], weights(name)))

    def test_one_that_pretraining_left_small_goes_on_learning_and_no_other_changes_its_rate(self):
        self.train(model=Adapted, max_steps=2, do_eval=False)
        self.train(model=Adapted, model_name_or_path="out", config_overrides=None, max_steps=1, output_dir="next")
        self.assertEqual(read("next/run_flags.json")["plan"]["zero_starts"], ["prior", "adapter.weight"])
        moved = []
        for is_raised in (False, True):
            model = Adapted.from_pretrained("out")
            before, optimizer = deepcopy(model.state_dict()), RMSScaledAdamW(model.parameters())
            if is_raised:
                raise_least_scales(optimizer, model, T5)
            model(input_ids=(ids := torch.arange(5, 15)[None]), labels=ids).loss.backward()
            optimizer.step()
            moved.append({name: (each - before[name]).norm() for name, each in model.named_parameters()})
        faster = {name: each / moved[0][name] for name, each in moved[1].items() if each != moved[0][name]}
        self.assertEqual(list(faster), ["prior", "adapter.weight"])
        self.assertGreater(min(faster.values()), 10)
