from parameterized import parameterized

from tests.trainer.accumulation_helper import BERT, VOCAB, AccumulationCase, make_rows, one_step, whole_batch
from transformers import MixtralConfig, MixtralForCausalLM, Trainer, set_seed
from transformers.testing_utils import require_accelerate, require_torch


def make_mixtral():
    set_seed(0)
    routers = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    return MixtralForCausalLM(MixtralConfig(vocab_size=VOCAB, num_key_value_heads=2, **BERT, **routers))


class PassesTheCountOn(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)


@require_torch
@require_accelerate
class RouterLossTest(AccumulationCase):
    @parameterized.expand([(Trainer, None), (Trainer, "eager"), (PassesTheCountOn, None)])
    def test_router_loss_counts_once(self, trainer_class, backend):
        # It depends on which rows share a batch, so all batches are alike.
        rows = make_rows()[::4] * 4
        self.assert_accumulates(make_mixtral(), rows, trainer_class=trainer_class, torch_compile_backend=backend)

    def test_batches_that_differ_come_close(self):
        model, rows = make_mixtral(), make_rows()[:14]
        self.assertAlmostEqual(one_step(model, rows, 4, 4)[0] / whole_batch(model, rows)[0], 1, delta=0.01)
