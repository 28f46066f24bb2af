"""A full disk, a kill, a narrow console, a second drive and a disk without locks."""

import errno
import io
import ntpath
import os
import signal
import subprocess
import sys
import time
import unittest
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import psutil
from filelock import SoftFileLease
from parameterized import parameterized

from tests.pretraining.pretrain_helper import FLAGS, WIDE, PretrainCase, make_texts, weights, write_corpus
from transformers import Trainer
from transformers.pretraining.command_line import brief_errors
from transformers.pretraining.folder.run_folder import RunFolder
from transformers.testing_utils import require_torch


KILLED = """
import os, signal, time, psutil, transformers
main = psutil.Process()

def die():
    time.sleep(1)
    with open("workers", "a") as file:
        file.write("".join(f"{child.pid} " for child in main.children(recursive=True)))
    main.kill()
    time.sleep(100)

class Dies(transformers.TrainerCallback):
    def on_step_end(self, *args, **kwargs):
        die()

transformers.pretrain(**%r, callbacks=[Dies()], transform=%s)
"""


@contextmanager
def files_of_at_most(size):
    import resource

    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


@require_torch
@unittest.skipIf(os.name == "nt", "needs limits on files, `fork` and `flock`")
class EndingsTest(PretrainCase):
    @parameterized.expand([("safetensors", "_save"), ("torch", "_save_optimizer_and_scheduler")])
    def test_a_full_disk_names_the_checkpoint_from_which_the_same_command_goes_on(self, _, method):
        self.train(**WIDE, output_dir="unbroken")
        save = getattr(Trainer, method)

        def fills(trainer, *args, **kwargs):
            if trainer.state.global_step == 6:
                limit.__enter__()
            save(trainer, *args, **kwargs)

        limit = files_of_at_most(30_000)
        try:
            with patch.object(Trainer, method, fills), self.assertRaises(SystemExit) as ended, brief_errors():
                self.train(**WIDE)
        finally:
            limit.__exit__(None, None, None)
        self.assertEqual(ended.exception.__cause__.errno, errno.EFBIG)
        self.assertIn("checkpoint-4", ended.exception.code)
        self.train(**WIDE)
        self.assertEqual(
            (self.steps, weights("out"), Path("out/_earlier").exists()), ([5, 6], weights("unbroken"), False)
        )

    @parameterized.expand(
        [
            ({"dataloader_num_workers": 2, "max_seq_length": 512, "per_device_train_batch_size": 16}, None),
            ({"preprocessing_num_workers": 2}, "lambda text: die()"),
        ]
    )
    def test_no_worker_outlives_a_killed_run(self, flags, transform):
        write_corpus(count=2000)
        program = KILLED % (FLAGS | flags | {"cache_dir": "cache"}, transform)
        with open("log", "wb") as log:
            run = subprocess.run([sys.executable, "-c", program], env=self.get_env(), stdout=log, stderr=log)
        self.assertEqual(run.returncode, -signal.SIGKILL, Path("log").read_text("utf-8"))
        workers, deadline = [int(pid) for pid in Path("workers").read_text("utf-8").split()], time.monotonic() + 30
        while (left := list(filter(is_running, workers))) and time.monotonic() < deadline:
            time.sleep(0.1)
        for pid in left:
            os.kill(pid, signal.SIGKILL)
        self.assertEqual((len(workers) > 1, left), (True, []))

    def test_a_console_that_lacks_the_corpuss_letters(self):
        Path("ő.txt").write_text("\n".join(make_texts()).replace("a", "ű"), encoding="utf-8")
        console = io.TextIOWrapper(io.BytesIO(), encoding="cp1252", write_through=True)
        with patch("transformers.pretraining.console.sys", stdout=console), patch("sys.stdout", console):
            with patch("builtins.print", lambda *words, **_: console.write(" ".join(map(str, words)))):
                run = self.train(train_file=["ő.txt", "corpus.txt"], output_dir="ő")
        self.assertIn("eval_ő_loss", run.metrics)
        self.assertIn(rb"\u0171", console.buffer.getvalue())
        self.assertEqual(console.errors, "strict")

    def test_a_corpus_on_another_drive_than_the_run(self):
        relpath = os.path.relpath

        def as_on_windows(path, start=os.curdir):
            drives = ["D:\\" if "disk" in Path(each).resolve().parts else "C:\\" for each in (path, start)]
            return ntpath.relpath(*drives) and relpath(path, start)

        self.train(output_dir="unbroken")
        with patch("os.path.relpath", as_on_windows):
            self.train(output_dir="disk/out", kill_at=4)
            self.call(resume_from_checkpoint="disk/out/checkpoint-2", output_dir="branch", kill_at=4)
            for folder in ("branch", "disk/out"):
                self.assertEqual(weights(self.call(resume_from_checkpoint=folder).output_dir), weights("unbroken"))

    @parameterized.expand([errno.ENOSYS, errno.ENOLCK])
    def test_without_flock_a_dead_nodes_run_goes_on_and_a_living_one_is_left_alone(self, number):
        self.train(kill_at=4)
        self.enterContext(patch("transformers.pretraining.folder.lock.LEASE_SECONDS", 2.0))
        refusal = OSError(number, os.strerror(number))
        self.enterContext(patch("transformers.pretraining.folder.lock.FileLock.acquire", side_effect=refusal))
        with SoftFileLease("out/_run/lease", lease_duration=2.0, heartbeat_interval=0.1):
            self.assertFalse(RunFolder(Path("out")).lock())
        if (child := os.fork()) == 0:
            with patch("socket.gethostname", lambda: "another-node"):
                os._exit(not (folder := RunFolder(Path("out"))).lock() or not folder.is_locked)
        self.assertEqual((os.waitpid(child, 0)[1], b"another-node" in Path("out/_run/lease").read_bytes()), (0, True))
        self.assertEqual((Path(self.train().output_dir).name, self.steps), ("out", [3, 4, 5, 6]))
