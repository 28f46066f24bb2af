"""A loss or a weight that is not finite on one rank stops them all."""

import os
from pathlib import Path

import torch

from tests.trainer.ranks_helper import on_ranks
from tests.trainer.test_trainer_non_finite_loss import Faulty, RuinWeights, guarded_trainer
from transformers import NonFiniteLossError
from transformers.testing_utils import TestCasePlus


def run_rank(output_dir):
    """Only rank 1 has a fault, and nothing carries it to rank 0."""
    rank = os.environ["RANK"]
    faults = {
        "loss": (Faulty([5] if rank == "1" else [], bad_gradient=False),),
        "weights": (Faulty(), RuinWeights(6 if rank == "1" else 0)),
    }
    for name, fault in faults.items():
        try:
            guarded_trainer(f"{output_dir}/{name}", *fault, guard={"check_steps": 50}).train()
        except NonFiniteLossError as error:
            Path(output_dir, f"{name}-{rank}.txt").write_text(str(error), encoding="utf-8")
    torch.distributed.destroy_process_group()


class NonFiniteRanksTest(TestCasePlus):
    def test_all_ranks_stop_together(self):
        output_dir = self.get_auto_remove_tmp_dir()
        on_ranks(2, run_rank, output_dir)
        for name, message in [("loss", "loss was not finite at step 5"), ("weights", "not finite after step 6")]:
            self.assertEqual(os.listdir(Path(output_dir, name)), ["checkpoint-3"])
            for rank in range(2):
                self.assertRegex(
                    Path(output_dir, f"{name}-{rank}.txt").read_text(encoding="utf-8"), f"{message}.*checkpoint-3"
                )
