import os
import sys
import unittest
from functools import partial
from unittest.mock import patch

import torch
from accelerate import debug_launcher
from accelerate.data_loader import DataLoaderDispatcher
from accelerate.state import AcceleratorState
from torch.utils.data import DataLoader

from tests.trainer.resume_helper import (
    Rows,
    StatefulStream,
    assert_resumes,
    checkpoint,
    train,
    warnings_logged,
)
from transformers import Trainer
from transformers.testing_utils import TestCasePlus, require_torch
from transformers.trainer_resume.adapters.accelerate_self_test import find_problem


class OnlyReads(Trainer):
    """Takes no backward pass, which torch may refuse in a forked process."""

    def training_step(self, model, inputs, *args):
        with torch.no_grad():
            return model(**inputs)["loss"]


def resume_from_a_dispatcher(folder):
    torch.set_num_threads(1)
    os.environ.update(dict.fromkeys(["RANK", "LOCAL_RANK"], str(torch.distributed.get_rank())))
    AcceleratorState._reset_state(reset_partial_state=True)
    find_problem.cache_clear()
    args = {"accelerator_config": {"dispatch_batches": True}, "trainer_class": OnlyReads, "max_steps": 6}
    # An odd number of rows, so that the last batch is filled up from the first.
    for kind in (Rows, StatefulStream):
        run = assert_resumes(f"{folder}/{kind.__name__}", partial(kind, 21, noisy=True), [2, 4], **args)
        assert run.trainer.accelerator.num_processes == 2


@require_torch
class DispatchedResumeTest(TestCasePlus):
    @unittest.skipUnless(sys.platform == "linux", "forks its processes")
    def test_first_process_reads_for_both(self):
        debug_launcher(resume_from_a_dispatcher, (self.get_auto_remove_tmp_dir(),))

    def test_release_of_accelerate_that_reads_otherwise_is_left_alone(self):
        def needs_a_real_loader(loader, iterate=DataLoaderDispatcher.__iter__):
            assert isinstance(loader.base_dataloader, DataLoader)
            return iterate(loader)

        folder = self.get_auto_remove_tmp_dir()
        self.addCleanup(find_problem.cache_clear)
        find_problem.cache_clear()
        with patch.object(DataLoaderDispatcher, "__iter__", needs_a_real_loader):
            unbroken = train(folder, StatefulStream(), max_steps=6)
            with warnings_logged() as said:
                resumed = train(folder, StatefulStream(), resume=checkpoint(folder, 3), max_steps=6)
        self.assertEqual((resumed.rows, resumed.weights), (list(range(9, 18)), unbroken.weights))
        self.assertIn("accelerate", "".join(said))
