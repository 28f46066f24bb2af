import json
from pathlib import Path
from unittest.mock import patch

import torch
from parameterized import parameterized
from safetensors.torch import load_file

from tests.pretraining.pretrain_helper import FLAGS, MODEL, SHORT, SIZES, PretrainCase, read, weights
from transformers import AutoConfig, AutoModelForSeq2SeqLM, T5Config, T5ForConditionalGeneration, set_seed
from transformers.pretraining.tuned_init import tune_initial_values
from transformers.testing_utils import TestCasePlus


TYPES = ["t5", "mt5", "umt5", "longt5", "switch_transformers"]
BIAS = "encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
TABLES = ["shared.weight", "lm_head.weight"]


def new_model(model_type="t5", **changes):
    set_seed(0)
    sizes = {"vocab_size": 500, "d_model": 128, "d_kv": 32, "d_ff": 64, "num_heads": 4, "dropout_rate": 0.0}
    sizes |= {"num_layers": 2, "num_decoder_layers": 2, "decoder_start_token_id": 0}
    if model_type == "switch_transformers":
        sizes |= {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1, "num_experts": 2}
    config = AutoConfig.for_model(model_type, **sizes | changes)
    return AutoModelForSeq2SeqLM.from_config(config, attn_implementation="eager").eval()


def share_that_finds_its_copy(model):
    """The decoder is given tokens of the input. How often does its last block attend most to that place?"""
    inputs, places = torch.randperm(490)[None, :64] + 5, torch.randperm(64)[:32]
    seen = {}
    attention = model.decoder.block[-1].layer[1].EncDecAttention
    for name in "qk":
        getattr(attention, name).register_forward_hook(lambda _, __, out, name=name: seen.update({name: out[0]}))
    model(input_ids=inputs, decoder_input_ids=inputs[:, places])
    return ((seen["q"] @ seen["k"].T).argmax(1) == places).float().mean()


class TunedValuesTest(TestCasePlus):
    @parameterized.expand([(name, 2) for name in TYPES] + [("t5", 24)])
    def test_the_decoder_finds_a_tokens_copy_before_any_training(self, model_type, depth):
        model = new_model(model_type, num_layers=depth, num_decoder_layers=depth)
        self.assertLess(share_that_finds_its_copy(model), 0.2)
        tune_initial_values(model)
        self.assertGreater(share_that_finds_its_copy(model), 0.9)

    @parameterized.expand([("t5",), ("umt5",)])
    def test_two_of_the_encoders_heads_look_at_each_neighbour_in_every_block(self, model_type):
        tune_initial_values(model := new_model(model_type))
        for layer in model.encoder(torch.arange(5, 69)[None], output_attentions=True).attentions:
            self.assertEqual(layer[0, :2, 32].argmax(1).tolist(), [31, 33])

    @parameterized.expand([(True,), (False,)])
    def test_the_first_loss_is_near_that_of_a_guess(self, tied):
        tune_initial_values(model := new_model(tie_word_embeddings=tied))
        ids = torch.randint(500, (8, 32))
        self.assertLess(model(input_ids=ids, labels=ids.flip(0)).loss, torch.tensor(500).log() + 0.8)

    @parameterized.expand([(1, 1, 4), (3, 3, 5), (7, 5, 32)])
    def test_odd_sizes_give_every_matrix_a_size_and_a_gradient(self, width, heads, buckets):
        model = new_model(d_model=width + 1, num_heads=heads, relative_attention_num_buckets=buckets)
        tune_initial_values(model)
        model(input_ids=torch.arange(5, 25)[None], labels=torch.arange(9, 15)[None]).loss.backward()
        for name, weight in model.named_parameters():
            self.assertTrue(weight.any() and weight.grad.any() and weight.grad.isfinite().all(), name)

    def test_a_second_call_with_the_same_seed_changes_nothing(self):
        once, twice = new_model(), new_model()
        for model in (once, twice, twice):
            tune_initial_values(model, seed=1)
        torch.testing.assert_close(once.state_dict(), twice.state_dict(), rtol=0, atol=0)


OTHERS = {
    "bart": ("bart", {}),
    "deep_bart": ("bart", {"encoder_layers": 12, "decoder_layers": 12}),
    "uneven_bart": ("bart", {"encoder_attention_heads": 2, "tie_word_embeddings": False}),
    "mbart": ("mbart", {"scale_embedding": True}),
    "t5gemma": ("t5gemma", {}),
    "uneven_t5gemma": ("t5gemma", {"num_key_value_heads": 2, "hidden_size": 96, "query_pre_attn_scalar": 64}),
}


def other_model(name):
    set_seed(0)
    model_type, changes = OTHERS[name]
    if model_type == "t5gemma":
        sizes = {"vocab_size": 500, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2}
        sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 32, "query_pre_attn_scalar": 32}
        config = AutoConfig.for_model(model_type, encoder=sizes, decoder=sizes | changes, vocab_size=500)
    else:
        sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 64}
        sizes = {f"{stack}_{key}": value for stack in ("encoder", "decoder") for key, value in sizes.items()}
        config = AutoConfig.for_model(model_type, vocab_size=500, d_model=128, **sizes | changes)
    return AutoModelForSeq2SeqLM.from_config(config, attn_implementation="eager").eval()


def attentions_when_copying(model):
    ids = torch.randperm(490)[None, :64] + 5
    return model(input_ids=ids, decoder_input_ids=ids[:, 3:], output_attentions=True), ids


class OtherFamiliesTest(TestCasePlus):
    @parameterized.expand(OTHERS)
    def test_the_encoders_heads_look_at_each_neighbour(self, name):
        tune_initial_values(model := other_model(name))
        for layer in attentions_when_copying(model)[0].encoder_attentions:
            offsets = layer[0, : layer.shape[1] // 2, 1:-1].argmax(-1) - torch.arange(1, 63)
            self.assertGreater((offsets == torch.tensor([[-1], [1]])[: len(offsets)]).float().mean(), 0.6)

    @parameterized.expand(["t5", "umt5", "bart", "mbart", "t5gemma", "uneven_t5gemma"])
    def test_every_layer_of_the_encoder_attends_200_places_away(self, name):
        model, reaches = other_model(name) if name in OTHERS else new_model(name), []
        ids = torch.randint(5, 500, (2, 240))
        for _ in range(2):
            layers = torch.stack(model.get_encoder()(ids, output_attentions=True).attentions)
            reaches.append(layers[:, :, :, 220:, :20].mean((1, 2, 3, 4)))
            tune_initial_values(model)
        # Half of the heads look nearby.
        self.assertGreater((reaches[1] / reaches[0]).min(), 0.3)

    @parameterized.expand(OTHERS)
    def test_the_decoder_finds_its_place_in_the_input(self, name):
        model, shares = other_model(name), []
        # BART is to copy what follows the token, and T5Gemma to fill the blank that the token is.
        places = torch.arange(3, 63) + ("bart" in name)
        for _ in range(2):
            found = attentions_when_copying(model)[0].cross_attentions[-1][0, :, :-1].mean(0).argmax(-1)
            shares.append((found == places).float().mean())
            tune_initial_values(model)
        self.assertLess(shares[0], 0.2)
        self.assertGreater(shares[1], 0.7)

    @parameterized.expand([name for name in OTHERS if "bart" in name])
    def test_bart_copies_before_any_training(self, name):
        tune_initial_values(model := other_model(name))
        outputs, ids = attentions_when_copying(model)
        self.assertGreater((outputs.logits[0, :-1].argmax(-1) == ids[0, 4:]).float().mean(), 0.1)

    @parameterized.expand(OTHERS)
    def test_a_seed_means_one_model(self, name):
        once, twice = other_model(name), other_model(name)
        for model in (once, twice, twice):
            tune_initial_values(model, seed=1)
        torch.testing.assert_close(once.state_dict(), twice.state_dict(), rtol=0, atol=0)


class OwnT5(T5ForConditionalGeneration):
    pass


class OtherBlocks(T5ForConditionalGeneration):
    def __init__(self, config):
        super().__init__(config)
        attention = self.decoder.block[0].layer[1].EncDecAttention
        attention.q = torch.nn.Sequential(attention.q, torch.nn.Tanh())


class InitFlagTest(PretrainCase):
    def is_tuned(self, folder="out"):
        return load_file(f"{folder}/model.safetensors")[BIAS].abs().max() > 3

    @parameterized.expand([({}, True), ({"init": "stock"}, False), ({"adafactor": True}, False)])
    def test_the_start_follows_the_flags(self, flags, expected):
        self.train(max_steps=1, **flags)
        self.assertEqual(self.is_tuned(), expected)
        self.assertEqual(read("out/run_flags.json")["plan"].get("embedding_rate"), 5 if expected else None)

    def test_a_class_of_ones_own_starts_as_t5_does_and_an_object_only_if_asked(self):
        self.train(max_steps=1, model=OwnT5, output_dir="class")
        for folder, flags in {"kept": {}, "asked": {"init": "tuned"}}.items():
            model = T5ForConditionalGeneration(T5Config(**SIZES))
            self.call(model, **SHORT | {"output_dir": folder, "max_steps": 1}, train_file="corpus.txt", **flags)
        self.assertEqual([self.is_tuned(folder) for folder in ("class", "kept", "asked")], [True, False, True])

    def test_the_embeddings_rate_goes_with_the_start(self):
        self.train(max_steps=1, model=OtherBlocks, output_dir="other")
        self.train(max_steps=1, config_overrides=FLAGS["config_overrides"] + ",initializer_factor=0.1")
        plans = [read(f"{folder}/run_flags.json")["plan"] for folder in ("other", "out")]
        self.assertEqual(
            [(plan["init"], plan.get("embedding_rate")) for plan in plans], [("stock", None), ("tuned", 0.5)]
        )

    @parameterized.expand(["muon", "adamw_rms"])
    def test_a_class_without_tuned_values_is_trained_as_under_init_stock(self, optim):
        self.train(model=OtherBlocks, optim=optim)
        self.train(model=OtherBlocks, optim=optim, init="stock", output_dir="stock")
        self.assertEqual(weights("out"), weights("stock"))

    @parameterized.expand([(900, 5), (4000, 1.77), (10**6, 1)])
    def test_a_long_run_gets_a_lower_embedding_rate_and_keeps_it(self, steps, rate):
        self.train(max_steps=steps, kill_at=3)
        self.call(resume_from_checkpoint="out", max_steps=3)
        self.assertEqual(read("out/run_flags.json")["plan"]["embedding_rate"], rate)

    @parameterized.expand([("muon", False), ("adamw_rms", False), ("adamw_torch", True)])
    def test_only_an_unscaled_optimizer_is_blamed_for_an_ignored_input(self, optim, is_blamed):
        self.enterContext(patch("transformers.pretraining.training.evaluation.MIN_CONTEXT_GAIN", 100))
        with self.assertLogs("transformers.pretraining.training.evaluation", "WARNING") as logs:
            self.train(max_steps=1, optim=optim)
        self.assertEqual("--optim" in "".join(logs.output), is_blamed)

    def test_the_position_bias_decays_and_the_far_heads_take_no_steps_of_the_near_ones_size(self):
        flags = {"max_steps": 1, "warmup_steps": 0, "optim": "muon"}
        start = self.train(**flags, learning_rate=0, output_dir="start").model.get_parameter(BIAS)
        change = self.train(**flags, learning_rate=0.04).model.get_parameter(BIAS) - start
        # Adam's first step is of the size of its rate. No row reaches the last bucket.
        self.assertAlmostEqual(change[:, 1].abs().max().item(), 0.04, delta=0.005)
        torch.testing.assert_close(change[-1], -0.04 * 0.1 * start[-1])

    def test_a_named_recipe_is_recorded_as_its_flags_and_others_win(self):
        run = self.train(recipe="small", config_overrides="d_model=8,vocab_size=300", max_steps=1)
        flags, config = read("out/run_flags.json")["flags"], run.model.config
        self.assertEqual((flags["objective"], flags["max_seq_length"], "recipe" in flags), ("bart", 32, False))
        self.assertEqual((config.model_type, config.d_model, config.num_layers), ("t5", 8, 3))
        self.assert_refused("--recipe", self.train, recipe="small", model_name_or_path="out")

    def test_a_separate_heads_rate_survives_a_kill(self):
        flags = {"config_overrides": MODEL["config_overrides"] + ",tie_word_embeddings=false"}
        self.train(**flags, output_dir="whole")
        self.train(**flags, kill_at=4)
        self.train(**flags)
        self.assertEqual((self.steps, weights("out")), ([3, 4, 5, 6], weights("whole")))

    def test_it_is_refused_where_it_cannot_apply(self):
        self.train(max_steps=2)
        short = SHORT | {"train_file": "corpus.txt", "output_dir": "next", "init": "tuned"}
        self.assert_refused("for a new model", self.call, model_name_or_path="out", **short)
        self.assert_refused("has no values", self.call, model=OtherBlocks, **MODEL, **short)
        self.assert_refused("cannot change", self.call, resume_from_checkpoint="out", max_steps=4, init="stock")

    def test_a_run_from_before_the_flag_goes_on_as_it_began(self):
        old = {"init": "stock", "optim": "muon", "optim_args": "halley=False"}
        self.train(**old, output_dir="whole")
        self.train(**old, kill_at=4, save_checksums=False)
        for path in Path("out").rglob("run_flags.json"):
            record = read(path)
            record["flags"] = {name: value for name, value in record["flags"].items() if name != "init"}
            record["plan"] = {name: value for name, value in record["plan"].items() if name not in ("init", "halley")}
            path.write_text(json.dumps(record))
        self.call(resume_from_checkpoint="out")
        self.assertEqual((self.steps, weights("out")), ([3, 4, 5, 6], weights("whole")))

    @parameterized.expand(
        [("true", "muon", 0.02), ("false", "muon", 0.01 / 8**0.5), ("false", "adamw_rms", 0.02 / 8**0.5)]
    )
    def test_the_embeddings_and_the_head_move_at_their_own_absolute_rates(self, is_tied, optim, head_step):
        models = []
        for rate in (1, 3):
            flags = {
                "learning_rate": 0.01,
                "warmup_steps": 0,
                "weight_decay": 0,
                "embedding_rate": rate,
                "optim": optim,
            }
            flags["config_overrides"] = f"{MODEL['config_overrides']},tie_word_embeddings={is_tied}"
            models.append(self.train(max_steps=1, output_dir=f"rate-{rate}", **flags).model)
        # Adam's first step is of the size of its rate.
        steps = [(models[0].get_parameter(name) - models[1].get_parameter(name)).abs() for name in TABLES]
        self.assertAlmostEqual(steps[0].max().item(), 0.02, places=4)
        self.assertAlmostEqual(steps[1].median().item(), head_step, places=4)

    @parameterized.expand([({}, True), ({"optim": "adamw_rms"}, True), ({"init": "stock"}, False)])
    def test_bart_starts_tuned_and_without_t5s_embedding_rate(self, flags, is_tuned):
        run = self.train(max_steps=1, objective="bart", config_overrides="vocab_size=300,d_model=16", **flags)
        self.assertEqual(run.model.model.encoder.layers[0].self_attn.k_proj.weight.max() > 1, is_tuned)
        self.assertIsNone(read("out/run_flags.json")["plan"].get("embedding_rate"))
