"""Tells the user what `Trainer` is about to train on."""

from logging import INFO, WARNING
from typing import TYPE_CHECKING

import torch

from .utils import logging


if TYPE_CHECKING:
    from accelerate import Accelerator

    from .training_args import TrainingArguments


logger = logging.get_logger(__name__)

_DTYPE_NAMES = {torch.float64: "fp64", torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


def _count(number: int, singular: str, plural: str) -> str:
    return f"{number} {singular if number == 1 else plural}"


def _name_device(device: torch.device) -> str:
    if device.type == "cpu":
        return f"cpu ({_count(torch.get_num_threads(), 'thread', 'threads')})"
    try:
        return f"{device} ({getattr(torch, device.type).get_device_name(device)})"
    except Exception:  # Not every backend has names, and a label is not worth a run.
        return str(device)


def _name_devices(args: "TrainingArguments", model: torch.nn.Module) -> str:
    if getattr(model, "hf_device_map", None):
        devices = dict.fromkeys(weight.device for weight in model.parameters() if weight.device.type != "meta")
        return " and ".join(map(_name_device, devices or [args.device]))
    if args.n_gpu > 1:
        return f"{_name_device(args.device)} and {_count(args.n_gpu - 1, 'more GPU', 'more GPUs')} with DataParallel"
    return _name_device(args.device)


def _name_precision(accelerator: "Accelerator", model: torch.nn.Module) -> str:
    # Asking is not enough: accelerate leaves out fp16 on a CPU. DeepSpeed does its own casting.
    if accelerator.mixed_precision != "no" and (accelerator.native_amp or accelerator.distributed_type == "DEEPSPEED"):
        return f"{accelerator.mixed_precision} mixed precision"
    dtypes = {weight.dtype for weight in model.parameters()}
    return " and ".join(name for dtype, name in _DTYPE_NAMES.items() if dtype in dtypes) or "fp32"


def log_training_device(args: "TrainingArguments", accelerator: "Accelerator", model: torch.nn.Module) -> None:
    """Logs one line, on each node that logs, with the device, the precision and the number of processes."""
    if not args.should_log or not logger.isEnabledFor(WARNING):
        return
    line = (
        f"Training on {_name_devices(args, model)} in {_name_precision(accelerator, model)}, "
        f"with {_count(args.world_size, 'process', 'processes')}."
    )
    # The default verbosity hides `logger.info`, and this is no warning: hand the record straight to the handlers.
    logger.handle(logger.makeRecord(logger.name, INFO, __file__, 0, line, (), None))
