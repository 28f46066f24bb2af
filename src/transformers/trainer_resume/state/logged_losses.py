"""Lets `train_loss` cover the steps before a resume."""

from ...trainer_callback import TrainerState


def sum_logged_losses(state: TrainerState) -> tuple[float, int]:
    """The sum of the steps' losses up to the last log, and their number. A logged loss is the mean since the last."""
    entries = (entry for entry in state.log_history if isinstance(entry.get("loss"), int | float))
    means = {int(entry["step"]): entry["loss"] for entry in entries if entry.get("step")}
    total = sum(means[step] * (step - before) for before, step in zip([0, *means], means))
    return float(total), max(means, default=0)
