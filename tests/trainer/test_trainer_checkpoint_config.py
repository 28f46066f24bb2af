import json
from pathlib import Path

from tests.trainer.weights_helper import WeightsCase, assert_same, tiny, warnings_said
from transformers import DeepseekV4Config
from transformers.testing_utils import require_torch


@require_torch
class CheckpointConfigTest(WeightsCase):
    def test_only_its_version_is_read(self):
        checkpoint, unbroken = self.trained(tiny("llama"))
        config = DeepseekV4Config().to_dict() | {"transformers_version": "5.0.1"}
        Path(checkpoint, "config.json").write_text(json.dumps(config), encoding="utf-8")
        with warnings_said() as said:
            assert_same(self.resumed(tiny("llama", seed=1), checkpoint)[2], unbroken[2])
        self.assertIn("5.0.1", "".join(said))
