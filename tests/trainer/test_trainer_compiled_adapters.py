import torch
from parameterized import parameterized

from tests.trainer.weights_helper import WeightsCase, adapted, lora
from transformers.testing_utils import require_peft, require_torch


@require_torch
@require_peft
class CompiledAdaptersTest(WeightsCase):
    @parameterized.expand([(False, None), (False, ["lm_head"]), (True, None)])
    def test_they_are_saved_and_restored(self, injected, modules):
        models = [adapted(seed, {"default": lora(modules_to_save=modules)}, injected=injected) for seed in range(2)]
        with torch.compiler.set_stance("force_eager"):
            self.assert_restores(*(torch.compile(model, backend="eager") for model in models))
