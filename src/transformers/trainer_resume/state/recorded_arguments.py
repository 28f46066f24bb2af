"""Tells a changed argument by the checkpoint's record, which knows what its state and its log can only suggest."""

from ...trainer_callback import TrainerState
from ...training_args import TrainingArguments
from .best_metric import find_metric_change, logged_name
from .eval_on_start import has_evaluated_on_start
from .run_settings import INTERVAL_ARGUMENTS, METRIC_ARGUMENTS, SettingChanges


def keep_unchanged_intervals(
    resumed: TrainingArguments, args: TrainingArguments, state: TrainerState, changes: SettingChanges
) -> None:
    """Gives `resumed` each interval of `state`, which a callback may have set, that `args` has not changed."""
    if not changes.before:
        return
    for name in INTERVAL_ARGUMENTS:
        steps = getattr(args, name)
        if steps is not None and name not in changes.arguments and not (steps < 1 and changes.is_length_new):
            setattr(resumed, name, getattr(state, name))


def had_eval_on_start(state: TrainerState, changes: SettingChanges) -> bool:
    """Whether the run that is being resumed had `eval_on_start` too. It may itself have been a resume."""
    return "eval_on_start" not in changes.arguments if changes.before else has_evaluated_on_start(state)


def is_best_outdated(args: TrainingArguments, state: TrainerState, changes: SettingChanges) -> bool:
    """Whether the best checkpoint so far was chosen in another way than `args` asks for. Names the change."""
    if not changes.before:
        changes.arguments |= find_metric_change(args, state)
    old, new = changes.arguments.get("metric_for_best_model", (None, None))
    if old and new and logged_name(old) == logged_name(new):
        del changes.arguments["metric_for_best_model"]

    # `greater_is_better` follows from the metric's name, so the first line says it all.
    changed = dict(list(changes.among(*METRIC_ARGUMENTS).items())[:1])
    is_outdated = bool(changed) and args.metric_for_best_model is not None and state.best_metric is not None
    changes.name(changed, "The best checkpoint so far no longer counts as such." if is_outdated else "")
    return is_outdated
