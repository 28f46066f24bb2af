"""Plots a run's losses."""

import os
from collections.abc import Sequence

from ...trainer_callback import TrainerState


def plot_loss(state: TrainerState, path: str | os.PathLike, sources: Sequence[str] = ()) -> None:
    """
    Saves a plot of the training and evaluation losses that `state` has logged, and of each of the `sources`' loss and
    bits per byte. Needs matplotlib.
    """
    # A bare figure, because pyplot would choose a display backend for the whole process.
    from matplotlib.figure import Figure

    losses = {"loss": "training", "eval_loss": "evaluation"} | {f"eval_{name}_loss": name for name in sources}
    panels = {"loss (nats per label token)": losses}
    if sources:
        bits = {f"eval_{name}_bits_per_byte": name for name in sources}
        panels["bits per byte"] = {"eval_bits_per_byte": "evaluation"} | bits
    colors = {label: f"C{index}" for index, label in enumerate(losses.values())}
    figure = Figure(figsize=(7, 4 * len(panels)), layout="constrained")
    for axes, (title, curves) in zip(figure.subplots(len(panels), squeeze=False).flat, panels.items()):
        for key, label in curves.items():
            points = {entry["step"]: entry[key] for entry in state.log_history if key in entry}
            marker = "." if key == "loss" else "o"
            axes.plot(list(points), list(points.values()), marker=marker, label=label, color=colors[label])
        axes.set(xlabel="step", ylabel=title)
        axes.grid(alpha=0.3)
        axes.legend(ncols=1 + len(curves) // 12)
    figure.savefig(path, dpi=120)
