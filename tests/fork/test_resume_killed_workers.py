"""A stream's workers send its state with each batch, which must not keep them alive after a kill."""

import multiprocessing
import os
import signal
import time
from pathlib import Path

import psutil
import pytest

from tests.trainer.ranks_helper import on_ranks
from tests.trainer.resume_helper import WORKERS, StatefulStream, train
from transformers import TrainerCallback


class HasLargeState(StatefulStream):
    def state_dict(self):
        return super().state_dict() | {"buffer": os.urandom(2**20)}


def train_until_killed(folder):
    class Kills(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            Path(folder, "workers").write_text(" ".join(str(each.pid) for each in multiprocessing.active_children()))
            os.kill(os.getpid(), signal.SIGKILL)

    train(folder, HasLargeState(99), callbacks=[Kills()], max_steps=9, **WORKERS)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
def test_no_worker_outlives_a_killed_run(tmp_path):
    on_ranks(1, train_until_killed, tmp_path, status=-signal.SIGKILL)
    workers = [int(pid) for pid in (tmp_path / "workers").read_text().split()]
    # torch's workers look for their parent every five seconds.
    deadline = time.monotonic() + 60
    while (left := [pid for pid in workers if not has_ended(pid)]) and time.monotonic() < deadline:
        time.sleep(0.1)
    for pid in left:
        os.kill(pid, signal.SIGKILL)
    assert workers and not left
