"""Gives the first step after a resume the rate of the new schedule, where the checkpoint brings that of the old one."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

from torch.optim.lr_scheduler import LambdaLR


def _are_close(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(math.isclose(a, b, rel_tol=1e-6) for a, b in zip(first, second))


def is_off_its_curve(scheduler: Any, groups: Sequence[dict[str, Any]], first_rates: Sequence[float] = ()) -> bool:
    """
    A `LambdaLR`'s function is not saved, so only its value at the checkpoint's step can show that it is new.
    `first_rates` are the base rates that the run began with, by default those in the optimizer's `groups`.
    """
    if type(scheduler) is not LambdaLR:
        return False
    factors = [function(scheduler.last_epoch) for function in scheduler.lr_lambdas]
    # A callback may have set the present rates, or the base rates, since the scheduler's last step.
    bases = (scheduler.base_lrs, first_rates or [group.get("initial_lr", 0) for group in groups])
    curves = [[base * factor for base, factor in zip(each, factors)] for each in bases]
    rates = (scheduler.get_last_lr(), [group["lr"] for group in groups])
    return not any(_are_close(curve, each) for curve in curves for each in rates)


def step_to(scheduler: Any, step: int) -> None:
    """Has `scheduler` set the rates that follow `step` steps."""
    first = max(getattr(scheduler, "last_epoch", 0), 0)
    if type(scheduler) is LambdaLR:
        # Its rate does not depend on the one before, so one step is enough.
        scheduler.last_epoch = first = step - 1
        scheduler._step_count = step
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=r".*`optimizer\.step\(\)`")
        for _ in range(first, step):
            scheduler.step()
