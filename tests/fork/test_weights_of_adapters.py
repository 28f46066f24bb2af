import shutil

import torch
from parameterized import parameterized

from tests.trainer.weights_helper import (
    WeightsCase,
    adapted,
    assert_same,
    edit_weights,
    lora,
    tiny,
    warnings_said,
    without,
)
from transformers import Trainer, TrainerCallback
from transformers.testing_utils import require_peft, require_torch
from transformers.utils import is_peft_available


if is_peft_available():
    import peft


PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2}
SETUPS = {
    "default": lambda: {"default": lora()},
    "named": lambda: {"mine": lora(modules_to_save=["lm_head"])},
    "default_is_inactive": lambda: {"default": lora(), "mine": lora()},
    "one_name_within_another": lambda: {"task2": lora(), "task": lora(target_modules=["v_proj"])},
    "ia3": lambda: {"mine": peft.IA3Config()},
    "prompt": lambda: {"mine": peft.PromptTuningConfig(**PROMPT)},
    "prefix": lambda: {"default": peft.PrefixTuningConfig(**PROMPT)},
}


@require_torch
@require_peft
class AdapterWeightsTest(WeightsCase):
    def assert_quietly_restores(self, build, **kwargs):
        with warnings_said() as said:
            self.assert_restores(build(0), build(1), **kwargs)
        self.assertEqual(said, [])

    @parameterized.expand(SETUPS)
    def test_peft_model(self, setup):
        self.assert_quietly_restores(lambda seed: adapted(seed, SETUPS[setup]()))

    @parameterized.expand(["default", "named"])
    def test_add_adapter(self, setup):
        self.assert_quietly_restores(lambda seed: adapted(seed, SETUPS[setup](), injected=True))

    @parameterized.expand([("vit", False), ("mixtral", False), ("mixtral", True)])
    def test_family_with_converted_weights(self, family, injected):
        targets = {"target_parameters": ["experts.gate_up_proj"]} if family == "mixtral" else {}
        self.assert_quietly_restores(lambda seed: adapted(seed, {"mine": lora(**targets)}, family, injected))

    def test_names_that_peft_converts_by_mistake(self):
        targets = ["shared_experts.up_proj"]
        self.assert_quietly_restores(lambda seed: adapted(seed, {"mine": lora(target_modules=targets)}, "laguna"))

    def test_several_stay_active_and_what_is_frozen_stays_so(self):
        def build(seed):
            model = adapted(seed, {"first": lora(), "second": lora()})
            model.base_model.set_adapter(["first", "second"])
            model.get_submodule("base_model.model.model.layers.0.self_attn.q_proj.lora_A").requires_grad_(False)
            return model

        self.assert_quietly_restores(build)

    def test_adapter_keeps_its_dtype(self):
        self.assert_quietly_restores(
            lambda _: peft.get_peft_model(tiny("llama").bfloat16(), lora(), autocast_adapter_dtype=False)
        )

    def test_resume_adds_the_adapters_that_the_model_lacks(self):
        checkpoint, unbroken = self.trained(adapted(0, {"other": lora(), "mine": lora()}))
        assert_same(self.resumed(adapted(1, {"mine": lora()}), checkpoint)[2], unbroken[2])

    def test_resume_trains_an_adapter_that_was_loaded_frozen(self):
        checkpoint, unbroken = self.trained(adapted(0, {"mine": lora()}))
        model = peft.PeftModel.from_pretrained(tiny("llama"), f"{checkpoint}/mine", "mine")
        assert_same(self.resumed(model, checkpoint)[2], unbroken[2])

    def test_a_copy_in_a_subfolder_is_no_adapter_of_the_best_model(self):
        class Copies(TrainerCallback):
            def on_save(self, args, state, control, model, **kwargs):
                model.save_pretrained(f"{args.output_dir}/checkpoint-{state.global_step}/adapter_model")

        class WithCopies(Trainer):
            def __init__(self, *args, callbacks, **kwargs):
                super().__init__(*args, callbacks=[*callbacks, Copies()], **kwargs)

        self.trained(model := adapted(0, {"default": lora()}), best=True, trainer_class=WithCopies)
        self.assertEqual(list(model.peft_config), ["default"])

    @parameterized.expand(
        [
            (without("lora_B"), "lora_B", False),
            (without("lora_B"), "lora_B", True),
            (without("lm_head"), "lm_head.weight", False),
            (lambda saved: saved | {"base_model.model.gate": torch.ones(1)}, "gate", False),
        ]
    )
    def test_error_names_the_tensor(self, edit, name, injected):
        def build():
            return adapted(0, {"default": lora(modules_to_save=["lm_head"])}, injected=injected)

        checkpoint, _ = self.trained(build())
        edit_weights(checkpoint, edit, "adapter_model.safetensors")
        self.assertRaisesRegex(ValueError, name, self.resumed, build(), checkpoint)

    def test_trained_adapter_that_is_absent_is_an_error(self):
        checkpoint, _ = self.trained(adapted(0, SETUPS["default_is_inactive"]()))
        shutil.rmtree(f"{checkpoint}/mine")
        with self.assertRaisesRegex(ValueError, "lora_A.mine"):
            self.resumed(adapted(0, SETUPS["default_is_inactive"]()), checkpoint)


@require_torch
@require_peft
class CompiledAdaptersTest(WeightsCase):
    @parameterized.expand([(False, None), (False, ["lm_head"]), (True, None)])
    def test_they_are_saved_and_restored(self, injected, modules):
        models = [adapted(seed, {"default": lora(modules_to_save=modules)}, injected=injected) for seed in range(2)]
        with torch.compiler.set_stance("force_eager"):
            self.assert_restores(*(torch.compile(model, backend="eager") for model in models))
