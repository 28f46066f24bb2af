import os
from copy import deepcopy

import torch

from transformers import BertConfig, BertForMaskedLM, Trainer, TrainerCallback, TrainingArguments
from transformers.testing_utils import TestCasePlus, require_torch


@require_torch
class TrainerLastWeightsTest(TestCasePlus):
    def test_they_outlive_a_best_checkpoint_that_does_not_fit(self):
        model, other = (BertForMaskedLM(BertConfig(vocab_size=n, hidden_size=12, num_hidden_layers=1)) for n in (8, 9))
        last = {}

        class SpoilsTheBest(TrainerCallback):
            def on_step_end(self, args, state, control, **kwargs):
                if state.global_step == 2:
                    other.save_pretrained(state.best_model_checkpoint)
                    last.update(deepcopy(model.state_dict()))

        folder = self.get_auto_remove_tmp_dir()
        # The metric never improves, so only the first step is saved.
        best = {"load_best_model_at_end": True, "metric_for_best_model": "score", "save_strategy": "best"}
        args = TrainingArguments(folder, max_steps=2, eval_strategy="steps", eval_steps=1, use_cpu=True, **best)
        rows = [{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}] * 16
        trainer = Trainer(model, args, train_dataset=rows, eval_dataset=rows, compute_metrics=lambda _: {"score": 1})
        trainer.add_callback(SpoilsTheBest())
        self.assertRaisesRegex(RuntimeError, "word_embeddings", trainer.train)

        self.assertEqual(sorted(os.listdir(folder)), ["checkpoint-1", "last-weights"])
        for kept in (model, BertForMaskedLM.from_pretrained(os.path.join(folder, "last-weights"))):
            torch.testing.assert_close(kept.state_dict(), last, rtol=0, atol=0)
