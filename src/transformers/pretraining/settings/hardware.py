"""The defaults that follow from the machine. They are chosen anew at each start, and never recorded."""

import os
import sys
from collections.abc import Collection
from copy import deepcopy

import psutil
import torch

from ...utils import is_torch_tf32_available, is_torch_xla_available
from ..console import say, warn
from ..objectives.catalog import OBJECTIVES
from .flags import Flags, without


_MOST_WORKERS = 4
# What a machine without GPUs, which only prepares the text, might refuse.
_DEVICE_FLAGS = (
    "bf16 fp16 tf32 bf16_full_eval fp16_full_eval fsdp fsdp_config deepspeed ddp_backend parallelism_config"
).split()


def hardware_defaults(flags: Flags) -> Flags:
    has_accelerator = torch.accelerator.is_available() or is_torch_xla_available()
    # Processes cannot share a Mac's GPU, so they train together on its CPU.
    has_accelerator &= not (torch.backends.mps.is_available() and int(os.environ.get("WORLD_SIZE", 1)) > 1)
    has_cuda = torch.cuda.is_available() and not flags.get("use_cpu")
    has_bf16 = has_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
    return {
        # Without this, accelerate would let each of torchrun's processes train alone, all into the same folder.
        "use_cpu": "LOCAL_RANK" in os.environ and not has_accelerator,
        "fast_training": bool(flags.get("use_cpu"))
        or not has_accelerator
        or (has_cuda and not flags.get("deepspeed")),
        "dataloader_pin_memory": has_cuda,
        "bf16": has_bf16 and not flags.get("fp16"),
        "tf32": (has_cuda and is_torch_tf32_available()) or None,
    }


def default_workers(values: Flags, objects: Collection[str]) -> int:
    """A GPU's batches are made ahead in other processes, where that changes no row and runs no code of the user's."""
    is_own = {"transform", "objective", "train_dataset"} & set(objects) or values.get("transform")
    if not torch.cuda.is_available() or values["use_cpu"] or values["data_order"] != "portable":
        return 0
    # Only there is it safe to fork them.
    if is_own or values["objective"] not in OBJECTIVES or sys.platform != "linux":
        return 0
    cores = len(psutil.Process().cpu_affinity()) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(min(cores - 1, _MOST_WORKERS), 0)


def for_this_machine(flags: Flags) -> Flags:
    # `TrainingArguments` changes the dicts that it is given.
    flags = deepcopy(flags)
    if flags.get("prepare_only"):
        flags = without(flags, _DEVICE_FLAGS) | {"use_cpu": True}
    flags = hardware_defaults(flags) | flags
    if flags["tf32"] is not None and is_torch_tf32_available():
        # `TrainingArguments` sets only torch's newer switch. Reading the older one, as the compiler does, would then raise.
        torch.set_float32_matmul_precision("high" if flags["tf32"] else "highest")
    return flags


def for_processes(values: Flags, processes: int, share_a_disk: bool) -> Flags:
    if values.get("fsdp") and processes == 1:
        say("There is one process, so --fsdp has nothing to shard. To use several, start them with torchrun.")
        values = values | {"fsdp": None, "fsdp_config": None}
    if not share_a_disk:
        say("The nodes share no disk, so each keeps a copy of the run.")
    if values.get("save_on_each_node", not share_a_disk) == share_a_disk:
        warn(
            f"--save_on_each_node is not followed, since the processes write to {'one disk' if share_a_disk else 'several'}."
        )
    # A run always saves on a signal, and in its own way.
    return values | {"save_on_each_node": not share_a_disk, "enable_jit_checkpoint": False}
