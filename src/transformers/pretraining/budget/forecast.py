"""From a run's timing: the steps that fit into `--max_minutes`, and what `--dry_run` prints."""

import math
import shutil
import time
from bisect import bisect_right
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from ...configuration_utils import PreTrainedConfig
from ...trainer_utils import has_length
from ..console import say, warn
from ..data.prepare import PreparedText
from ..job import Job
from ..settings.plan import Settings
from ..settings.schedule import intervals, is_steady
from .timing import Timing, time_run


# The share of a run's time that goes into timing it, within the least and the most seconds.
_TIMED_SHARE, _LEAST_SECONDS, _MOST_SECONDS = 0.05, 0.5, 60
_DRY_SECONDS = 10
# Long before so many passes over a text, another has ceased to teach much.
_MOST_PASSES = 40


def _count(strategy: str, every: float, steps: int, steps_per_epoch: float) -> float:
    """How often a thing is done in one step."""
    interval = steps_per_epoch if strategy == "epoch" else math.ceil(every * steps) if every < 1 else every
    return 1 / interval if strategy != "no" and interval else 0


@dataclass(frozen=True)
class Forecast:
    """For a run that is at `step`."""

    settings: Settings
    text: PreparedText
    timing: Timing
    step: int

    @property
    def steps_per_epoch(self) -> float:
        """Infinite for a stream whose size is not known."""
        rows, step_rows = self.text.rows, self.settings.step_rows
        if has_length(rows.train):
            return max(len(rows.train) // step_rows, 1)
        return self.text.streamed_tokens / rows.length / step_rows or math.inf

    def seconds_and_saves(self, steps: int) -> tuple[float, int]:
        """From now until the run has taken so many `steps`."""
        args, timing, left = self.settings.training, self.timing, steps - self.step
        flags = (
            vars(args) | intervals(self.settings.values, steps, self.settings.step_rows) | dict(self.settings.values)
        )
        evaluations, saves = (
            math.floor(
                left
                * _count(
                    flags[f"{name}_strategy"],
                    flags[f"{name}_steps"] or args.logging_steps,
                    steps,
                    self.steps_per_epoch,
                )
            )
            for name in ("eval", "save")
        )
        scored = min(flags.get("sampled_rows", math.inf), len(self.text.rows.validation))
        seconds = timing.start + left * timing.step + evaluations * (scored * timing.scored_row + timing.report)
        if minutes := self.settings.run.save_minutes:
            saves = max(saves, int(seconds / 60 / minutes))
        return seconds + saves * timing.save, saves

    def steps_in(self, seconds: float) -> int:
        more = bisect_right(range(1, 10**9), seconds, key=lambda more: self.seconds_and_saves(self.step + more)[0])
        return self.step + max(more, 1)


def forecast(job: Job, settings: Settings, config: PreTrainedConfig, text: PreparedText) -> Forecast:
    seconds = min(max(_TIMED_SHARE * 60 * (settings.run.max_minutes or 0), _LEAST_SECONDS), _MOST_SECONDS)
    say("Timing a few steps.")
    timing = time_run(job, settings, config, text, _DRY_SECONDS if settings.run.dry_run else seconds)
    return Forecast(settings, text, timing, job.start.step)


def _clock(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))


def with_steps(job: Job, ahead: Forecast, began: float) -> tuple[Job, Settings]:
    """The run's last step comes `--max_minutes` after the command `began`, and at least half of that is training."""
    minutes, earlier = ahead.settings.run.max_minutes or 0, job.start.record
    spent = job.processes.share(time.monotonic() - began)
    if spent > 30 * minutes:
        warn(f"Getting ready took {_clock(spent)}. The steps still get half of --max_minutes, so the run ends late.")
    steps = ahead.steps_in(seconds := max(60 * minutes - spent, 30 * minutes))
    # It may have gone back to before its decay.
    reached = 0 if earlier.stage == "training" else max(earlier.decay, default=0)
    if job.start.step and steps <= reached:
        least = math.ceil((spent + ahead.seconds_and_saves(reached + 1)[0]) / 60)
        raise ValueError(
            f"In {minutes:g} minutes the run would get from step {ahead.step:,} to {steps:,}, and it was planned for "
            f"{reached:,} already. Raise --max_minutes well above {least:,}."
        )
    say(
        f"A step takes {ahead.timing.step:.3g} s. In the {_clock(seconds)} that are left, the run gets to step {steps:,}."
    )
    if (passes := steps / ahead.steps_per_epoch) > _MOST_PASSES:
        warn(
            f"That is {passes:,.0f} passes over the text, which the model may learn by heart. Add text, or give it less time."
        )
    timed = [*(each for each in earlier.timed_steps if each[0] < ahead.step), (ahead.step, steps)]
    return job.with_plan({"max_steps": steps}, timed_steps=timed), ahead.settings.with_values({"max_steps": steps})


def _amount(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def describe_dry_run(job: Job, settings: Settings, ahead: Forecast) -> dict[str, Any]:
    """Prints the figures, and returns them."""
    args, timing, rows = settings.training, ahead.timing, ahead.text.rows
    steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * ahead.steps_per_epoch)
    seconds, saves = ahead.seconds_and_saves(steps)
    is_saved = args.save_strategy != "no" or settings.run.save_minutes
    kept = min(saves + 1, args.save_total_limit or math.inf) + is_steady(settings.values) if is_saved else 0
    tokens, passes = steps * settings.step_rows * rows.length, steps / ahead.steps_per_epoch
    scoring = len(rows.validation) * timing.scored_row if args.do_eval else 0
    figures = {"weights": timing.weights, "embedding_share": timing.embeddings / timing.weights, "steps": steps}
    figures |= {
        "tokens": tokens,
        "tokens_per_weight": tokens / timing.weights,
        **({"passes": passes} if passes else {}),
    }
    figures |= {"peak_bytes": timing.peak_bytes, "checkpoint_bytes": kept * timing.checkpoint_bytes}
    lines = {
        "Weights": f"{timing.weights:,}, of which {figures['embedding_share']:.0%} are embeddings",
        "Steps": f"{steps:,} of {settings.step_rows:,} sequences"
        + f", {ahead.step:,} of them done" * bool(ahead.step),
        "Tokens": f"{tokens:,}, or {figures['tokens_per_weight']:,.2f} for each weight",
        "Passes over the text": f"{passes:,.2f}" if passes else "not known for this stream",
        "Peak memory": f"{_amount(timing.peak_bytes)} for each {'GPU' if args.device.type == 'cuda' else 'process'}",
        "Checkpoints": f"{_amount(figures['checkpoint_bytes'])}: up to {kept:,} of {_amount(timing.checkpoint_bytes)}",
        "Duration": f"{_clock(seconds)} of training, and {_clock(scoring)} for the final scores",
    }
    say("\n".join(["", *(f"{name:<22}{line}" for name, line in lines.items()), ""]))
    if job.folder.is_locked and figures["checkpoint_bytes"] > (free := shutil.disk_usage(job.folder.path).free):
        warn(f"The disk has only {_amount(free)} free. Keep fewer checkpoints, with --save_total_limit.")
    say(f"Nothing was trained. The same command without --dry_run trains in {job.start.path}")
    return figures | {"training_seconds": seconds, "scoring_seconds": scoring, "size": settings.model.size}
