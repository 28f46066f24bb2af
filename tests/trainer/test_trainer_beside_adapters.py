from pathlib import Path

from parameterized import parameterized
from safetensors.torch import load_file, save_file

from tests.trainer.weights_helper import (
    WeightsCase,
    adapted,
    assert_same,
    edit_weights,
    lora,
    recording_trainer,
    tiny,
    warnings_said,
    weights,
)
from transformers.testing_utils import require_peft, require_torch
from transformers.utils import is_peft_available


if is_peft_available():
    import peft


NAME, ADAPTER = "beside_adapters.safetensors", "adapter_model.safetensors"
PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2, "encoder_hidden_size": 4}


def unfrozen(seed, injected=False):
    model = adapted(seed, {"default": lora()}, injected=injected, tie_word_embeddings=True)
    model.get_output_embeddings().requires_grad_()
    return model


SETUPS = {
    "unfrozen": unfrozen,
    "unfrozen_after_add_adapter": lambda seed: unfrozen(seed, injected=True),
    "p_tuning": lambda seed: adapted(seed, {"default": peft.PromptEncoderConfig(**PROMPT)}),
    "projected_prefix": lambda seed: adapted(
        seed, {"mine": peft.PrefixTuningConfig(prefix_projection=True, **PROMPT)}
    ),
    "batch_norm": lambda seed: adapted(seed, {"default": lora(target_modules=["convolution"])}, "resnet"),
}


def strip(checkpoint):
    """Leaves only what PEFT saves, and returns the rest of the adapter's file."""
    saved = load_file(Path(checkpoint, ADAPTER))
    rest = {key: each.clone() for key, each in saved.items() if "lora_" not in key and key != "prompt_embeddings"}
    edit_weights(checkpoint, lambda _: {key: saved[key] for key in saved.keys() - rest.keys()}, ADAPTER)
    Path(checkpoint, NAME).unlink(missing_ok=True)
    return rest


@require_torch
@require_peft
class BesideAdaptersTest(WeightsCase):
    @parameterized.expand(SETUPS)
    def test_it_is_restored(self, setup):
        with warnings_said() as said:
            self.assert_restores(SETUPS[setup](0), SETUPS[setup](1))
        self.assertEqual(said, [])

    @parameterized.expand(["unfrozen", "unfrozen_after_add_adapter", "batch_norm"])
    def test_saved_model_loads_with_it(self, setup):
        model, base, folder = SETUPS[setup](0), self.get_auto_remove_tmp_dir(), self.get_auto_remove_tmp_dir()
        original = tiny("resnet") if setup == "batch_norm" else tiny("llama", tie_word_embeddings=True)
        original.save_pretrained(base)
        trainer = recording_trainer(model, folder)
        trainer.train()
        trainer.save_model()
        plain = type(original).from_pretrained(base)
        plain.load_adapter(folder)
        for loaded in (plain, peft.PeftModel.from_pretrained(original, folder)):
            assert_same(*(list(weights(each).values()) for each in (loaded, model)))

    def test_no_file_if_the_adapters_hold_everything(self):
        config = lora(target_modules=["query"], bias="all", modules_to_save=["transform"])
        checkpoint, _ = self.trained(adapted(0, {"default": config}, "bert"))
        self.assertFalse(Path(checkpoint, NAME).exists())

    @parameterized.expand([("unfrozen", "embed_tokens.weight"), ("p_tuning", "mlp_head")])
    def test_checkpoint_without_the_file_resumes_and_names_what_is_lost(self, setup, name):
        checkpoint, unbroken = self.trained(SETUPS[setup](0))
        strip(checkpoint)
        with warnings_said() as said:
            resumed = self.resumed(SETUPS[setup](0), checkpoint)
        self.assertEqual(max(resumed), max(unbroken))
        self.assertIn(name, "".join(said))

    def test_checkpoint_without_the_statistics_resumes_with_a_warning(self):
        checkpoint, unbroken = self.trained(SETUPS["batch_norm"](0))
        strip(checkpoint)
        with warnings_said() as said:
            last = self.resumed(SETUPS["batch_norm"](1), checkpoint)[2]
        assert_same(*({name: each[name] for name in each if "lora_" in name} for each in (last, unbroken[2])))
        self.assertIn("running_mean", "".join(said))

    def test_checkpoint_with_all_of_it_in_the_extra_file(self):
        checkpoint, unbroken = self.trained(unfrozen(0))
        save_file(strip(checkpoint), Path(checkpoint, NAME), {"version": "1"})
        assert_same(self.resumed(unfrozen(1), checkpoint)[2], unbroken[2])

    def test_extra_file_of_an_earlier_save_does_not_win(self):
        checkpoint, unbroken = self.trained(unfrozen(0))
        save_file(strip(self.trained(unfrozen(1))[0]), Path(checkpoint, NAME), {"version": "1"})
        assert_same(self.resumed(unfrozen(1), checkpoint)[2], unbroken[2])

    def test_file_of_a_newer_release_is_refused(self):
        checkpoint, _ = self.trained(unfrozen(0))
        save_file({}, Path(checkpoint, NAME), {"version": "2"})
        self.assertRaisesRegex(ValueError, NAME, self.resumed, unfrozen(0), checkpoint)
