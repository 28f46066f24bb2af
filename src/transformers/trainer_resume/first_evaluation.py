"""Keeps `eval_on_start` to the start of a run."""

from ..trainer_callback import TrainerState
from .changes import Changes


def has_evaluated_on_start(state: TrainerState, changes: Changes) -> bool:
    """Whether the run that is being resumed had `eval_on_start` too."""
    if changes.before:
        return "eval_on_start" not in changes.arguments
    at_start = (entry for entry in state.log_history if entry.get("step") == 0)
    return state.global_step > 0 and any(name.startswith("eval_") for entry in at_start for name in entry)
