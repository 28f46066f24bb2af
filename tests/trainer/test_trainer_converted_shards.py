import os

import torch

from transformers import MixtralConfig, MixtralForCausalLM, Trainer, TrainingArguments
from transformers.testing_utils import TestCasePlus, require_torch
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME


@require_torch
class TrainerConvertedShardsTest(TestCasePlus):
    def test_experts_that_lie_in_several_shards_are_restored(self):
        config = MixtralConfig(vocab_size=8, hidden_size=64, intermediate_size=8, num_hidden_layers=1)
        saved, resumed, best = (MixtralForCausalLM(config) for _ in range(3))
        args = TrainingArguments(self.get_auto_remove_tmp_dir(), use_cpu=True)
        saved.save_pretrained(args.output_dir, max_shard_size="8KB")
        self.assertIn(SAFE_WEIGHTS_INDEX_NAME, os.listdir(args.output_dir))

        Trainer(resumed, args)._load_from_checkpoint(args.output_dir)
        torch.testing.assert_close(resumed.state_dict(), saved.state_dict(), rtol=0, atol=0)

        trainer = Trainer(best, args)
        trainer.state.best_model_checkpoint = args.output_dir
        trainer._load_best_model()
        torch.testing.assert_close(best.state_dict(), saved.state_dict(), rtol=0, atol=0)
