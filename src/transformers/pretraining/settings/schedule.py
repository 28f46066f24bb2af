"""What follows from a run's number of steps: when its rate decays, and how often it logs, evaluates and saves."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...training_args import TrainingArguments
from .flags import Flags


STEADY = "warmup_stable_decay"
_DECAY_SHARE = 0.4
# The least number of each in a run, and the most steps from one to the next.
_LOGS, _LOG_STEPS = 20, 500
_EVALUATIONS, _EVALUATION_STEPS = 5, 10_000
# A run of so many steps evaluates on the way. It scores one row for so many that it trains on, or else the least.
_LONG_RUN, _TRAINED_PER_SCORED, _LEAST_SCORED = 500, 32, 64
# A run for a time may have millions of steps. It saves at least so many times, and no more often than Trainer would.
_TIMED_SAVES, _SAVE_STEPS = 10, 500


def is_steady(flags: Mapping[str, Any]) -> bool:
    return flags.get("lr_scheduler_type") == STEADY


@dataclass(frozen=True)
class SteadySchedule:
    """
    A warm-up, a steady rate, and a decay.

    Attributes:
        options (`dict`): Its `lr_scheduler_kwargs`.
        decay (`list[int]`): The last step before the decay, and the run's last.
    """

    warmup_steps: int
    options: dict[str, Any]
    decay: list[int]

    @classmethod
    def of(
        cls, args: TrainingArguments, first_steps: int | None, steps: int, step: int, recorded: Sequence[int]
    ) -> "SteadySchedule":
        """For a run that began with `first_steps` and now has `steps`. It has come to `step` under the `recorded` decay."""
        warmup, options = args.get_warmup_steps(first_steps or steps), dict(args.lr_scheduler_kwargs or {})  # type: ignore[arg-type]
        if "num_stable_steps" in options:
            start = warmup + options["num_stable_steps"]
        elif "num_decay_steps" in options:
            start = steps - options["num_decay_steps"]
        elif recorded and recorded[1] == steps:
            start = max(recorded[0], warmup)
        else:
            # A run that is still at its steady rate decays from where it is, and not from a step that it has passed.
            start = max(steps - round(_DECAY_SHARE * steps), warmup, step if recorded and step <= recorded[0] else 0)
        if "num_decay_steps" not in options:
            options = {"decay_type": "linear", "num_decay_steps": max(steps - start, 0)} | options
        return cls(warmup, options, [min(start, steps), steps])


def _round_down(steps: float) -> int:
    """To 1, 2 or 5 times a power of ten."""
    power = 10 ** int(math.log10(steps := max(steps, 1)))
    return next(digit * power for digit in (5, 2, 1) if digit * power <= steps)


def steps_per_log(steps: float) -> int:
    """For a run of so many `steps` to have a curve."""
    return min(_round_down(steps / _LOGS), _LOG_STEPS)


def intervals(values: Mapping[str, Any], steps: float, step_rows: int) -> Flags:
    """The defaults for a run of so many `steps`. Its own evaluations score only about `sampled_rows` of the validation text."""
    defaults: Flags = {"logging_steps": steps_per_log(steps)}
    if values.get("load_best_model_at_end"):
        # Its evaluations and its saves have to go together.
        return defaults
    if steps >= _LONG_RUN and values["do_eval"] and "eval_strategy" not in values:
        every = min(_round_down(steps / _EVALUATIONS), _EVALUATION_STEPS)
        rows = max(every * step_rows // _TRAINED_PER_SCORED, _LEAST_SCORED)
        defaults |= {"eval_strategy": "steps", "eval_steps": every, "sampled_rows": rows}
    if values.get("max_minutes"):
        defaults["save_steps"] = max(_round_down(steps / _TIMED_SAVES), _SAVE_STEPS)
    return defaults
