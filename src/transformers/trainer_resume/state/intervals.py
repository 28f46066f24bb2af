"""Lets a resume log, evaluate and save as often as its arguments say."""

import copy
import math

from ...training_args import TrainingArguments


def with_intervals_in_steps(args: TrainingArguments, max_steps: int) -> TrainingArguments:
    """A copy of `args` in which no interval is a share of the run, so that it can be compared with a checkpoint's."""
    resumed = copy.copy(args)
    for name in ("logging_steps", "eval_steps", "save_steps"):
        if (steps := getattr(args, name)) is not None and steps < 1:
            setattr(resumed, name, math.ceil(max_steps * steps))
    return resumed
