"""From a run's timing, how long any number of its steps would take."""

import math
from bisect import bisect_right
from dataclasses import dataclass

from ...trainer_utils import has_length
from ..data.prepare import PreparedText
from ..settings.plan import Settings
from ..settings.schedule import intervals
from .timing import Timing


@dataclass(frozen=True)
class Forecast:
    """For a run that is at `step`. Each method takes the number of `steps` that the whole run has."""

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

    def _flags(self, steps: int) -> dict:
        values = self.settings.values
        return vars(self.settings.training) | intervals(values, steps, self.settings.step_rows) | dict(values)

    def _times(self, action: str, steps: int) -> int:
        """How often the run will `eval` or `save` before its last step."""
        flags = self._flags(steps)
        strategy, every = flags[f"{action}_strategy"], flags[f"{action}_steps"] or flags["logging_steps"]
        every = self.steps_per_epoch if strategy == "epoch" else math.ceil(every * steps) if every < 1 else every
        return max(int((steps - 1) // every - self.step // every), 0) if strategy != "no" and every else 0

    def saves(self, steps: int) -> int:
        minutes = self.settings.run.save_minutes or math.inf
        return max(self._times("save", steps), int((steps - self.step) * self.timing.step / 60 / minutes))

    def seconds(self, steps: int) -> float:
        """From now to the last step."""
        timing, rows = self.timing, len(self.text.rows.validation)
        evaluation = min(self._flags(steps).get("sampled_rows", rows), rows) * timing.scored_row + timing.report
        beside = self._times("eval", steps) * evaluation + self.saves(steps) * timing.save
        return timing.start + (steps - self.step) * timing.step + beside

    def steps_in(self, seconds: float) -> int:
        return self.step + max(bisect_right(range(self.step + 1, 10**9), seconds, key=self.seconds), 1)
