"""Connects the processes, also after torchrun has restarted them."""

import os
import time
from datetime import timedelta
from uuid import uuid4

from torch import distributed

from ...training_args import TrainingArguments
from ..settings.defaults import DEFAULT_OUTPUT_DIR
from ..settings.flags import Flags
from ..settings.hardware import for_this_machine


# What sets up the processes, which has to be done before they can agree on anything else.
_LAUNCH_FLAGS = ("use_cpu", "ddp_backend", "ddp_timeout", "deepspeed", "accelerator_config")
_PATIENCE = timedelta(minutes=30)
_servers: list["distributed.Store"] = []


def _use_fresh_store() -> None:
    """
    torchrun's store outlives a restart, and a process that is early reads there the address of one that is dead. So
    the first process opens a store for this attempt alone, and tells each of the others in answer to a new ticket.
    `TORCH_DISABLE_SHARE_RDZV_TCP_STORE` would do the same, but torchrun reads it before any of this code runs.
    """
    env = os.environ
    if env.get("TORCHELASTIC_USE_AGENT_STORE") != "True" or distributed.is_initialized():
        return
    host, rank, size = env["MASTER_ADDR"], int(env["RANK"]), int(env["WORLD_SIZE"])
    old = distributed.PrefixStore("pretrain", distributed.TCPStore(host, int(env["MASTER_PORT"]), timeout=_PATIENCE))
    ticket = uuid4().hex
    if rank:
        old.set(f"ticket/{rank}", ticket)
        port, attempt = old.get(f"answer/{ticket}").decode().split()
        old.add(f"answered/{attempt}", 1)
    else:
        server = distributed.TCPStore(host, 0, is_master=True, wait_for_workers=False, multi_tenant=True)
        _servers.append(server)
        port, deadline = str(server.port), time.monotonic() + _PATIENCE.total_seconds()
        while old.add(f"answered/{ticket}", 0) < size - 1:
            if time.monotonic() > deadline:
                raise TimeoutError(f"Not all {size} processes have started. Check each node's log.")
            for other in range(1, size):
                old.set(f"answer/{old.get(f'ticket/{other}').decode()}", f"{port} {ticket}")
            time.sleep(0.02)
    env.update(MASTER_PORT=port, TORCHELASTIC_USE_AGENT_STORE="False")


def launch_processes(flags: Flags) -> TrainingArguments:
    """Connects this process to the others, if there are any. Only its place among them is to be read from the result."""
    _use_fresh_store()
    flags = for_this_machine(flags)
    return TrainingArguments(DEFAULT_OUTPUT_DIR, **{name: flags[name] for name in _LAUNCH_FLAGS if name in flags})


def disconnect_processes() -> None:
    if distributed.is_available() and distributed.is_initialized():
        distributed.destroy_process_group()
