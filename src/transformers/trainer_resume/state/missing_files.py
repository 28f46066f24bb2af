"""Says so when a resume goes on without the optimizer's or the random generators' state."""

import os

from ...training_args import TrainingArguments
from ...utils import logging


logger = logging.get_logger(__name__)

_STATE_FILES = ("optimizer", "scheduler", "rng_state", "data_state")


def report_missing_state(checkpoint: str, args: TrainingArguments, is_deepspeed_enabled: bool) -> None:
    """Warns of each part of the training state that `checkpoint` lacks, unless it was saved with `save_only_model`."""
    names = os.listdir(checkpoint)
    rng_name = "rng_state.pth" if args.world_size <= 1 else f"rng_state_{args.process_index}.pth"
    losses = []
    # DeepSpeed keeps both in files of its own, and raises if they are missing.
    if args.should_log and not is_deepspeed_enabled:
        missing = [f"{part}.pt" for part in ("optimizer", "scheduler") if not any(part in name for name in names)]
        if missing:
            losses.append(f"no {' or '.join(missing)}, so the optimizer and the learning rate schedule start afresh")
    if rng_name not in names:
        losses.append(f"no {rng_name}, so dropout and other random draws will differ from an unbroken run's")
    if losses:
        # `save_only_model` leaves all of the training state out, and an accident only some of it.
        is_intended = not any(name.startswith(_STATE_FILES) for name in names)
        (logger.info if is_intended else logger.warning)(f"{checkpoint} has {'; and '.join(losses)}.")
