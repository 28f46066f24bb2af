"""Keeps a resume from comparing one metric with the best value of another."""

from ..trainer_callback import TrainerState
from ..training_args import TrainingArguments
from .changes import METRIC_ARGUMENTS, Changes, Differences


def _logged_name(metric: str) -> str:
    return f"eval_{metric.removeprefix('eval_')}"


def _told_by_log(state: TrainerState, metric: str, is_greater_better: bool) -> Differences:
    """For a checkpoint without a record: which logged value `best_metric` is, and whether it is the worst of them."""
    entries = [entry for entry in state.log_history if entry.get("step")]
    at_best = [entry for entry in entries if state.best_global_step in (None, entry["step"])]
    names = [name for entry in at_best for name, value in entry.items() if value == state.best_metric]
    names = [name for name in names if name.startswith("eval_")]
    if names and _logged_name(metric) not in names:
        return {"metric_for_best_model": (names[0], metric)}
    values = {entry[_logged_name(metric)] for entry in entries if _logged_name(metric) in entry}
    if len(values) > 1 and state.best_metric == (min if is_greater_better else max)(values):
        return {"greater_is_better": (not is_greater_better, is_greater_better)}
    return {}


def forget_best_of_other_metric(args: TrainingArguments, state: TrainerState, changes: Changes) -> None:
    """If the best checkpoint is now chosen in another way, the choice starts again with the next evaluation."""
    metric = args.metric_for_best_model
    if not changes.before and metric is not None and state.best_metric is not None:
        changes.arguments |= _told_by_log(state, metric, bool(args.greater_is_better))
    old, new = changes.arguments.get("metric_for_best_model", (None, None))
    if old and new and _logged_name(old) == _logged_name(new):
        del changes.arguments["metric_for_best_model"]

    # `greater_is_better` follows from the metric's name, so the first line says it all.
    changed = dict(list(changes.among(*METRIC_ARGUMENTS).items())[:1])
    if changed and metric is not None and state.best_metric is not None:
        changes.name(changed, "The best checkpoint so far no longer counts as such.")
        state.best_metric = state.best_global_step = state.best_model_checkpoint = None
    else:
        changes.name(changed)
