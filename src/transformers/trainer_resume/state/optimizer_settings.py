"""Lets the settings that a resumed run's optimizer was given win over those that its saved state brings along."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ...trainer_callback import TrainerState
from .lr_schedule import DEEPSPEED_EFFECT, ResumedSchedule, peek, set_in_group
from .run_settings import OPTIMIZER_ARGUMENTS, Differences, differences, plain


Group = dict[str, Any]

# Optimizers that differ in which of these they have keep different state.
_MARKS = {"betas", "beta1", "momentum", "centered", "min_scale", "use_muon", "lr_decay", "rho"}
# Turning one of these on needs state that was not kept.
_NEED_STATE = ("amsgrad", "beta1", "centered", "momentum")
# Some optimizers keep state in their groups. Without a record, only these names are known to be settings.
_KNOWN_SETTINGS = {
    *("weight_decay", "betas", "eps", "amsgrad", "momentum", "nesterov", "centered", "min_scale", "ns_steps"),
    *("beta1", "clip_threshold", "decay_rate", "relative_step", "scale_parameter", "warmup_init"),
}
_NAMES = {"lr": "learning_rate", "eps": "adam_epsilon"}


@dataclass
class _Given:
    """An optimizer's groups before its first step, and the arguments that the Trainer made it from, if it did."""

    groups: list[Group]
    arguments: list[Any] | None


# A Trainer uses its optimizer again in its next `train`, by when a run has moved the values in the groups.
_GIVEN: WeakKeyDictionary[Any, _Given] = WeakKeyDictionary()


def _unwrapped(optimizer: Any) -> Any:
    from accelerate.optimizer import AcceleratedOptimizer

    return _unwrapped(optimizer.optimizer) if isinstance(optimizer, AcceleratedOptimizer) else optimizer


def _arguments(trainer: Any) -> list[Any]:
    return [plain(getattr(trainer.args, name)) for name in (*OPTIMIZER_ARGUMENTS, "lr_scheduler_type")]


def _values(group: Group) -> Group:
    values = {name: value for name, value in group.items() if name not in ("params", "param_names")}
    values = {name: value for name, value in values.items() if value is None or plain(value) is not None}
    return {name: plain(value) if isinstance(value, torch.Tensor) else value for name, value in values.items()}


def _settings(group: Group) -> Group:
    """With the rate that the schedule starts from as `lr`."""
    settings = plain(_values(group))
    settings["lr"] = settings.pop("initial_lr", settings.get("lr"))
    return settings


def rewind_optimizer(trainer: Any, checkpoint: str | None) -> bool:
    """Before a resume, undoes what an earlier `train` did to the settings. Returns whether an optimizer is to be made."""
    optimizer = _unwrapped(trainer.optimizer)
    given = _GIVEN.get(optimizer) if isinstance(optimizer, torch.optim.Optimizer) else None
    if given is not None and checkpoint is not None:
        if given.arguments not in (None, _arguments(trainer)) and trainer._created_lr_scheduler:
            trainer.optimizer = None
        else:
            for group, values in zip(trainer.optimizer.param_groups, given.groups):
                for name, value in values.items():
                    set_in_group(group, name, value)
    return trainer.optimizer is None


def record_optimizer(trainer: Any, is_made_now: bool) -> None:
    optimizer = _unwrapped(trainer.optimizer)
    if trainer.is_deepspeed_enabled or not isinstance(optimizer, torch.optim.Optimizer):
        return
    groups = [_values(group) for group in optimizer.param_groups]
    earlier = _GIVEN.get(optimizer)
    _GIVEN[optimizer] = _Given(groups, _arguments(trainer) if is_made_now else earlier.arguments if earlier else None)
    trainer._resume_changes.now["optimizer"] = {
        "class": type(optimizer).__name__,
        "groups": list(map(_settings, groups)),
    }


def _first_plateau_rate(saved: Mapping[str, Any], state: TrainerState) -> float | None:
    """Nothing keeps the rate that such a run began with. It is first lowered at the second evaluation, or later."""
    if saved.get("last_epoch", 0) < 2:
        return plain(saved.get("_last_lr", [None])[0])
    evaluated: set[float] = set()
    for entry in state.log_history:
        if "learning_rate" in entry and len(evaluated) < 2:
            return entry["learning_rate"]
        if entry.get("step") and any(name.startswith("eval_") for name in entry):
            evaluated.add(entry["step"])
    return None


def _told_by_state(
    saved: Sequence[Group], now: Sequence[Group], schedule: ResumedSchedule, trainer: Any
) -> list[Group]:
    """What can be known, without a record, of the settings that the checkpoint's optimizer was given."""
    before = []
    for index, group in enumerate(saved):
        # A cyclic schedule moves the momentum.
        names = _KNOWN_SETTINGS - ({"betas", "momentum"} if "base_momentum" in group else set())
        before.append({name: plain(group[name]) for name in names & group.keys()})
        if "_init_lrs" in schedule.saved:
            before[-1]["lr"] = plain(schedule.saved["_init_lrs"][index])
        elif "initial_lr" in group:
            before[-1]["lr"] = plain(group["initial_lr"])
    if "lr" not in before[0] and isinstance(trainer.lr_scheduler, ReduceLROnPlateau):
        if (first := _first_plateau_rate(schedule.saved, trainer.state)) is not None:
            before[0]["lr"] = first
        elif now[0]["lr"] != (rate := plain(saved[0]["lr"])):
            trainer._resume_changes.say(
                f"The checkpoint does not say which rate its run began with, so its own rate of {rate} is kept in "
                f"place of `learning_rate={now[0]['lr']}`."
            )
    return before


def _needs_other_state(before: Group, now: Group) -> bool:
    is_turned_on = any(now.get(name) and not before.get(name, True) for name in _NEED_STATE)
    return is_turned_on or bool((before.keys() ^ now.keys()) & _MARKS)


def load_with_own_settings(trainer: Any, checkpoint: str, schedule: ResumedSchedule | None) -> None:
    """Loads the optimizer and the scheduler, and then gives the optimizer each setting that the user has changed."""
    changes = trainer._resume_changes
    arguments = changes.among(*OPTIMIZER_ARGUMENTS)
    if schedule is None or "optimizer" not in changes.now:
        changes.name(arguments, DEEPSPEED_EFFECT if trainer.is_deepspeed_enabled else "The checkpoint's is used.")
        trainer._load_optimizer_and_scheduler(checkpoint)
        return

    kind, now = changes.now["optimizer"]["class"], changes.now["optimizer"]["groups"]
    record = changes.before.get("optimizer")
    if record is None:
        states = (peek(Path(checkpoint, name)) for name in ("optimizer.pt", "optimizer.bin"))
        saved = next((state["param_groups"] for state in states if state and "param_groups" in state), None)
        is_other = saved is not None and _needs_other_state(saved[0], now[0])
    else:
        saved = record["groups"]
        is_other = _needs_other_state(saved[0], now[0]) or (
            record["class"] != kind and saved[0].keys() != now[0].keys()
        )
    if is_other and schedule.saved:
        changes.name(arguments or {"the optimizer": (record["class"] if record else "another", kind)})
        changes.say("The checkpoint's optimizer state does not fit the new optimizer, which starts without any.")
        schedule.has_new_optimizer = True
        return

    given = [_values(group) for group in trainer.optimizer.param_groups]
    trainer._load_optimizer_and_scheduler(checkpoint)
    groups = trainer.optimizer.param_groups
    before = record["groups"] if record else _told_by_state(saved or groups, now, schedule, trainer)
    changed: Differences = {}
    for group, values, old, new in zip(groups, given, before, now):
        own = differences(old, new)
        for name in own.keys() - {"lr"}:
            set_in_group(group, name, values[name])
        changed = own | changed
    schedule.has_new_rate = any("lr" in name.split("_") for name in changed)
    if changed.keys() & {"fused", "capturable"}:
        # torch puts the step counts on the device that these ask for as it loads them.
        optimizer = _unwrapped(trainer.optimizer)
        optimizer.load_state_dict(optimizer.state_dict())

    if arguments and not changed and not is_other:
        changes.name(arguments, "The optimizer's settings are the same as before, so this has no effect.")
    else:
        changes.name(arguments or {_NAMES.get(name, name): values for name, values in changed.items()})
