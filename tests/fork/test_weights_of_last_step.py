from pathlib import Path

import torch
from parameterized import parameterized

from tests.trainer.weights_helper import (
    WeightsCase,
    assert_same,
    edit_weights,
    recording_trainer,
    tiny,
    weights,
    without,
)
from transformers import MixtralForCausalLM, Trainer, TrainerCallback
from transformers.testing_utils import require_torch
from transformers.trainer_weights.last_weights import _tensors_at_risk
from transformers.trainer_weights.unrestored import preview_restored


DAMAGES = {
    "absent": lambda folder: edit_weights(folder, without("lm_head")),
    "misshapen": lambda folder: edit_weights(folder, lambda saved: saved | {"lm_head.weight": torch.ones(2)}),
    "unreadable": lambda folder: Path(folder, "model.safetensors").write_bytes(b"torn"),
}


class DamagesTheBest(TrainerCallback):
    def __init__(self, kind):
        self.kind = kind

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == 1 and args.should_save:
            DAMAGES[self.kind](state.best_model_checkpoint)


@require_torch
class LastWeightsTest(WeightsCase):
    @parameterized.expand([(kind, "best", "last-weights") for kind in DAMAGES] + [("absent", "steps", "checkpoint-2")])
    def test_nothing_is_lost(self, kind, save_strategy, kept):
        folder = Path(self.get_auto_remove_tmp_dir())
        trainer = recording_trainer(
            tiny("mixtral"), folder, best=True, save_strategy=save_strategy, save_total_limit=1
        )
        trainer.add_callback(DamagesTheBest(kind))
        self.assertRaisesRegex(Exception, "header" if kind == "unreadable" else "lm_head.weight", trainer.train)
        assert_same(weights(trainer.model), trainer.at[2])
        self.assertEqual(sorted(path.name for path in folder.iterdir()), ["checkpoint-1", kept])
        assert_same(weights(MixtralForCausalLM.from_pretrained(folder / kept)), trainer.at[2])

    def test_the_best_weights_are_not_passed_off_as_the_last(self):
        class FailsAfterLoading(Trainer):
            def _load_best_model(self):
                super()._load_best_model()
                raise ZeroDivisionError

        folder = Path(self.get_auto_remove_tmp_dir())
        trainer = recording_trainer(tiny("llama"), folder, None, FailsAfterLoading, best=True, save_strategy="best")
        self.assertRaises(ZeroDivisionError, trainer.train)
        self.assertEqual([path.name for path in folder.iterdir()], ["checkpoint-1"])

    @parameterized.expand(["mixtral", "marian"])
    def test_a_sound_checkpoint_costs_no_copy_of_the_model(self, family):
        checkpoint, _ = self.trained(model := tiny(family))
        self.assertEqual(_tensors_at_risk(model, checkpoint, preview_restored), [])
