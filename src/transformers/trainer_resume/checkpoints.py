"""How [`Trainer`] chooses and saves checkpoints. The one to resume from is held to its checksums, if it has any."""

import os
from pathlib import Path

from .saving.checksums import CHECKSUMS_NAME, find_changed_file
from .saving.safe_saves import agree_on_checkpoint, clear_aside, find_gap, list_saves, move_aside
from .whole_checkpoints import examine, find_damage, find_newest_whole, require_whole


__all__ = [
    "agree_on_checkpoint",
    "begin_save",
    "check_checkpoint",
    "find_damage",
    "find_whole_checkpoint",
    "finish_save",
]


def _verify(checkpoint: Path) -> str | None:
    return find_damage(checkpoint) or find_changed_file(checkpoint) or examine(checkpoint)


def find_whole_checkpoint(folder: str | os.PathLike) -> str | None:
    """
    The newest checkpoint in `folder` whose save was finished and is undamaged. Warns of each newer one that it passes over.

    Args:
        folder (`str` or `os.PathLike`):
            A run's `output_dir`.

    Returns:
        `str` or `None`: The checkpoint's path, or `None` if there is no whole one.
    """
    whole = find_newest_whole(list_saves(folder), _verify, find_gap)
    return None if whole is None else os.path.join(folder, whole.name)


def check_checkpoint(checkpoint: str) -> None:
    """Raises a `ValueError` that names the way out if `checkpoint` is torn, or does not match its checksums."""
    # One process of each node reads all the bytes.
    check = _verify if int(os.environ.get("LOCAL_RANK", 0)) < 1 else examine
    require_whole(checkpoint, list_saves(Path(checkpoint).parent), check)


def begin_save(checkpoint: str) -> None:
    """Comes before a save. The checksums of an earlier save of that step do not outlive it."""
    move_aside(checkpoint, [CHECKSUMS_NAME])


def finish_save(checkpoint: str, world_size: int) -> None:
    """Comes after a save, and its checksums."""
    clear_aside(checkpoint, world_size, [CHECKSUMS_NAME])
