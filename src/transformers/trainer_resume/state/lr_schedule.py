"""Puts a resumed run on the learning rate schedule that it was given, at the step that it has reached."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from ...optimization import GreedyLR
from ...utils import check_torch_load_is_safe
from .lr_curve import is_off_its_curve, step_to
from .run_settings import METRIC_ARGUMENTS, SCHEDULE_ARGUMENTS, Differences, SettingChanges, differences, plain


DEEPSPEED_EFFECT = "DeepSpeed restores its optimizer and schedule from the checkpoint, so this may have no effect."

_METRIC_DRIVEN = (ReduceLROnPlateau, GreedyLR)
# What the metric-driven schedulers have seen so far.
_SEEN = ("best", "num_bad_epochs", "num_good_epochs", "cooldown_counter", "warmup_counter", "_streaming_avg")
# In the state of torch's and our schedulers, all else is a setting.
_NOT_SETTINGS = {*_SEEN, "last_epoch", "base_lrs", "reset_start", "mode_worse", "default_min_lr", "T_cur", "T_i"}


def _settings(state: Mapping[str, Any]) -> dict[str, Any]:
    """The settings in a scheduler's state, and in those of the schedulers that it is made of."""
    own = {name: plain(value) for name, value in state.items() if name not in _NOT_SETTINGS and name[:1] != "_"}
    if "_milestones" in state:
        own["milestones"] = plain(state["_milestones"])
    for index, part in enumerate(state.get("_schedulers", ())):
        own |= {f"schedulers[{index}].{name}": value for name, value in _settings(part).items()}
    return own


def _state_of(scheduler: Any) -> dict[str, Any] | None:
    try:
        return dict(scheduler.state_dict())
    except Exception:  # A run that saves nothing has never needed this method to work.
        return None


def record_schedule(scheduler: Any, changes: SettingChanges) -> None:
    """Notes the scheduler's settings. In one that has been stepped before, they cannot be told from its progress."""
    is_new = isinstance(scheduler, (LRScheduler, *_METRIC_DRIVEN)) and getattr(scheduler, "last_epoch", 1) <= 0
    settings = _settings(_state_of(scheduler) or {}) if is_new else {}
    changes.now["schedule"] = {"class": type(scheduler).__name__, "settings": settings}


def set_in_group(group: dict[str, Any], name: str, value: Any) -> None:
    """A tensor stays the same object, since a compiled or captured step refers to it."""
    if isinstance(group.get(name), torch.Tensor) and value is not None:
        group[name].fill_(float(value))
    else:
        group[name] = value


def peek(path: Path) -> Any:
    """What `torch.save` wrote there, without reading its tensors into memory, or `None`."""
    try:
        check_torch_load_is_safe()
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception:  # Whoever loads the file in earnest reports what is wrong with it.
        return None


class ResumedSchedule:
    """
    A [`Trainer`]'s scheduler, as it was before the checkpoint's state was loaded into it.

    Attributes:
        saved (`dict`): The checkpoint's scheduler state. It is empty if there is none.
        is_other_kind (`bool`): Whether that state is of another class of scheduler, and must not be loaded.
        has_new_rate (`bool`): Set this if the optimizer was given another learning rate than the checkpoint's run.
        has_new_optimizer (`bool`): Set this if nothing was loaded, because the state does not fit the optimizer.
    """

    def __init__(self, trainer: Any, checkpoint: str) -> None:
        self._trainer, self._scheduler, self._changes = trainer, trainer.lr_scheduler, trainer._resume_changes
        self._given = copy.deepcopy(self._scheduler.state_dict())
        self._given_rates = [
            {name: plain(group[name]) for name in ("lr", "initial_lr") if name in group} for group in self._groups
        ]
        self.saved: dict[str, Any] = peek(Path(checkpoint, "scheduler.pt")) or {}
        self.has_new_rate = self.has_new_optimizer = False

        now, before = self._changes.now["schedule"], self._changes.before.get("schedule")
        public = {name for name in self._given if name[:1] != "_"} - {"verbose", "default_min_lr"}
        is_known = type(self._scheduler).__module__.startswith(("torch.", "transformers."))
        if before is None:
            lacks_names = bool(self.saved) and not public <= self.saved.keys()
            before = {"class": "another class" if lacks_names else now["class"], "settings": {}}
            before["settings"] = _settings(self.saved) if is_known else {}
        self._classes = before["class"], now["class"]
        self.is_other_kind = before["class"] != now["class"] and bool(self.saved)
        self._changed: Differences = {} if self.is_other_kind else differences(before["settings"], now["settings"])

    @property
    def _groups(self) -> list[dict[str, Any]]:
        # Loading a state replaces them.
        return self._trainer.optimizer.param_groups

    def follow(self) -> None:
        """Comes after the loading. If nothing has changed, it leaves all as it was loaded."""
        changes, state = self._changes, self._trainer.state
        own = {"the scheduler": self._classes} if self.is_other_kind else self._changed
        changes.name(changes.among(*SCHEDULE_ARGUMENTS) or own)
        if state.global_step >= state.max_steps:
            return
        loaded_rate = plain(self._groups[0].get("lr"))
        is_afresh = self.is_other_kind or self.has_new_optimizer
        if isinstance(self._scheduler, _METRIC_DRIVEN):
            self._follow_metric(is_afresh)
        elif is_afresh or self.has_new_rate or self._changed or self._is_off_its_curve():
            self._go_to(state.global_step if is_afresh else getattr(self._scheduler, "last_epoch", state.global_step))
        rate = plain(self._groups[0].get("lr"))
        if (
            rate != loaded_rate
            and None not in (rate, loaded_rate)
            and not (self.has_new_rate or self.has_new_optimizer)
        ):
            step = state.global_step + 1
            changes.say(f"Under the new settings, step {step:,} has a rate of {rate:.4g}, not {loaded_rate:.4g}.")

    def _is_off_its_curve(self) -> bool:
        changes = self._changes
        if not self.saved:
            return False
        if changes.before and self._trainer._created_lr_scheduler:
            if not (changes.is_length_new or changes.among(*SCHEDULE_ARGUMENTS, "optim_args")):
                return False
        first_rates = [rates.get("initial_lr", 0) for rates in self._given_rates]
        return is_off_its_curve(self._scheduler, self._groups, first_rates)

    def _reset_rates(self) -> None:
        for group, rates in zip(self._groups, self._given_rates):
            group.pop("initial_lr", None)
            for name, rate in rates.items():
                set_in_group(group, name, rate)

    def _go_to(self, step: int) -> None:
        scheduler = self._scheduler
        loaded_bases = getattr(scheduler, "base_lrs", None)
        self._reset_rates()
        scheduler.load_state_dict(self._given)
        if type(scheduler) is LambdaLR and not self.has_new_rate and loaded_bases is not None:
            scheduler.base_lrs = loaded_bases  # A callback may have lowered them.
        step_to(scheduler, step)

    def _follow_metric(self, is_afresh: bool) -> None:
        scheduler = self._scheduler
        is_other_goal = "mode" in self._changed or self._changes.among(*METRIC_ARGUMENTS)
        if not (is_afresh or is_other_goal or self.has_new_rate or self._changed):
            return
        kept = {name: value for name, value in scheduler.state_dict().items() if name in (*_SEEN, "last_epoch")}
        if self._changed.keys() & {"smooth", "window_size"}:
            kept.pop("_streaming_avg", None)
        if is_afresh or self.has_new_rate:
            self._reset_rates()
        rates = [copy.copy(group["lr"]) for group in self._groups]
        scheduler.load_state_dict({**self._given, **({} if is_other_goal else kept), "_last_lr": rates})


@contextmanager
def new_schedule_followed(trainer: Any, checkpoint: str) -> Iterator[ResumedSchedule | None]:
    """Goes around the loading of the optimizer and the scheduler. Gives `None` where the two are left as loaded."""
    scheduler, changes = trainer.lr_scheduler, trainer._resume_changes
    if trainer.is_deepspeed_enabled:
        changes.name(changes.among(*SCHEDULE_ARGUMENTS), DEEPSPEED_EFFECT)
        if changes.is_length_new:
            changes.say("DeepSpeed restores its schedule from the checkpoint, which may still be for the old length.")
    if trainer.is_deepspeed_enabled or _state_of(scheduler) is None:
        yield None
        return
    schedule = ResumedSchedule(trainer, checkpoint)
    if schedule.is_other_kind:
        trainer.lr_scheduler = SimpleNamespace(load_state_dict=lambda state: None)
    try:
        yield schedule
    finally:
        if schedule.is_other_kind:
            trainer.lr_scheduler = scheduler
    schedule.follow()
