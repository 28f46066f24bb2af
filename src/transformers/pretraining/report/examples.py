"""Shows what a model makes of a few held-out rows."""

from typing import Any

import numpy as np
import torch

from ...data.denoising.collator_t5 import raw_tokens
from ..console import say, warn
from ..data.prepare import PreparedText
from ..families import FAMILIES
from ..settings.plan import Plan


def show_examples(model: Any, plan: Plan, text: PreparedText, metrics: dict[str, float], count: int) -> None:
    rows, objective = text.rows.validation, text.objective
    shown = np.stack([raw_tokens(rows[index]) for index in range(0, len(rows), max(len(rows) // count, 1))[:count]])
    try:
        with torch.no_grad():
            say(f"\n{objective.show(model.eval(), shown.astype(np.int64))}\n")
        if (share := metrics.get("eval_blank_accuracy")) is not None:
            say(f"These rows are evenly spaced. Of all held-out blanks, the model fills {share:.1%} exactly.")
    except Exception as error:
        is_ours = all(type(each).__module__.startswith("transformers.") for each in (model, objective))
        if is_ours and plan.model_type in FAMILIES:
            raise
        # A `forward` that was written for training may need its labels. That is no reason to lose the results.
        warn(f"No examples are shown, because {type(model).__name__} cannot generate: {error!r}")
