"""Keeps `eval_on_start` to the start of a run."""

from ...trainer_callback import TrainerState


def has_evaluated_on_start(state: TrainerState) -> bool:
    """Whether `state` is of a resumed run that was evaluated before its first step."""
    at_start = (entry for entry in state.log_history if entry.get("step") == 0)
    return state.global_step > 0 and any(name.startswith("eval_") for entry in at_start for name in entry)
