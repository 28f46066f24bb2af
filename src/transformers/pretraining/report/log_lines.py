"""The progress bar and the log of a run that is training."""

import time
from collections.abc import Callable
from typing import Any

from ...trainer_callback import ProgressCallback, TrainerCallback, TrainerControl, TrainerState
from ...training_args import TrainingArguments
from ..console import clock, say


_NOT_SHOWN = ("epoch", "runtime", "per_second", "preparation_time", "num_input_tokens_seen")
_LEAST_BAR_BATCHES = 32


class Bars(ProgressCallback):
    """Trainer's progress bars, without its log lines, and with none for a short evaluation."""

    def on_log(self, *args: Any, **kwargs: Any) -> None:
        pass

    def on_prediction_step(self, *args: Any, **kwargs: Any) -> None:
        if len(kwargs["eval_dataloader"]) >= _LEAST_BAR_BATCHES:
            super().on_prediction_step(*args, **kwargs)

    def close(self) -> None:
        for bar in (self.prediction_bar, self.training_bar):
            if bar is not None:
                bar.close()


class LogLines(TrainerCallback):
    """
    One line for each log. The speed is that since the line before, and the time left goes by this process's steps.

    Args:
        counts_operations (`bool`): Whether the state's `total_flos` is right.
        peak (`float`, *optional*): The operations a second that the devices can do.
    """

    def __init__(
        self, count_tokens: Callable[[], int], counts_operations: bool = False, peak: float | None = None
    ) -> None:
        self.count_tokens, self.counts_operations, self.peak = count_tokens, counts_operations, peak

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._first_step, self._start = state.global_step, time.perf_counter()
        self._last = self._start, self.count_tokens(), state.total_flos

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        logs = kwargs["logs"]
        if "total_flos" in logs:  # The summary at the end, which is printed as a table.
            return
        parts = [f"step {state.global_step:,}/{state.max_steps:,}"]
        parts += [f"{name} {value:.4g}" for name, value in logs.items() if _is_shown(name, value)]
        # A resume may log its checkpoint's step, before it has a speed.
        if "loss" in logs and state.global_step > self._first_step:
            now, tokens = time.perf_counter(), self.count_tokens()
            speed = (tokens - self._last[1]) / (now - self._last[0])
            left = (now - self._start) / (state.global_step - self._first_step) * (state.max_steps - state.global_step)
            parts += [f"tokens {tokens:,}", f"tokens/s {speed:,.0f}"]
            if self.counts_operations:
                rate = (state.total_flos - self._last[2]) / (now - self._last[0])
                parts.append(
                    f"TFLOP/s {rate / 1e12:.3g}" + (f" ({rate / self.peak:.1%} of peak)" if self.peak else "")
                )
            parts.append(f"left {clock(left)}")
            self._last = now, tokens, state.total_flos
        say("  ".join(parts))


def _is_shown(name: str, value: Any) -> bool:
    return isinstance(value, int | float) and not name.endswith(_NOT_SHOWN)
