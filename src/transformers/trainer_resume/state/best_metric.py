"""Keeps a resume from comparing one metric with the best value of another."""

from typing import Any

from ...trainer_callback import TrainerState
from ...training_args import TrainingArguments


def logged_name(metric: str) -> str:
    return f"eval_{metric.removeprefix('eval_')}"


def find_metric_change(args: TrainingArguments, state: TrainerState) -> dict[str, tuple[Any, Any]]:
    """
    The old and the new value of an argument by which the best checkpoint is now chosen in another way. The log tells
    which metric `state.best_metric` is a value of, and whether `args` would make it the worst of them.
    """
    metric, is_greater_better = args.metric_for_best_model, bool(args.greater_is_better)
    if metric is None or state.best_metric is None:
        return {}
    entries = [entry for entry in state.log_history if entry.get("step")]
    at_best = [entry for entry in entries if state.best_global_step in (None, entry["step"])]
    names = [name for entry in at_best for name, value in entry.items() if value == state.best_metric]
    names = [name for name in names if name.startswith("eval_")]
    if names and logged_name(metric) not in names:
        return {"metric_for_best_model": (names[0], metric)}
    values = {entry[logged_name(metric)] for entry in entries if logged_name(metric) in entry}
    if len(values) > 1 and state.best_metric == (min if is_greater_better else max)(values):
        return {"greater_is_better": (not is_greater_better, is_greater_better)}
    return {}


def forget_best(state: TrainerState) -> None:
    """The choice of the best checkpoint starts again with the next evaluation."""
    state.best_metric = state.best_global_step = state.best_model_checkpoint = None
