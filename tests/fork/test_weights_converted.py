import json
import unittest
from pathlib import Path

import torch
from parameterized import parameterized
from safetensors.torch import load_file

from tests.trainer.weights_helper import (
    TEXT,
    WeightsCase,
    assert_same,
    edit_weights,
    recording_trainer,
    tiny,
    weights,
)
from transformers import BertForMaskedLM, MixtralForCausalLM, Trainer, ViTForImageClassification
from transformers.testing_utils import require_torch, slow


def saving_with(**options):
    class Saver(Trainer):
        def _save(self, output_dir=None, state_dict=None):
            self.model.save_pretrained(output_dir, **options)

    return Saver


def saving_bin(shards):
    class Saver(Trainer):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir)
            file = Path(output_dir, "model.safetensors")
            saved = {name: value.clone() for name, value in load_file(file).items()}
            file.unlink()
            files = {name: f"pytorch_model-{place % shards}.bin" for place, name in enumerate(saved)}
            if shards == 1:
                return torch.save(saved, Path(output_dir, "pytorch_model.bin"))
            for shard in set(files.values()):
                torch.save({name: saved[name] for name in saved if files[name] == shard}, Path(output_dir, shard))
            Path(output_dir, "pytorch_model.bin.index.json").write_text(
                json.dumps({"weight_map": files}), encoding="utf-8"
            )

    return Saver


class Wrapper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input_ids, labels):
        return self.inner(input_ids, labels=labels)[:2]


class OwnForImageClassification(ViTForImageClassification):
    pass


@require_torch
class ConvertedWeightsTest(WeightsCase):
    def published(self, model, edit=dict, **options):
        folder = self.get_auto_remove_tmp_dir()
        model.save_pretrained(folder, **options)
        edit_weights(folder, edit)
        return folder

    @parameterized.expand(["vit", "mixtral", "gpt_neox"])
    def test_family(self, family):
        self.assert_restores(tiny(family), tiny(family, seed=1))

    def test_subclass(self):
        self.assert_restores(
            tiny("vit", model_class=OwnForImageClassification),
            tiny("vit", seed=1, model_class=OwnForImageClassification),
        )

    def test_legacy_names_on_either_side(self):
        folder = self.published(
            tiny("bert"), lambda saved: {name.replace("Norm.weight", "Norm.gamma"): saved[name] for name in saved}
        )
        checkpoint = self.assert_restores(BertForMaskedLM.from_pretrained(folder), tiny("bert", seed=1))
        self.assertIn("bert.embeddings.LayerNorm.gamma", load_file(f"{checkpoint}/model.safetensors"))
        self.assert_restores(tiny("bert", seed=1), BertForMaskedLM.from_pretrained(folder))

    def test_the_model_may_have_been_loaded_from_another_format(self):
        folder = self.published(tiny("mixtral", seed=1), save_original_format=False)
        self.assert_restores(tiny("mixtral"), MixtralForCausalLM.from_pretrained(folder))
        self.assert_restores(MixtralForCausalLM.from_pretrained(folder), tiny("mixtral"))

    def test_a_key_mapping_of_the_users(self):
        folder = self.published(
            tiny("bert"), lambda saved: {name.replace(".query.", ".ask."): saved[name] for name in saved}
        )
        self.assert_restores(*(BertForMaskedLM.from_pretrained(folder, key_mapping={"ask": "query"}) for _ in "ab"))

    @parameterized.expand(
        [
            ("experts_across_shards", saving_with(max_shard_size="2KB")),
            ("unconverted", saving_with(save_original_format=False)),
            ("bin", saving_bin(shards=1)),
            ("bin_shards", saving_bin(shards=3)),
        ]
    )
    def test_files(self, _, saver):
        self.assert_restores(tiny("mixtral"), tiny("mixtral", seed=1), trainer_class=saver)

    @parameterized.expand([(True, True), (True, False), (False, True)])
    def test_compiled(self, *is_compiled):
        models = [tiny("mixtral", seed) for seed in range(2)]
        with torch.compiler.set_stance("force_eager"):
            self.assert_restores(*(torch.compile(m, backend="eager") if c else m for m, c in zip(models, is_compiled)))

    @unittest.skipIf(torch.accelerator.is_available(), "it would move the model to the device")
    def test_data_parallel_of_the_users(self):
        models = [torch.nn.DataParallel(tiny("mixtral", seed, use_cache=False)) for seed in range(2)]
        self.assert_restores(*models)

    def test_wrapper(self):
        self.assert_restores(Wrapper(tiny("mixtral")), Wrapper(tiny("mixtral", seed=1)))

    def test_tensors_stay_the_same_objects_in_the_same_dtype(self):
        checkpoint, unbroken = self.trained(tiny("mixtral"), save_only_model=True)
        model = tiny("mixtral", seed=1).bfloat16()
        model.lm_head.requires_grad_(False)
        before = [(id(each), each.data_ptr(), each.requires_grad) for each in model.parameters()]
        assert_same(self.resumed(model, checkpoint)[1], {name: each.bfloat16() for name, each in unbroken[1].items()})
        self.assertEqual([(id(each), each.data_ptr(), each.requires_grad) for each in model.parameters()], before)

    def test_the_models_own_hook_gets_the_names_that_only_it_knows(self):
        checkpoint, unbroken = self.trained(tiny("mixtral"))
        edit_weights(checkpoint, lambda saved: {name.replace("lm_head.weight", "head"): saved[name] for name in saved})
        model = tiny("mixtral", seed=1)
        model.register_load_state_dict_pre_hook(
            lambda _, saved, *rest: saved.update({"lm_head.weight": saved.pop("head")} if "head" in saved else {})
        )
        assert_same(self.resumed(model, checkpoint)[1], unbroken[1])

    @slow
    def test_bert_base_uncased(self):
        def load():
            return BertForMaskedLM.from_pretrained("google-bert/bert-base-uncased")

        first = recording_trainer(load(), self.get_auto_remove_tmp_dir(), TEXT, best=True, optim="sgd")
        first.train()
        checkpoint = f"{first.args.output_dir}/checkpoint-1"
        self.assertIn("bert.embeddings.LayerNorm.gamma", load_file(f"{checkpoint}/model.safetensors"))
        assert_same(weights(first.model), first.at[1])
        assert_same(self.resumed(load(), checkpoint, optim="sgd"), {1: first.at[1], 2: first.at[2]})
