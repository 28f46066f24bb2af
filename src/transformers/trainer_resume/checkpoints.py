"""Which checkpoint [`Trainer`] resumes from. It must be whole, and match its checksums if it has any."""

import os
from pathlib import Path

from .saving.checksums import find_changed_file
from .saving.safe_saves import list_saves, missing_share
from .whole_checkpoints import find_newest_whole, require_whole


def find_whole_checkpoint(folder: str | os.PathLike) -> str | None:
    """
    The newest checkpoint in `folder` whose save was finished and is undamaged. Warns of each newer one that it passes over.

    Args:
        folder (`str` or `os.PathLike`):
            A run's `output_dir`.

    Returns:
        `str` or `None`: The checkpoint's path, or `None` if there is no whole one.
    """
    whole = find_newest_whole(list_saves(folder), find_changed_file, missing_share)
    return None if whole is None else os.path.join(folder, whole.name)


def check_checkpoint(checkpoint: str) -> None:
    """Raises a `ValueError` that names the way out if `checkpoint` is torn, or does not match its checksums."""
    # One process of each node reads all the bytes.
    rules = [find_changed_file] if int(os.environ.get("LOCAL_RANK", 0)) < 1 else []
    require_whole(checkpoint, list_saves(Path(checkpoint).parent), *rules)
