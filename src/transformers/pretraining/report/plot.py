"""Plots a run's losses."""

import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

# A bare figure, because pyplot would choose a display backend for the whole process.
from matplotlib.figure import Figure


class LossFigure(Figure):
    """A notebook shows it, whether or not pyplot was imported there."""

    def _repr_png_(self) -> bytes:
        self.savefig(png := io.BytesIO(), format="png")
        return png.getvalue()


def plot_loss(history: Sequence[Mapping[str, Any]]) -> LossFigure:
    """The training and evaluation losses that were logged, and each source's or denoiser's loss and bits per byte."""
    keys = dict.fromkeys(key for entry in history for key in entry)
    parts = [match[1] for key in keys if (match := re.fullmatch("eval_(.+)_loss", key))]
    losses = {"loss": "training", "eval_loss": "validation"} | {f"eval_{name}_loss": name for name in parts}
    panels = {"loss (nats per label token)": losses}
    if parts:
        bits = {f"eval_{name}_bits_per_byte": name for name in parts}
        panels["bits per byte"] = {"eval_bits_per_byte": "validation"} | bits
    colors = {label: f"C{index}" for index, label in enumerate(losses.values())}
    figure = LossFigure(figsize=(7, 4 * len(panels)), dpi=110, layout="constrained")
    for axes, (title, curves) in zip(figure.subplots(len(panels), squeeze=False).flat, panels.items()):
        for key, label in curves.items():
            points = {entry["step"]: entry[key] for entry in history if key in entry}
            marker = "." if key == "loss" else "o"
            axes.plot(list(points), list(points.values()), marker=marker, label=label, color=colors[label])
        axes.set(xlabel="step", ylabel=title)
        axes.set_xlim(left=0)
        axes.grid(alpha=0.3)
        axes.legend(ncols=1 + len(curves) // 12)
    return figure
