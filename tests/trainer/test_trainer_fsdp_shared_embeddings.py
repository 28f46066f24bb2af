import torch

from tests.trainer import fsdp_helper
from tests.trainer.ranks_helper import on_ranks
from transformers.testing_utils import TestCasePlus, require_torch
from transformers.utils import is_accelerate_available


def train_and_evaluate_each(folder, layout):
    # Earlier releases shard no model without its optimizer.
    eval_layout = layout if is_accelerate_available("1.16.0") else None
    return {
        kind: (
            fsdp_helper.train(f"{folder}/{kind}", kind, layout, args={"save_strategy": "no"}),
            fsdp_helper.make_trainer(folder, kind, eval_layout).predict(fsdp_helper.ROWS).predictions[0],
        )
        for kind in fsdp_helper.CONFIGS
    }


@require_torch
class FSDPSharedEmbeddingsTest(TestCasePlus):
    def test_two_ranks_match_one_process(self):
        folder = self.get_auto_remove_tmp_dir()
        sharded = on_ranks(2, train_and_evaluate_each, folder, "FULL_STATE_DICT")[0]
        torch.testing.assert_close(sharded, train_and_evaluate_each(folder, None), rtol=0, atol=1e-4)
