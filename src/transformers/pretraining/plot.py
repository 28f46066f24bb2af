"""Plots a run's losses."""

import os

from ..trainer_callback import TrainerState


def plot_loss(state: TrainerState, path: str | os.PathLike) -> None:
    """Saves a plot of the training and evaluation losses that `state` has logged. Needs matplotlib."""
    # A bare figure, because pyplot would choose a display backend for the whole process.
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for key, label, marker in (("loss", "training", "."), ("eval_loss", "evaluation", "o")):
        points = {entry["step"]: entry[key] for entry in state.log_history if key in entry}
        axes.plot(list(points), list(points.values()), marker=marker, label=label)
    axes.set(xlabel="step", ylabel="loss (nats per label token)")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=120)
