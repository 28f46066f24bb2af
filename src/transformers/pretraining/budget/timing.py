"""Times a run's steps, an evaluation and a save, on a model and in a folder that are then thrown away."""

import gc
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy, deepcopy
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch

from ...configuration_utils import PreTrainedConfig
from ...trainer_callback import TrainerCallback, TrainerControl, TrainerState
from ..console import quiet, say
from ..data.lanes import LaneRows
from ..data.prepare import PreparedText
from ..distributed.group import Processes
from ..folder.run_folder import RunFolder
from ..job import Job
from ..settings.plan import Settings, make_plan
from ..stages import open_trainer, prepare_model, workload_of
from ..training.fast_step import choose_step


_ENDLESS = 10**6
# The rate stays near zero, and nothing is logged, scored, saved or sent unless the stopwatch asks for it.
_OVERRIDES = {
    **dict.fromkeys(("max_steps", "warmup_steps"), _ENDLESS),
    **dict.fromkeys(("logging_strategy", "eval_strategy", "save_strategy"), "no"),
    **dict.fromkeys(("load_best_model_at_end", "eval_on_start", "push_to_hub"), False),
    **dict.fromkeys(("lr_scheduler_kwargs", "metric_for_best_model", "resume_from_checkpoint"), None),
    **{"lr_scheduler_type": "linear", "save_minutes": 0.0, "report_to": "none", "disable_tqdm": True},
}
# The first steps are slow, so they and this share of the time do not count.
_LEAST_STEPS, _SETTLING_SHARE = 2, 0.2
_SCORED_BATCHES = 4
# The share of --max_minutes that goes into timing, within the least and the most seconds, and a dry run's seconds.
_TIMED_SHARE, _LEAST_SECONDS, _MOST_SECONDS, _DRY_SECONDS = 0.05, 0.5, 60, 20


@dataclass(frozen=True)
class Timing:
    """
    Attributes:
        start, step, scored_row, report, save (`float`): The seconds until the first batch is there, and of one step,
            one validation row, the plot and examples that follow an evaluation, and one checkpoint.
        weights, embeddings (`int`): The model's parameters, and how many of them embed or predict tokens.
        checkpoint_bytes (`int`): On disk.
        peak_bytes (`int`): The most memory that any one process took: on its GPU, if it has one.
    """

    start: float
    step: float
    scored_row: float
    report: float
    save: float
    weights: int
    embeddings: int
    checkpoint_bytes: int
    peak_bytes: int


class _Stopwatch(TrainerCallback):
    """Notes the time of each event, and the step that it came at. It asks for one evaluation and one save, and stops."""

    def __init__(self, seconds: float, processes: Processes) -> None:
        self.seconds, self.processes = seconds, processes
        self.times: dict[str, float] = {}
        self.steps = {"begun": 0}

    def note(self, event: str) -> None:
        if event not in self.times:
            if torch.accelerator.is_available():
                torch.accelerator.synchronize()
            self.times[event] = time.monotonic()

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.note("opened")

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.note("begun")

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        last, event = ("settled", "stepped") if "settled" in self.steps else ("begun", "settled")
        seconds = self.seconds * (_SETTLING_SHARE if event == "settled" else 1 - _SETTLING_SHARE)
        is_up = self.processes.add_up([time.monotonic() - self.times[last] >= seconds])[0]
        if is_up and state.global_step >= self.steps[last] + _LEAST_STEPS:
            self.steps[event] = state.global_step
            self.note(event)
            control.should_evaluate = control.should_save = control.should_training_stop = event == "stepped"

    def on_log(self, *args: Any, **kwargs: Any) -> None:
        self.note("scored")

    def on_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self.note("reported")

    def on_save(self, *args: Any, **kwargs: Any) -> None:
        self.note("saved")

    def between(self, first: str, last: str) -> float:
        return self.times[last] - self.times[first]


@contextmanager
def _peak_memory(device: torch.device) -> Iterator[list[int]]:
    """The system's own peak would be that of all that the process has ever done."""
    peak, process, is_over = [0], psutil.Process(), threading.Event()

    def watch() -> None:
        while not is_over.wait(0.05):
            peak[0] = max(peak[0], process.memory_info().rss)

    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        threading.Thread(target=watch, daemon=True).start()
    try:
        yield peak
    finally:
        is_over.set()
    peak[0] = (
        torch.cuda.max_memory_reserved(device) if device.type == "cuda" else max(peak[0], process.memory_info().rss)
    )


def _measure(job: Job, settings: Settings, text: PreparedText, model: Any) -> Timing:
    seconds = min(max(_TIMED_SHARE * 60 * (settings.run.max_minutes or 0), _LEAST_SECONDS), _MOST_SECONDS)
    args, watch = settings.training, _Stopwatch(_DRY_SECONDS if settings.run.dry_run else seconds, job.processes)
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    counts = model.num_parameters(), sum(each.numel() for each in {table.weight for table in tables if table})
    sample = _SCORED_BATCHES * args.eval_batch_size * args.world_size
    settings = settings.with_values(_OVERRIDES | {"output_dir": str(job.folder.path), "sampled_rows": sample})
    plan = make_plan(settings, workload_of(job, settings, text, model))
    with (
        _peak_memory(args.device) as peak,
        open_trainer(job, plan, text, model, [watch], saves_on_signals=False) as trainer,
    ):
        choose_step(model, plan, text.objective, text.rows.validation, job.processes)
        trainer.train()
    saved = job.folder.path.glob("checkpoint-*/**/*")
    return Timing(
        watch.between("opened", "begun"),
        watch.between("settled", "stepped") / (watch.steps["stepped"] - watch.steps["settled"]),
        watch.between("stepped", "scored") / trainer.scored_rows,
        watch.between("scored", "reported"),
        watch.between("reported", "saved"),
        *counts,
        sum(path.stat().st_size for path in saved if path.is_file()),
        max(job.processes.gather(peak[0])),
    )


def time_run(job: Job, settings: Settings, config: PreTrainedConfig, text: PreparedText) -> Timing:
    """The run that follows is just as it would have been without this."""
    say("Timing a few steps.")
    inputs, rows = copy(job.inputs), copy(text.rows.train)
    inputs.model = deepcopy(inputs.model)
    if isinstance(rows, LaneRows):
        rows.cursors = {}
    text = replace(text, rows=replace(text.rows, train=rows))
    scratch = RunFolder(job.folder.work / "timing")
    if job.folder.is_locked:
        shutil.rmtree(scratch.path, ignore_errors=True)
        scratch.lock()
    record = replace(job.start.record, flags={}, files={}, checkpoints={})
    start = replace(job.start, path=scratch.path, record=record, checkpoint=None, replaces=False)
    try:
        with quiet():
            model = prepare_model(replace(job, inputs=inputs), settings, deepcopy(config), text)
            timing = _measure(Job(inputs, start, scratch, job.replicas), settings, text, model)
    finally:
        if scratch.is_locked:
            scratch.release()
            shutil.rmtree(scratch.path, ignore_errors=True)
    del model, inputs
    gc.collect()
    return job.processes.share(timing)
