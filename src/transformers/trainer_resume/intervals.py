"""Lets a resume log, evaluate and save as often as its arguments say."""

import copy
import math

from ..trainer_callback import TrainerState
from ..training_args import TrainingArguments
from .changes import INTERVAL_ARGUMENTS, Changes


def with_resumed_intervals(
    args: TrainingArguments, state: TrainerState, max_steps: int, changes: Changes
) -> TrainingArguments:
    """A copy of `args` with each interval in steps. One that has not changed is `state`'s, which a callback may set."""
    resumed = copy.copy(args)
    for name in INTERVAL_ARGUMENTS:
        if (steps := getattr(args, name)) is None:
            continue
        is_share = steps < 1
        if changes.before and name not in changes.arguments and not (is_share and changes.is_length_new):
            steps = getattr(state, name)
        elif is_share:
            steps = math.ceil(max_steps * steps)
        setattr(resumed, name, steps)
    return resumed
