"""Fine-tuning masked and causal models."""

import re
from pathlib import Path

import torch
from parameterized import parameterized

from tests.finetuning.finetune_helper import FinetuneCase, make_rows, read_rows, write_rows
from tests.pretraining.families_helper import FAMILIES, STACKS
from tests.pretraining.pretrain_helper import weights
from tests.pretraining.processes_helper import without_dropout
from transformers import AutoModelForSequenceClassification, AutoTokenizer


OWN = """
from transformers import BertForMaskedLM, BertForSequenceClassification, GPT2LMHeadModel

class Doubling:
    def __init__(self, config):
        super().__init__(config)
        self.get_input_embeddings().register_forward_hook(lambda _, __, out: 2 * out)

class Masked(Doubling, BertForMaskedLM): pass
class Classifier(Doubling, BertForSequenceClassification): pass
class Causal(Doubling, GPT2LMHeadModel): pass
"""


class StacksTest(FinetuneCase):
    def start(self, family, more="", **flags):
        flags = without_dropout(family) | flags
        return self.pretrain(**flags | {"config_overrides": flags["config_overrides"] + more}, output_dir="start")

    def assert_the_card_answers_as_the_run_did(self):
        """Each row alone, and so without padding."""
        code = re.search(r"```python\n(.*?)```", Path("tuned/README.md").read_text(encoding="utf-8"), re.DOTALL)[1]
        rows, answers = read_rows("tuned/test_predictions.jsonl")[:3], []
        for row in rows:
            exec(
                code.replace("path/to/this/model", "tuned").replace("Your input", row["input"]),
                {"print": answers.append},
            )
        self.assertEqual(answers, [row["prediction"] for row in rows])

    @parameterized.expand(STACKS)
    def test_each_learns_to_classify_from_its_pretrained_weights(self, family):
        start = self.start(family).model
        run = self.finetune("start", max_steps=25, learning_rate=0.01)
        self.assertEqual((run.metrics["test_score"], run.model.config.id2label), (100, {0: "a", 1: "b"}))
        for name, weight in start.base_model.state_dict().items():
            self.assertTrue(torch.equal(weight, self.seen.first_weights[f"{start.base_model_prefix}.{name}"]))
        self.assert_the_card_answers_as_the_run_did()

    @parameterized.expand([("gpt2", {}), ("llama", {}), ("gpt2", {"tokenizer_name": "bytes"})])
    def test_a_causal_model_learns_to_write_and_to_stop(self, family, flags):
        self.start(family, ",hidden_size=32", **flags)
        for split in ("train", "validation", "test"):
            rows = [(row["input"][: 3 + index % 5], row["target"]) for index, row in enumerate(make_rows(16))]
            write_rows(f"{split}.jsonl", [{"input": x, "target": {"a": "ha ha", "b": "c"}[y]} for x, y in rows])
        run = self.finetune("start", answers="text", max_steps=80, learning_rate=0.005)
        self.assertGreater(min(run.metrics["validation_score"], run.metrics["test_score"]), 90)
        self.assert_the_card_answers_as_the_run_did()

    def test_a_causal_model_without_padding_shares_its_positions_between_input_and_target(self):
        self.start("gpt2", ",n_positions=32")
        AutoTokenizer.from_pretrained("start", pad_token=None).save_pretrained("start")
        write_rows("train.jsonl", [{"input": "!" * length, "target": "?" * length} for length in range(1, 40)])
        metrics = self.finetune("start", metric="chrf").metrics
        self.assertEqual((metrics["train_cut_input_rows"], metrics["train_cut_target_rows"]), (26, 25))
        flags = {"max_seq_length": 30, "max_target_length": 9, "metric": "chrf"}
        self.assert_refused("--max_seq_length", self.finetune, model="start", **flags)

    def test_a_classifier_goes_on_to_other_classes_and_counts_those_it_lacks(self):
        self.start("bert")
        self.finetune("start", with_control=True)
        write_rows("train.jsonl", [row | {"target": "acd"[index % 3]} for index, row in enumerate(make_rows(24))])
        run = self.finetune("tuned", output_dir="more")
        lacking = sum(row["target"] == "b" for row in read_rows("validation.jsonl"))
        self.assertEqual((run.metrics["validation_new_class_rows"], run.model.num_labels), (lacking, 3))

    def test_a_new_head_keeps_the_size_of_its_input_and_large_embeddings_take_large_steps(self):
        size = self.start("bert").model.get_input_embeddings().weight.square().mean().sqrt().item()
        trained = self.finetune("start", max_steps=1, warmup_steps=0, weight_decay=0, learning_rate=1e-3).model
        first = self.seen.first_weights
        self.assertTrue(torch.equal(first["bert.pooler.dense.weight"], torch.eye(16)))
        self.assertAlmostEqual(first["classifier.weight"].std(), 16**-0.5, delta=0.1)
        steps = [(trained.state_dict()[n] - first[n]).abs().max().item() for n in first if "_embeddings.w" in n]
        torch.testing.assert_close(steps, [1e-3 * size / 0.02, 1e-3, 1e-3], rtol=0.01, atol=0)

    @parameterized.expand([("bert", "classes"), ("gpt2", "text")])
    def test_a_killed_training_ends_as_an_unbroken_one(self, family, answers):
        self.start(family)
        flags = {"answers": answers, "max_steps": 4, "save_steps": 2}
        self.finetune("start", **flags, output_dir="whole")
        self.finetune("start", **flags, kill_in=1, kill_at=4)
        self.finetune("start", **flags)
        self.assertEqual((self.seen.steps, weights("tuned")), ([3, 4], weights("whole")))

    def test_what_an_encoder_cannot_do_is_refused(self):
        self.start("bert")
        for flags in ({"answers": "text"}, {"max_target_length": 9}, {"generation_num_beams": 2}):
            self.assert_refused(f"--{next(iter(flags))}", self.finetune, model="start", **flags)
        self.assert_refused("--answers", self.finetune, answers="classes")
        write_rows("train.jsonl", [row | {"target": row["input"]} for row in make_rows(24)])
        self.assert_refused("cannot write", self.finetune, model="start")

    def test_ones_own_layers_are_never_dropped(self):
        self.write_module("own", OWN)
        self.start("bert", model_class="own:Masked")
        self.assert_refused("--model_class", self.finetune, model="start")
        self.finetune("start", model_class="own:Classifier")
        loaded = AutoModelForSequenceClassification.from_pretrained("tuned", trust_remote_code=True)
        self.assertEqual(type(loaded).__name__, "Classifier")
        self.pretrain(**FAMILIES["gpt2"], model_class="own:Causal", output_dir="causal")
        self.assertEqual(type(self.finetune("causal", output_dir="written").model).__name__, "Causal")
