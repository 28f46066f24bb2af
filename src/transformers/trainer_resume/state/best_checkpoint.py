"""Finds a run's best checkpoint again after its folder has been moved or copied."""

import json
import os
from pathlib import Path, PureWindowsPath

from ...trainer_callback import TrainerState


def _is_on_the_way(folder: str, name: str, state: TrainerState) -> bool:
    """Whether `folder` is the checkpoint `name` of the run that led to `state`. Another run's has another log."""
    try:
        saved = json.loads(Path(folder, "trainer_state.json").read_bytes())
        step, log = saved["global_step"], saved["log_history"]
    except (OSError, KeyError, TypeError, ValueError):
        return False
    # As text, in which NaN equals itself.
    return name.endswith(f"-{step}") and json.dumps(log) == json.dumps(state.log_history[: len(log)])


def find_best_checkpoint(state: TrainerState, checkpoint: str, output_dir: str) -> str | None:
    """
    Where `state.best_model_checkpoint` is now. The run's own folder comes first even if the recorded path still exists,
    because rotation spares only the folder that is named here.
    """
    if state.best_model_checkpoint is None:
        return None
    # This class splits at either kind of slash.
    name = PureWindowsPath(state.best_model_checkpoint).name
    beside = os.path.dirname(os.path.normpath(checkpoint))
    places = (os.path.join(output_dir, name), os.path.join(beside, name), os.fspath(checkpoint))
    return next((place for place in places if _is_on_the_way(place, name, state)), state.best_model_checkpoint)
