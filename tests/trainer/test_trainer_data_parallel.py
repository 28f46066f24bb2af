import torch
from parameterized import parameterized

from transformers import Trainer, TrainingArguments
from transformers.testing_utils import TestCasePlus, require_torch, require_torch_multi_gpu


class NotesItsPrecision(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.dtypes = torch.nn.Linear(1, 1), set()

    def forward(self, x, labels):
        self.dtypes.add((y := self.layer(x)).dtype)
        return {"loss": y.mean(), "logits": y}


@require_torch
class DataParallelPrecisionTest(TestCasePlus):
    def check(self, dtype, use_cpu):
        args = TrainingArguments(self.get_auto_remove_tmp_dir(), bf16=dtype == torch.bfloat16, use_cpu=use_cpu)
        rows = [{"x": [1.0], "labels": 0}] * 16
        trainer = Trainer(NotesItsPrecision(), args, train_dataset=rows)
        if use_cpu:
            args._n_gpu = 2
        trainer.train()
        self.assertEqual(trainer.predict(rows).predictions.dtype, "float32")
        self.assertEqual(trainer.model.dtypes, {dtype})

    @parameterized.expand([(torch.bfloat16,), (torch.float32,)])
    def test_the_precision_is_the_one_asked_for(self, dtype):
        self.check(dtype, use_cpu=True)

    @require_torch_multi_gpu
    def test_each_gpu_computes_in_bfloat16(self):
        self.check(torch.bfloat16, use_cpu=False)
