"""A run as a notebook shows it."""

from base64 import b64encode
from collections.abc import Mapping
from html import escape
from typing import Any


_NOT_SHOWN = ("epoch", "total_flos", "_samples_per_second", "_steps_per_second", "eval_runtime", "preparation_time")


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def summary_html(folder: str, metrics: Mapping[str, Any], figure: Any) -> str:
    """A table of the `metrics`, beside the `figure` if there is one."""
    shown = {name: each for name, each in sorted(metrics.items()) if isinstance(each, int | float)}
    rows = (
        f'<tr><td style="text-align:left">{escape(name)}</td><td>{_number(value)}</td></tr>'
        for name, value in shown.items()
        if not name.endswith(_NOT_SHOWN)
    )
    png = b64encode(figure._repr_png_()).decode() if figure else ""
    image = png and f'<img alt="The loss by step" width="560" src="data:image/png;base64,{png}">'
    return (
        f'<p><code>{escape(folder)}</code></p><div style="display:flex;flex-wrap:wrap;gap:2em;align-items:start">'
        f"<table>{''.join(rows)}</table>{image}</div>"
    )
