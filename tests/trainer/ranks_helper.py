"""Runs a function on several gloo ranks. They are forked from one server, so torch is imported only once."""

import multiprocessing
import os
import pickle
import socket
import tempfile
import time
from pathlib import Path


# A module that is not there is passed over.
_PRELOADED = [
    *(f"torch.{name}" for name in ("_dynamo", "distributed.checkpoint", "distributed.fsdp")),
    *(f"transformers.{name}" for name in ("trainer", "models.t5.modeling_t5", "pretraining.run", "testing_utils")),
]


def _run_rank(function, args, environment, answer):
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)
    import torch

    torch.set_num_threads(1)
    Path(answer).write_bytes(pickle.dumps(function(*args)))


def start_ranks(count, function, args, folder, per_node=None, on_gpu=False):
    """Starts `function(*args)` as torchrun would. Each rank's result goes to a file in `folder`."""
    context = multiprocessing.get_context("spawn" if on_gpu else "forkserver")
    context.set_forkserver_preload(_PRELOADED)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1], "WORLD_SIZE": count}
    ranks, per_node = [], 1 if on_gpu else per_node or count
    for rank in range(count):
        own = (
            {**shared, "RANK": rank, "LOCAL_RANK": rank % per_node, "LOCAL_WORLD_SIZE": per_node} if count > 1 else {}
        )
        # NCCL lets ranks share a GPU only if they pose as different hosts.
        own |= {"NCCL_HOSTID": rank, "NCCL_SOCKET_IFNAME": "lo"} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""}
        own |= {"OMP_NUM_THREADS": 1}
        environment = {**os.environ, **{name: str(value) for name, value in own.items()}}
        ranks.append(context.Process(target=_run_rank, args=(function, args, environment, f"{folder}/{rank}")))
        ranks[-1].start()
    return ranks


def on_ranks(count, function, *args, status=0, per_node=None, on_gpu=False):
    """Each rank's result of `function(*args)`. All must exit with `status`."""
    with tempfile.TemporaryDirectory() as folder:
        ranks, deadline = start_ranks(count, function, args, folder, per_node, on_gpu), time.monotonic() + 600
        while any(rank.is_alive() for rank in ranks) and time.monotonic() < deadline:
            if any(rank.exitcode not in (None, status) for rank in ranks):
                deadline = min(deadline, time.monotonic() + 2)
            time.sleep(0.02)
        statuses = [rank.exitcode for rank in ranks]
        for rank in ranks:
            rank.kill()
        assert statuses == [status] * count, statuses
        return [pickle.loads(file.read_bytes()) for file in sorted(Path(folder).iterdir())]
