"""The fast T5 step and the chunked loss use no loss function of torch, and are weighed all the same."""

from unittest.mock import patch

from parameterized import parameterized

from tests.trainer.accumulation_helper import AccumulationCase, make_model, make_rows


class FastStepAccumulationTest(AccumulationCase):
    @parameterized.expand([(0.0, False), (1e-2, False), (1e-2, True)])
    def test_four_by_four_equals_sixteen(self, z_loss, is_hooked):
        model = make_model("t5")
        model.enable_fast_training(z_loss=z_loss, keep_memory=False)
        if is_hooked:  # It then takes the ordinary path, and adds the z-loss to that.
            model.lm_head.register_forward_hook(lambda *_: None)
        self.assert_accumulates(model, make_rows()[:14], evaluate=False)

    def test_so_is_the_step_with_compiled_blocks_which_is_not_watched(self):
        for module in ("integrations.t5_fast.layers", "loss.loss_chunked"):
            self.enterContext(patch(f"transformers.{module}.compile_or_eager", lambda function: function))
        model = make_model("t5")
        model.enable_fast_training(compile=True, keep_memory=False)
        self.assert_accumulates(model, make_rows()[:14], evaluate=False)
