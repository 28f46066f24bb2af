"""The fast T5 step and the chunked loss use no loss function of torch, and are weighed all the same."""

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
