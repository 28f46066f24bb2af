"""`--max_minutes`: the number of steps that fit into a time."""

import math
import time

from ..console import clock, say, warn
from ..job import Job
from ..settings.plan import Settings
from .forecast import Forecast


# Long before so many passes over a text, another has ceased to teach much.
_MOST_PASSES = 40


def with_steps(job: Job, ahead: Forecast, began: float) -> tuple[Job, Settings]:
    """The run's last step comes `--max_minutes` after the command `began`, and at least half of that is training."""
    whole, earlier = 60 * (ahead.settings.run.max_minutes or 0), job.start.record
    spent = job.processes.share(time.monotonic() - began)
    if spent > whole / 2:
        warn(f"Getting ready took {clock(spent)}. The steps still get half of --max_minutes, so the run ends late.")
    steps = ahead.steps_in(left := max(whole - spent, whole / 2))
    # It may have gone back to before its decay.
    if ahead.step and earlier.stage != "training" and steps <= (reached := max(earlier.decay, default=0)):
        least = math.ceil((spent + ahead.seconds(reached + 1)) / 60)
        raise ValueError(
            f"In that time the run would get from step {ahead.step:,} to {steps:,}, and it was planned for "
            f"{reached:,} already. Raise --max_minutes well above {least:,}."
        )
    say(f"A step takes {ahead.timing.step:.3g} s. In the {clock(left)} that are left, the run gets to step {steps:,}.")
    if (passes := steps / ahead.steps_per_epoch) > _MOST_PASSES:
        warn(
            f"That is {passes:,.0f} passes over the text, which may be learned by heart. Add text, or take less time."
        )
    timed = [*(each for each in earlier.timed_steps if each[0] < ahead.step), (ahead.step, steps)]
    return job.with_plan({"max_steps": steps}, timed_steps=timed), ahead.settings.with_values({"max_steps": steps})
