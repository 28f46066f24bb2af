"""Lets the arguments of a resumed run win over the settings that its optimizer's state brings along."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim.lr_scheduler import LambdaLR


# Those that come from `TrainingArguments`. Some optimizers keep their state in the other keys of a group.
_SETTINGS = ("initial_lr", "weight_decay", "betas", "eps")


@contextmanager
def own_settings_kept(optimizer: Any, scheduler: Any) -> Iterator[None]:
    """Whatever state is loaded inside, the two keep their present settings, and the rate follows from those."""
    settings = [{name: group[name] for name in _SETTINGS if name in group} for group in optimizer.param_groups]
    base_rates = list(scheduler.base_lrs) if isinstance(scheduler, LambdaLR) else None
    yield
    for group, own in zip(optimizer.param_groups, settings):
        group.update(own)
    if base_rates is not None:
        scheduler.base_lrs = base_rates
        for group, rate, factor in zip(optimizer.param_groups, base_rates, scheduler.lr_lambdas):
            group["lr"] = rate * factor(scheduler.last_epoch)
        scheduler._last_lr = [group["lr"] for group in optimizer.param_groups]
