"""The command itself under torchrun: on two nodes, and with ranks that are killed or signalled from outside."""

import os
import random
import shlex
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
from parameterized import parameterized

from tests.pretraining.pretrain_helper import weights, write_corpus
from tests.pretraining.processes_helper import PORTABLE, ProcessesCase
from transformers.pretraining.settings.flags import spell
from transformers.testing_utils import slow


FLAGS = {"streaming": True, "optim": "adamw_rms", "max_steps": 150, "save_steps": 10, "save_total_limit": 2}
TWO = "--standalone --local_addr 127.0.0.1 --nproc_per_node 2"


def saved_step(folder):
    states = Path(folder).glob("checkpoint-*/checksums.json")
    return max((int(path.parent.name.partition("-")[2]) for path in states), default=0)


@slow
class TorchrunTest(ProcessesCase):
    def launch(self, options, folder=".", **flags):
        command = [sys.executable, "-m", "torch.distributed.run", *options.split()]
        command += ["-m", "transformers.cli.transformers", "pretrain", *shlex.split(spell(PORTABLE | FLAGS | flags))]
        agent = psutil.Popen(command, cwd=folder, env=self.get_env() | {"CUDA_VISIBLE_DEVICES": ""})
        self.addCleanup(self.send, agent, signal.SIGKILL)
        return agent

    def send(self, agent, number):
        """To every process of the job, as a scheduler does."""
        with suppress(psutil.NoSuchProcess):
            for process in [agent, *agent.children(recursive=True)]:
                process.send_signal(number)

    def await_step(self, agent, step, folder="out"):
        for _ in range(10_000):
            with suppress(FileNotFoundError):  # An old checkpoint may go while it is listed.
                if saved_step(folder) >= step:
                    return
            self.assertIsNone(agent.poll())
            time.sleep(0.01)
        self.fail(f"Step {step} was not saved.")

    @parameterized.expand([(False,), (True,)])
    def test_ranks_that_are_killed_at_random_moments(self, is_sharded):
        flags = {"fsdp": is_sharded, "dataloader_num_workers": 1}
        self.on(2, FLAGS | flags | {"output_dir": "whole"})
        agent, rng = self.launch(f"{TWO} --max_restarts 9", **flags), random.Random(is_sharded)
        for _ in range(2):
            self.await_step(agent, saved_step("out") + 10)
            time.sleep(rng.uniform(0, 0.3))
            ranks = agent.children()
            rng.choice(ranks).kill()
            self.assertEqual(psutil.wait_procs(ranks, 60)[1], [])
        self.assertEqual(agent.wait(200), 0)
        self.assertEqual((weights("out"), list(Path().glob("out-*"))), (weights("whole"), []))

    @parameterized.expand(["portable", "trainer"])
    def test_a_signal_to_every_process_and_worker(self, order):
        flags = {"dataloader_num_workers": 1, "data_order": order, "save_steps": 75}
        self.on(2, FLAGS | flags | {"output_dir": "whole"})
        self.await_step(agent := self.launch(TWO, **flags), 75)
        time.sleep(0.2)
        self.send(agent, signal.SIGTERM)
        self.assertNotEqual(agent.wait(60), 0)
        self.assertTrue(75 < saved_step("out") < 150)
        self.on(2, FLAGS | flags)
        self.assertEqual(weights("out"), weights("whole"))

    @parameterized.expand([((".", "."),), (("a", "b"),)])
    def test_two_nodes_of_which_one_loses_a_rank(self, folders):
        flags = {"fsdp": True, "max_steps": 40, "learning_rate": 0.005}
        self.on(1, FLAGS | flags | {"output_dir": "whole"})
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            options = f"--rdzv_backend c10d --rdzv_endpoint 127.0.0.1:{free.getsockname()[1]} --local_addr 127.0.0.1"
        for folder in folders:
            write_corpus(f"{folder}/corpus.txt")
        agents = [
            self.launch(f"{options} --nnodes 2 --nproc_per_node 2 --max_restarts 3", each, **flags) for each in folders
        ]
        self.await_step(agents[1], 10, os.path.join(folders[1], "out"))
        agents[1].children()[0].kill()
        self.assertEqual([agent.wait(200) for agent in agents], [0, 0])
        for folder in folders:
            self.assert_same_model(f"{folder}/out", "whole", 1e-3)
