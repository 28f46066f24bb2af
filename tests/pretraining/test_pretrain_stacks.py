"""Masked and causal models, beyond what test_pretrain_families.py holds for every family."""

import math
from pathlib import Path
from pydoc_data.topics import topics
from unittest.mock import patch

import numpy as np
import sentencepiece
import torch
from parameterized import parameterized
from safetensors.torch import load_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tests.pretraining.families_helper import FAMILIES, STACK, STACKS
from tests.pretraining.gpu_helper import gpu_defaults
from tests.pretraining.pretrain_helper import SHORT, PretrainCase, read, weights, write_corpus
from tests.pretraining.processes_helper import without_dropout
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoTokenizer,
    BertConfig,
    BertForMaskedLM,
    BertLMHeadModel,
    BigBirdForMaskedLM,
    GPT2LMHeadModel,
    Objective,
    PreTrainedConfig,
    PreTrainedModel,
    RobertaConfig,
    RobertaForMaskedLM,
    TrainerCallback,
)
from transformers.modeling_outputs import CausalLMOutput
from transformers.models.big_bird.modeling_big_bird import BigBirdSelfAttention
from transformers.pretraining.fill import fill
from transformers.pretraining.model import short_head
from transformers.pretraining.objectives.base import make_batch
from transformers.pretraining.objectives.mlm import MaskedLM
from transformers.pretraining.tuned_init import tune_initial_values
from transformers.testing_utils import slow


SIZES = {
    "vocab_size": 400,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 8,
}
# So that a tiny model's loss is chunked too.
ALWAYS_CHUNKED = patch.object(short_head, "_MOST_KEPT_LOGITS", 0)


class Largest(TorchDispatchMode):
    """The size of the largest tensor that is made, and of all of them."""

    most = total = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        size = result.numel() if isinstance(result, torch.Tensor) and not result._is_view() else 0
        self.most, self.total = max(self.most, size), self.total + size
        return result


class StacksCase(PretrainCase):
    def train(self, family, **changes):
        return self.call(**{**SHORT, **FAMILIES.get(family, {}), "train_file": "corpus.txt", **changes})

    def assert_same_weights(self, one, other):
        torch.testing.assert_close(
            *(load_file(f"{each}/model.safetensors") for each in (one, other)), atol=2e-5, rtol=0
        )


class HeadSeen(TrainerCallback):
    def on_step_end(self, *args, model, **kwargs):
        self.head = getattr(model, "short_head", None)


class ShortHeadTest(StacksCase):
    @parameterized.expand(STACKS)
    def test_a_run_ends_as_under_the_ordinary_step_also_with_accumulation(self, family):
        flags = without_dropout(family) | {"optim": "sgd", "learning_rate": 0.5, "max_steps": 2, "max_grad_norm": 0}
        with ALWAYS_CHUNKED, patch.object(short_head, "_SCORED_AT_ONCE", 9000):
            split = {"per_device_train_batch_size": 2, "total_batch_size": 4}
            fast = self.train(family, **flags, **split, callbacks=[seen := HeadSeen()])
        self.assertIsNotNone(seen.head)
        ordinary = self.train(family, **flags, fast_training=False, output_dir="ordinary", callbacks=[seen])
        self.assertIsNone(seen.head)
        self.assert_same_weights("out", "ordinary")
        for name in ("train_loss", "eval_loss", "eval_accuracy", "eval_bits_per_byte"):
            self.assertAlmostEqual(fast.metrics[name], ordinary.metrics[name], places=4)
        ids = torch.tensor([[5, 6, 7]])
        self.assertEqual(fast.model.train()(input_ids=ids, labels=ids).logits.shape[:2], (1, 3))

    @parameterized.expand(["bert", "gpt2"])
    def test_neither_training_nor_evaluation_holds_a_batchs_logits(self, family):
        write_corpus(count=1500)
        flags = {"per_device_train_batch_size": 16, "per_device_eval_batch_size": 16, "max_eval_samples": 16}
        with ALWAYS_CHUNKED, patch.object(short_head, "_SCORED_AT_ONCE", 9000), Largest() as largest:
            self.train(family, **flags, max_steps=1, tokenizer_name="bytes")
        self.assertLess(largest.most, 16 * 32 * 384 / 2)

    @parameterized.expand([("bert", False), ("big_bird", False), ("modernbert", False), ("gpt2", True)])
    def test_on_a_gpu_it_passes_its_check_and_a_wrong_one_falls_back(self, family, is_compiled):
        right = short_head.ShortHead._loss
        with gpu_defaults(), ALWAYS_CHUNKED:
            self.train(family, max_steps=1, bf16=False, callbacks=[seen := HeadSeen()])
            self.assertEqual(seen.head.compile, is_compiled)
            with patch.object(short_head.ShortHead, "_loss", lambda *args: 1.1 * right(*args)):
                self.train(family, max_steps=1, output_dir="wrong", callbacks=[seen])
        self.assertIsNone(seen.head)

    def test_z_loss_is_added(self):
        plain, more = (
            self.train("gpt2", max_steps=1, z_loss=each, output_dir=f"z{each}").metrics["train_loss"]
            for each in (0, 0.1)
        )
        self.assertAlmostEqual(more - plain, 0.1 * plain**2, delta=0.1)


class ScoresTest(StacksCase):
    def test_a_causal_score_is_the_models_own_loss(self):
        Path("valid.txt").write_text("abc defg ha " * 40, encoding="utf-8")
        run = self.train("llama", validation_file="valid.txt", max_eval_samples=1)
        ids = run.tokenizer("abc defg ha " * 40, return_tensors="pt").input_ids[:, :32]
        loss = run.model(ids, labels=ids).loss.item()
        self.assertAlmostEqual(run.metrics["eval_loss"], loss, places=5)
        self.assertAlmostEqual(run.metrics["eval_perplexity"], math.exp(loss), delta=0.01)
        text = run.tokenizer.decode(ids[0, 1:])
        self.assertAlmostEqual(run.metrics["eval_bits_per_byte"], 31 * loss / len(text) / math.log(2), places=4)

    def test_a_masked_model_that_sees_only_its_own_place_has_no_context_gain(self):
        model = BertForMaskedLM(BertConfig(**SIZES, initializer_range=1.0))
        model.bert.encoder.layer[0].attention.output.dense.requires_grad_(False).weight.zero_()
        self.assertEqual(self.train(None, model=model).metrics["eval_context_gain"], 0)

    @parameterized.expand(["bert", "roberta", "big_bird"])
    def test_the_tuned_start_has_a_head_on_each_neighbour(self, family):
        sizes = SIZES | {"hidden_size": 128, "num_attention_heads": 4, "num_hidden_layers": 3}
        config = AutoConfig.for_model(family, **sizes, attention_type="original_full")
        tune_initial_values(model := AutoModelForMaskedLM.from_config(config, attn_implementation="eager").eval())
        for layer in model(torch.arange(5, 69)[None], output_attentions=True).attentions:
            self.assertEqual(layer[0, :2, 32].argmax(1).tolist(), [31, 33])


class BigBirdTest(StacksCase):
    def test_no_row_gets_full_attention(self):
        with patch.object(BigBirdSelfAttention, "forward", side_effect=AssertionError):
            self.assertEqual(self.train("big_bird").model.bert.attention_type, "block_sparse")

    @parameterized.expand([(704, "768"), (800, "768 or 832"), (8192, "4,096")])
    def test_another_length_is_refused_with_one_that_works(self, length, advice):
        self.assert_refused(advice, self.train, family=None, model_type="big_bird", max_seq_length=length)
        self.assertFalse(Path(".cache").exists())

    def test_long_rows_are_taken_a_few_at_a_time(self):
        write_corpus(count=4000)
        flags = {"max_seq_length": 2048, "per_device_train_batch_size": None, "max_steps": 2, "save_steps": 1}
        for more, tokens in (({}, 8 * 2), ({"total_batch_size": 4, "resume_from_checkpoint": "out/checkpoint-1"}, 12)):
            run = self.train(
                "big_bird", **flags, **more, config_overrides=f"{STACK},intermediate_size=8,num_hidden_layers=1"
            )
            self.assertEqual((self.watcher.args.train_batch_size, run.metrics["train_tokens"]), (2, tokens * 2048))

    def test_its_memory_grows_linearly(self):
        short_head.use_short_head(model := BigBirdForMaskedLM(AutoConfig.for_model("big_bird", **SIZES)))
        made = []
        for length in (1024, 4096):
            ids = torch.randint(70, 400, (1, length))
            with Largest() as largest:
                model(input_ids=ids, labels=ids.masked_fill(ids % 7 > 0, -100))["loss"].backward()
            made.append(np.array([largest.most, largest.total]))
        # The outer blocks have a smaller share of a long row.
        self.assertLess((made[1] / made[0]).max(), 5.1)


class TokenizerTest(StacksCase):
    @parameterized.expand(
        [
            ("big_bird", {}, ["[CLS]", "[SEP]"], 4),
            (
                "bert",
                {"model_type": "bpe", "control_symbols": "[CLS],[SEP],[MASK]", "pad_id": 3},
                ["[CLS]", "[SEP]"],
                0,
            ),
            ("roberta", {"bos_piece": "<start>"}, ["<start>", "</s>"], 2),
            ("llama", {"model_type": "bpe"}, ["<s>"], 1),
            ("t5", {}, ["</s>"], 101),
        ]
    )
    def test_a_sentencepiece_file_keeps_its_ids_and_the_config_follows(self, family, options, frame, added):
        sentencepiece.SentencePieceTrainer.train(
            input="corpus.txt", model_prefix="my", vocab_size=50, minloglevel=2, **options
        )
        self.train(family, tokenizer_name="my.model", kill_at=4)
        self.train(family, tokenizer_name="my.model")
        tokenizer, config = AutoTokenizer.from_pretrained("out"), AutoConfig.from_pretrained("out")
        text, pieces = "abc  Ő hg\nfed", sentencepiece.SentencePieceProcessor(model_file="my.model")
        self.assertEqual(tokenizer.encode(text, add_special_tokens=False), pieces.encode(text))
        self.assertEqual(tokenizer.convert_ids_to_tokens(tokenizer.encode("")), frame)
        self.assertEqual((len(tokenizer), config.vocab_size), (50 + added,) * 2)
        for name in ("pad_token_id", "eos_token_id", "sep_token_id"):
            self.assertEqual(getattr(config, name, getattr(tokenizer, name)), getattr(tokenizer, name))
        if family == "roberta":
            inputs = tokenizer("abc " * 600, truncation=True, return_tensors="pt")
            self.assertEqual(AutoModelForMaskedLM.from_pretrained("out")(**inputs).logits.shape[1], 512)

    def test_another_file_is_refused(self):
        self.assert_refused("SentencePiece", self.train, family="bert", tokenizer_name="corpus.txt")

    def test_eos_is_learned_where_it_is_the_padding_too(self):
        tokenizer = self.train("llama", prepare_only=True).tokenizer
        tokenizer.pad_token = tokenizer.eos_token
        table = self.train("llama", tokenizer=tokenizer, output_dir="other").model.get_input_embeddings()
        self.assertTrue(table.weight[tokenizer.eos_token_id].any())

    def test_robertas_positions_start_after_its_padding(self):
        overrides = f"{FAMILIES['roberta']['config_overrides']},max_position_embeddings=33"
        self.assert_refused("for 31", self.train, family="roberta", config_overrides=overrides)
        model = RobertaForMaskedLM(RobertaConfig(**SIZES))
        self.assert_refused("positions", self.train, family=None, model=model, tokenizer_name="bytes")


class Unshifted(GPT2LMHeadModel):
    def forward(self, input_ids, labels, **kwargs):
        return super().forward(input_ids, labels=labels, shift_labels=labels, **kwargs)


class MixingHead(BertForMaskedLM):
    def __init__(self, config):
        super().__init__(config)
        self.cls.predictions.transform.register_forward_hook(lambda _, __, out: out + out.cumsum(1))


class RecurrentConfig(PreTrainedConfig):
    model_type = "own_recurrent"
    vocab_size: int = 400


class Recurrent(PreTrainedModel):
    config_class = RecurrentConfig

    def __init__(self, config):
        super().__init__(config)
        self.table, self.cell = nn.Embedding(config.vocab_size, 8), nn.GRU(8, 8, batch_first=True)
        self.head = nn.Linear(8, config.vocab_size)
        self.post_init()

    def get_input_embeddings(self):
        return self.table

    def forward(self, input_ids, labels, attention_mask=None):
        logits = self.head(self.cell(self.table(input_ids))[0])
        return CausalLMOutput(nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:]), logits)


class Seq2Seq(Recurrent):
    config_class = BertConfig

    def forward(self, input_ids, labels, attention_mask=None):
        logits = self.head(self.cell(self.table(labels.roll(1, 1)), self.cell(self.table(input_ids))[1])[0])
        return CausalLMOutput(nn.functional.cross_entropy(logits.mT, labels), logits)


class EveryOther(Objective):
    def lengths(self, input_length):
        return input_length, input_length

    def corrupt(self, rows, generator):
        is_kept = np.arange(rows.shape[1]) < generator.integers(16, 32, (len(rows), 1))
        is_hidden = is_kept & (np.arange(rows.shape[1]) % 2 == 0)
        inputs = np.where(is_hidden, self.tokenizer.mask_token_id, rows * is_kept)
        return {"input_ids": inputs, "attention_mask": is_kept, "labels": np.where(is_hidden, rows, -100)}


class OtherModelsTest(StacksCase):
    def learns_and_resumes(self, **flags):
        run = self.train(None, **flags, eval_on_start=True)
        self.assertLess(run.metrics["eval_loss"], read("out/trainer_state.json")["log_history"][0]["eval_loss"])
        self.train(None, **flags, eval_on_start=True, output_dir="again", kill_at=4)
        self.train(None, **flags, eval_on_start=True, output_dir="again")
        self.assertEqual((self.steps, weights("again")), ([3, 4, 5, 6], weights("out")))
        return run

    @parameterized.expand(
        [
            ("distilbert", "hidden_dim=16"),
            ("ibert", "intermediate_size=16"),
            ("modernbert-decoder", "intermediate_size=16"),
            ("qwen2", "intermediate_size=16"),
        ]
    )
    def test_an_undeclared_type_trains(self, model_type, size):
        run = self.learns_and_resumes(model_type=model_type, config_overrides=f"{STACK},{size}")
        self.assertEqual(AutoTokenizer.from_pretrained("out")("Abc 1234's"), run.tokenizer("Abc 1234's"))

    def test_a_model_that_is_all_ones_own_is_of_its_objectives_kind(self):
        RecurrentConfig().save_pretrained("config")
        flags = {"model_class": Recurrent, "config_name": "config"}
        self.assert_refused("--objective", self.train, family=None, **flags)
        self.assertIn("eval_perplexity", self.learns_and_resumes(**flags, objective="causal_lm").metrics)

    def test_an_encoder_decoder_whose_config_derives_from_berts_stays_one(self):
        BertConfig(is_encoder_decoder=True, **SIZES).save_pretrained("config")
        self.train(None, model_class=Seq2Seq, config_name="config", max_steps=1)
        self.assertEqual(read("out/run_flags.json")["plan"]["objective"], "span")

    def test_a_head_of_ones_own_is_given_whole_rows(self):
        self.train("bert", model_class=MixingHead)
        self.train("bert", model_class=MixingHead, fast_training=False, output_dir="ordinary")
        self.assertEqual(weights("out"), weights("ordinary"))

    def test_an_objective_of_ones_own(self):
        self.learns_and_resumes(**FAMILIES["bert"], objective=EveryOther)

    @parameterized.expand([("gpt2", "portable"), ("bert", "trainer")])
    def test_a_streamed_mixture_under_a_transform(self, family, order):
        write_corpus("other.txt", seed=1)
        sources = {"train_file": ["corpus.txt", "other.txt"], "source_weights": [3, 1], "data_order": order}
        run = self.learns_and_resumes(**FAMILIES[family], **sources, streaming=True, transform="builtins:str.upper")
        self.assertIn("eval_other_bits_per_byte", run.metrics)
        self.assertLess(
            *(
                len(run.tokenizer.encode(case(Path("other.txt").read_text(encoding="utf-8"))))
                for case in (str.upper, str)
            )
        )

    @parameterized.expand(
        [
            ("bert", {"objective": "span"}, "--objective mlm"),
            ("bert", {"objective": "causal_lm"}, "gpt2"),
            ("bart", {"objective": "mlm"}, "encoder-decoder"),
            ("llama", {"model_type": "qwen2", "tokenizer_name": "bytes"}, "Qwen2Tokenizer"),
            ("gpt2", {"whole_word_mask": True}, "--objective mlm"),
            ("bert", {"config_overrides": f"{STACK},is_decoder=true"}, "not a masked"),
            ("bert", {"model_class": BertLMHeadModel}, "in its place"),
            ("gpt2", {"model_class": Unshifted}, "place before"),
        ]
    )
    def test_what_cannot_learn_so_is_refused(self, family, flags, reason):
        self.assert_refused(reason, self.train, family=family, **flags)

    def test_without_a_folder_the_run_is_named_for_its_model(self):
        self.train(None, objective="causal_lm", output_dir=None, config_overrides=STACK, max_steps=2)
        self.call("gpt2-causal_lm", **SHORT | {"output_dir": None}, train_file="corpus.txt")
        self.assertEqual(len(list(Path().glob("gpt2-causal_lm*"))), 2)


class FillTest(StacksCase):
    def test_a_masked_model_fills_its_own_mask(self):
        run = self.train("bert")
        ids = run.tokenizer("abc [MASK] de [MASK].", return_tensors="pt").input_ids
        logits = run.model(ids).logits[ids == run.tokenizer.mask_token_id]
        logits[:, run.tokenizer.all_special_ids] = -math.inf
        first, second = (run.tokenizer.decode(each).strip() for each in logits.argmax(1))
        self.assertEqual(fill("out", "abc [MASK] de <mask>."), f"abc [{first}] de [{second}].")
        for text, flags in (("abc", {}), ("[MASK]", {"max_new_tokens": 2}), ("[MASK]" * 600, {})):
            self.assertRaises(ValueError, fill, "out", text, **flags)

    @parameterized.expand(["gpt2", "llama"])
    def test_a_causal_model_continues_a_prompt(self, family):
        tokenizer = self.train(family, config_overrides=f"{STACK},max_position_embeddings=32").tokenizer
        inputs = tokenizer("abc de", return_tensors="pt")
        ids = AutoModelForCausalLM.from_pretrained("out").generate(**inputs, max_new_tokens=3)[0]
        filled = fill("out", "abc de", max_new_tokens=3)
        self.assertEqual(filled.replace("[", "", 1)[:-1], tokenizer.decode(ids, skip_special_tokens=True))
        self.assertTrue(fill("out", "", max_new_tokens=99).endswith("]"))
        self.assertRaises(ValueError, fill, "out", "! " * 32)


@slow
class RealWeightsTest(StacksCase):
    @parameterized.expand([("google-bert/bert-base-uncased", "[MASK]"), ("distilbert/distilgpt2", "")])
    def test_our_row_is_the_models_own_and_training_on_it_lowers_the_loss(self, name, blank):
        tokenizer = AutoTokenizer.from_pretrained(name)
        text = " ".join(topics["objects"].split()[20:70])
        ids = tokenizer(text, return_tensors="pt").input_ids
        # The row is then just what the tokenizer makes of the text.
        flags = {"train_dataset": [f"{text} again"] * 9, "eval_dataset": [text], "max_seq_length": ids.shape[1]}
        run = self.call(name, **SHORT | flags | {"max_steps": 2, "save_strategy": "no"}, eval_on_start=True)
        batch = {"input_ids": ids, "labels": ids}
        if blank:
            batch = make_batch(MaskedLM(tokenizer), ids[:, 1:-1], np.random.default_rng(0))
            self.assertTrue(torch.equal(batch["input_ids"].where(batch["labels"] < 0, batch["labels"]), ids))
        loss = type(run.model).from_pretrained(name)(**batch).loss.item()
        self.assertAlmostEqual(read("out/trainer_state.json")["log_history"][0]["eval_loss"], loss, places=3)
        self.assertLess(run.metrics["eval_loss"], loss)
        self.assertIn(
            "states", fill("out", f"The president of the United {blank}" + " of America." * bool(blank)).lower()
        )
