"""Stops processes that were launched together, but would each train a model of their own."""

import os

import torch

from .training_args import ParallelMode, TrainingArguments


def refuse_lone_processes(args: TrainingArguments, model: torch.nn.Module) -> None:
    """Raises on a CPU or a Mac, where accelerate connects the processes of a launcher only under `use_cpu`."""
    launched = os.environ.get("WORLD_SIZE", "")
    if not launched.isdecimal() or int(launched) < 2 or args.device.type not in ("cpu", "mps"):
        return
    if args.parallel_mode not in (ParallelMode.NOT_PARALLEL, ParallelMode.NOT_DISTRIBUTED):
        return
    # The script has connected them itself if it has wrapped or sharded the model.
    is_wrapped = any(isinstance(each, torch.nn.parallel.DistributedDataParallel) for each in model.modules())
    if not is_wrapped and not any(hasattr(weight, "device_mesh") for weight in model.parameters()):
        raise ValueError(
            f"{launched} processes were launched (`WORLD_SIZE`), but on {args.device.type} each would train alone, on "
            "all of the data. Pass `use_cpu=True` (`--use_cpu`) to train together on the CPU, or launch one process. "
            "For runs that are meant to be separate, unset `WORLD_SIZE`."
        )
