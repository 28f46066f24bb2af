"""What someone sees who trains on the CPU unawares: the device line, the warning and the bars together."""

import os
import subprocess
import sys
from functools import partial
from io import StringIO
from unittest.mock import patch

from tqdm.auto import tqdm

from tests.trainer.device_test_trainer import logged_by, tiny_trainer
from tests.trainer.test_trainer_unused_gpu import PretendedGpuTestCase
from transformers.testing_utils import require_torch_gpu


class DeviceStoryTest(PretendedGpuTestCase):
    def test_training_on_the_cpu_unawares(self):
        self.machine(cuda=None)
        trainer = tiny_trainer(self.get_auto_remove_tmp_dir(), eval_strategy="epoch", disable_tqdm=False)
        # pytest's live logging puts its own `sys.stderr` back at each record, so the bars get a file.
        with patch("transformers.trainer_callback.tqdm", partial(tqdm, file=(bars := StringIO()))):
            records = logged_by("transformers", lambda: [trainer.train(), trainer.train()])
        self.assertRegex(bars.getvalue(), "(?s)Training: .*Evaluating: ")
        self.assertEqual([level for level, _ in records], ["INFO", "WARNING", "INFO"])
        self.assertIn("Training on cpu", records[0][1])
        self.assertRegex(
            records[1][1], r"(?s)2 GPUs \(Some GPU\).*CPU-only build\. Install a CUDA build.*use_cpu=True"
        )

    @require_torch_gpu
    def test_gpu_hidden_by_cuda_visible_devices(self):
        code = "import sys; from tests.trainer.device_test_trainer import *; tiny_trainer(sys.argv[1]).train()"
        command = [sys.executable, "-c", code, self.get_auto_remove_tmp_dir()]
        env = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "TRANSFORMERS_VERBOSITY": "warning"}
        result = subprocess.run(command, env=env, cwd=self.repo_root_dir, capture_output=True, text=True)
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertIn("Training on cpu", result.stderr)
        self.assertIn("CUDA_VISIBLE_DEVICES='' hides every GPU", result.stderr)
