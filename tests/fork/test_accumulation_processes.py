"""Two processes that accumulate give the step of one batch."""

from tests.trainer.accumulation_helper import (
    AccumulationCase,
    cross_entropy,
    make_model,
    make_rows,
    one_step,
    whole_batch,
)
from tests.trainer.ranks_helper import on_ranks
from tests.trainer.test_trainer_router_loss import make_mixtral
from tests.trainer.test_trainer_step_loss import OwnLoss
from transformers import Trainer


class DiffersByProcess(OwnLoss):
    """Only one process goes through `Trainer.compute_loss`."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        if self.args.process_index == 0:
            return Trainer.compute_loss(self, model, inputs, return_outputs, num_items_in_batch)
        outputs = model(**inputs)
        loss = 2 * cross_entropy(outputs["logits"], inputs["labels"], reduction="sum") / num_items_in_batch
        return (loss, outputs) if return_outputs else loss


FAMILIES = ["bert", "prophetnet", "bart_decoder", "t5", "llama", "ctc_mean", "ctc_sum"]
OWN_MODELS = ["shifted", "class_weights", "shortcut", "divides_by_item"]
GIVEN_THE_COUNT = [(name, Trainer) for name in FAMILIES + OWN_MODELS] + [("plain", DiffersByProcess)]
NOT_GIVEN_THE_COUNT = [
    ("no_kwargs_shifted", Trainer),
    ("no_kwargs_summed", Trainer),
    ("no_kwargs_shortcut", Trainer),
    ("plain", OwnLoss),
    ("no_kwargs_plain", OwnLoss),
]
CASES = GIVEN_THE_COUNT + NOT_GIVEN_THE_COUNT


def step_each_case():
    return [one_step(make_model(name), make_rows(name), 2, 4, each, ddp_backend="gloo") for name, each in CASES]


def step_with_routers():
    return one_step(make_mixtral(), make_rows()[-1:] * 16, 2, 4, ddp_backend="gloo")


class TwoProcessesTest(AccumulationCase):
    def test_router_loss_counts_once(self):
        expected = whole_batch(make_mixtral(), make_rows()[-1:] * 16)
        self.assert_same_step(on_ranks(2, step_with_routers)[0], expected)

    def test_each_case_equals_one_batch(self):
        results = on_ranks(2, step_each_case)[0]
        for (name, trainer_class), (loss, gradient, eval_loss) in zip(CASES, results, strict=True):
            with self.subTest(f"{name} under {trainer_class.__name__}"):
                # Evaluation weighs only the loss of a model that is given the count.
                actual = (loss, gradient, (name, trainer_class) in GIVEN_THE_COUNT and eval_loss)
                self.assert_same_step(actual, whole_batch(make_model(name), make_rows(name)))
