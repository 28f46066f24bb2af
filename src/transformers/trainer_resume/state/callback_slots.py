"""Keeps `TrainerState.stateful_callbacks` to one state for each callback."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from ...trainer_callback import ExportableState, TrainerState


def _count(callbacks: Iterable[Any]) -> Counter[str]:
    return Counter(type(each).__name__ for each in callbacks if isinstance(each, ExportableState))


def make_room_for_states(callbacks: Iterable[Any], state: TrainerState) -> None:
    """Before a save: an empty place for each class, whichever callbacks the run began with."""
    states: Any = state.stateful_callbacks
    for name, count in _count(callbacks).items():
        states[name] = [] if count > 1 else {}


def drop_earlier_saves(callbacks: Iterable[Any], state: TrainerState) -> None:
    """Leaves only the last save in the lists that earlier releases wrote, which begin before the first step."""
    states: Any = state.stateful_callbacks
    for name, count in _count(callbacks).items():
        if count > 1 and isinstance(saved := states.get(name), list) and len(saved) % count == 0:
            del saved[:-count]
