"""Says so when a resume goes on without the optimizer's or the random generators' state."""

import os
import pickletools
import zipfile

from ...training_args import TrainingArguments
from ...utils import logging


logger = logging.get_logger(__name__)


def _was_saved_with_only_model(checkpoint: str, default: bool) -> bool:
    """Reads `save_only_model` from the checkpoint's arguments. They are a pickle, so it is scanned, never loaded."""
    try:
        with zipfile.ZipFile(os.path.join(checkpoint, "training_args.bin")) as archive:
            pickled = archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl")))
        operations = pickletools.genops(pickled)
        next(name for _, name, _ in operations if name == "save_only_model")
        return next(code.name for code, _, _ in operations if "PUT" not in code.name) == "NEWTRUE"
    except (OSError, StopIteration, ValueError, zipfile.BadZipFile):
        return default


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
        is_intended = _was_saved_with_only_model(checkpoint, default=args.save_only_model)
        (logger.info if is_intended else logger.warning)(f"{checkpoint} has {'; and '.join(losses)}.")
