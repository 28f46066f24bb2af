"""Makes all processes save a just-in-time checkpoint at one step, whichever of them got the signal."""

from typing import Any

import torch

from ...training_args import ParallelMode


def _is_distributed(args: Any) -> bool:
    return getattr(args, "parallel_mode", None) == ParallelMode.DISTRIBUTED and args.world_size > 1


def is_due(manager: Any, args: Any, is_between_steps: bool) -> bool:
    """Whether to save now. Several processes ask each other once a step, so they wait for that step's end."""
    if not _is_distributed(args):
        return manager.is_checkpoint_requested
    if not is_between_steps:
        return False
    requests = torch.tensor(float(manager.is_checkpoint_requested), device=args.device)
    torch.distributed.all_reduce(requests)
    return bool(requests.item())


def wait_for_others(args: Any) -> None:
    """All processes write the mark of an unfinished save, and none may remove it while another still saves."""
    if _is_distributed(args):
        torch.distributed.barrier()
