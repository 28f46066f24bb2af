import os

import torch
from parameterized import parameterized
from safetensors.torch import save_model

from tests.trainer.weights_helper import WeightsCase, assert_same, edit_weights, tiny, warnings_said, without
from transformers import LlamaForCausalLM, Trainer
from transformers.testing_utils import require_torch


def trainable(model):
    return {name: each.detach() for name, each in model.named_parameters() if each.requires_grad}


def saving(choose):
    class Saver(Trainer):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, choose(self.model))

    return Saver


class SavesTrainable(LlamaForCausalLM):
    def state_dict(self):
        return trainable(self)


class Distiller(torch.nn.Module):
    def __init__(self, family="llama", seed=0):
        super().__init__()
        self.teacher, self.student = tiny(family, seed=9), tiny(family, seed)

    def forward(self, input_ids, labels):
        return self.student(input_ids, labels=labels)[:2]


def partly_frozen(family="llama", **kwargs):
    model = tiny(family, **kwargs)
    model.get_input_embeddings().requires_grad_(False)
    return model


@require_torch
class UnrestoredWeightsTest(WeightsCase):
    @parameterized.expand(
        [
            ("parameter", "llama", without("q_proj"), "self_attn.q_proj.weight"),
            ("renamed_parameter", "vit", without("query.bias"), "q_proj.bias"),
            ("part_of_a_fused_one", "mixtral", without("experts.3.w1"), "experts.gate_up_proj"),
            ("buffer", "resnet", without("embedder.normalization.running_var"), "running_var"),
            ("tensor_without_a_place", "llama", lambda saved: saved | {"model.gate": torch.ones(1)}, "model.gate"),
        ]
    )
    def test_error_names_it(self, _, family, edit, name):
        checkpoint, _ = self.trained(tiny(family))
        edit_weights(checkpoint, edit)
        self.assertRaisesRegex(ValueError, name, self.resumed, tiny(family), checkpoint)

    def test_two_saved_tensors_do_not_go_into_one(self):
        checkpoint, _ = self.trained(tiny("llama"), save_only_model=True)
        tied = tiny("llama", tie_word_embeddings=True)
        self.assertRaisesRegex(ValueError, "lm_head.weight", self.resumed, tied, checkpoint)

    def test_plain_module(self):
        checkpoint, _ = self.trained(Distiller())
        edit_weights(checkpoint, without("student.lm_head"))
        self.assertRaisesRegex(ValueError, "student.lm_head.weight", self.resumed, Distiller(), checkpoint)

    def test_the_way_out_that_the_error_names(self):
        checkpoint, unbroken = self.trained(tiny("llama"))
        edit_weights(checkpoint, lambda saved: without("lm_head")(saved) | {"gate": torch.ones(1)})
        model = tiny("llama")
        model._keys_to_ignore_on_load_missing, model._keys_to_ignore_on_load_unexpected = ["lm_head.weight"], ["gate"]
        expected = unbroken[1] | {"lm_head.weight": unbroken[0]["lm_head.weight"]}
        assert_same(self.resumed(model, checkpoint)[1], expected)

    @parameterized.expand(
        [
            ("trainer", "llama", {}, saving(trainable)),
            ("converted", "mixtral", {}, saving(trainable)),
            ("state_dict", "llama", {"model_class": SavesTrainable}, Trainer),
        ]
    )
    def test_saving_only_what_is_trained_is_quiet(self, _, family, options, saver):
        with warnings_said() as said:
            self.assert_restores(*(partly_frozen(family, **options) for _ in "ab"), trainer_class=saver)
        self.assertEqual(said, [])

    def test_checkpoint_stripped_of_frozen_parameters_resumes_with_a_warning(self):
        checkpoint, unbroken = self.trained(partly_frozen())
        edit_weights(checkpoint, without("embed_tokens"))
        with warnings_said() as said:
            assert_same(self.resumed(partly_frozen(), checkpoint)[2], unbroken[2])
        self.assertIn("embed_tokens.weight", "".join(said))

    def test_own_saving_may_drop_a_teacher_that_was_never_frozen(self):
        saver = saving(lambda model: without("teacher.")(model.state_dict()))
        with warnings_said() as said:
            self.assert_restores(Distiller(), Distiller(seed=1), trainer_class=saver)
        self.assertIn("teacher.lm_head.weight", "".join(said))

    def test_own_saving_may_add_tensors(self):
        saver = saving(lambda model: model.state_dict() | {"average": torch.ones(1)})
        self.assert_restores(tiny("llama"), tiny("llama", seed=1), trainer_class=saver)

    def test_own_saving_under_other_names_is_an_error(self):
        saver = saving(lambda model: model.student.state_dict())
        checkpoint, _ = self.trained(Distiller(), trainer_class=saver)
        with self.assertRaisesRegex(ValueError, "student.model.embed_tokens"):
            self.resumed(Distiller(), checkpoint, trainer_class=saver)

    def test_wrapper_that_saves_its_tied_tensors_once_is_quiet(self):
        class Saver(Trainer):
            def _save(self, output_dir=None, state_dict=None):
                os.makedirs(output_dir, exist_ok=True)
                save_model(self.model, f"{output_dir}/model.safetensors")

        with warnings_said() as said:
            self.assert_restores(Distiller("bert"), Distiller("bert", seed=1), trainer_class=Saver)
        self.assertEqual(said, [])
