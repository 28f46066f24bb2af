import json
from pathlib import Path

import torch

from transformers import BertConfig, BertModel, DeepseekV4Config, Trainer, TrainingArguments
from transformers.testing_utils import CaptureLogger, TestCasePlus, require_torch
from transformers.utils import logging


@require_torch
class TrainerCheckpointConfigTest(TestCasePlus):
    def test_only_its_version_is_read(self):
        saved, resumed = (BertModel(BertConfig(vocab_size=8, hidden_size=12, num_hidden_layers=1)) for _ in range(2))
        folder = self.get_auto_remove_tmp_dir()
        saved.save_pretrained(folder)
        config = DeepseekV4Config().to_dict() | {"transformers_version": "5.0.1"}
        Path(folder, "config.json").write_text(json.dumps(config), encoding="utf-8")
        with CaptureLogger(logging.get_logger("transformers.trainer")) as log:
            Trainer(resumed, TrainingArguments(folder, use_cpu=True))._load_from_checkpoint(folder)
        torch.testing.assert_close(resumed.state_dict(), saved.state_dict(), rtol=0, atol=0)
        self.assertIn("5.0.1", log.out)
