import os
import subprocess
import sys
import unittest

import pytest
from parameterized import parameterized

from tests.pretraining import killed_runs_helper
from transformers.testing_utils import TestCasePlus, require_torch, slow


@require_torch
@unittest.skipUnless(hasattr(os, "fork"), "needs fork")
class KilledRunsTest(TestCasePlus):
    def count_survived(self, *arguments):
        folder = self.get_auto_remove_tmp_dir()
        environment = self.get_env() | {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "HF_HOME": folder}
        environment["PYTHONPATH"] += os.pathsep + self.repo_root_dir_str
        command = [sys.executable, killed_runs_helper.__file__, *map(str, arguments)]
        result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        self.assertEqual(result.returncode, 0, result.stderr[-3000:])
        return int(result.stdout.splitlines()[-1])

    @parameterized.expand([("fresh", 1000), ("overwrite", 1000), ("going_back", 40)])
    @slow
    def test_a_kill_or_a_full_disk_at_every_seventeenth_file_operation(self, scenario, stop):
        self.assertGreater(self.count_survived(scenario, 2, stop, 17), 2)

    @parameterized.expand(list(killed_runs_helper.SCENARIOS))
    @slow
    @pytest.mark.sweep
    def test_a_kill_or_a_full_disk_at_every_file_operation(self, scenario):
        self.assertGreater(self.count_survived(scenario, 0, 1000, 1), 60)
