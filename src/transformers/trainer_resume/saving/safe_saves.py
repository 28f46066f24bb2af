"""
Keeps a whole checkpoint on disk at every moment of a save, and of the rotation that follows it. A save is finished once
each process has ended its share with its random state.
"""

import json
import os
import re
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ...utils import logging
from ..whole_checkpoints import STATE_NAME, Flaw, find_flaw, list_checkpoints


logger = logging.get_logger(__name__)

# The underscore keeps it out of what is pushed to the Hub.
_REPLACED = "_replaced-"
_WEIGHTS = ("*.safetensors", "*/*.safetensors", "*model*", "*/*model*", "user_content.pt")
_SECONDS_FOR_OTHER_PROCESSES = 10
_OLDER_PROCESSES_KEY = "the number of processes"


def list_saves(folder: str | os.PathLike) -> list[Path]:
    """Newest first. A checkpoint that was moved aside to be saved again follows its replacement."""
    return list_checkpoints(folder, rf"({_REPLACED})?checkpoint-\d+")


def _ranks(checkpoint: Path) -> set[int]:
    names = (re.fullmatch(r"rng_state_(\d+)\.pth", file.name) for file in checkpoint.glob("rng_state_*"))
    return {int(name[1]) for name in names if name}


def missing_share(checkpoint: Path) -> Flaw | None:
    """A rule for `find_flaw`. A node may see only its own processes' files, so the last save tells what to expect."""
    if not any(any(checkpoint.glob(pattern)) for pattern in _WEIGHTS):
        return Flaw("doubtful", "model.safetensors", "it has no weights")
    listed, ranks = list_saves(checkpoint.parent), _ranks(checkpoint)
    older = listed[listed.index(checkpoint) + 1 :] if checkpoint in listed else []
    expected = _ranks(next((path for path in older if (path / STATE_NAME).is_file()), checkpoint))
    if not ranks or not (missing := sorted(expected - ranks)):
        return None
    # The run may have moved to fewer processes since that save.
    name = f"rng_state_{missing[0]}.pth"
    return Flaw("doubtful", name, f"it has no {name}") if missing[0] < _world_size(checkpoint, ranks) else None


def _world_size(checkpoint: Path, ranks: set[int]) -> int:
    """How many processes wrote `checkpoint`: what it records, or else the fewest that can have."""
    try:
        settings = json.loads(Path(checkpoint, f"data_state_{min(ranks)}.json").read_bytes())["settings"]
        return max(2, settings["processes" if "processes" in settings else _OLDER_PROCESSES_KEY])
    except (OSError, KeyError, TypeError, ValueError):
        return max(2, max(ranks) + 1)


def agree_on_checkpoint(choice: str) -> str:
    """The name of the oldest of the checkpoints that the processes chose, for nodes that do not share a disk."""
    from accelerate.utils import gather_object

    names = gather_object([os.path.basename(choice)])
    return min(names, key=lambda name: int(name.rpartition("-")[2]))


def find_last_whole(checkpoints: list[str]) -> str | None:
    """Of `checkpoints`, which are oldest first. One that only seems to lack a share is better than none."""
    whole = (path for rules in ([missing_share], []) for path in reversed(checkpoints) if not find_flaw(path, *rules))
    return next(whole, None)


def _unseal(checkpoint: Path, seals: Sequence[str]) -> None:
    for name in (STATE_NAME, *seals):
        (checkpoint / name).unlink(missing_ok=True)


def move_aside(checkpoint: str, seals: Sequence[str] = ()) -> None:
    """
    Makes sure that writing into `checkpoint` neither spoils a whole save, nor looks finished before it is. `seals` names
    the files that, like the state, vouch for one save and must not outlive it.
    """
    path = Path(checkpoint)
    if find_flaw(path):
        _unseal(path, seals)
        return
    aside = path.with_name(_REPLACED + path.name)
    shutil.rmtree(aside, ignore_errors=True)
    try:
        path.rename(aside)
    except OSError as error:  # Some object stores cannot rename a folder.
        logger.warning_once(f"Overwriting a checkpoint in place, because it cannot be moved aside: {error}")  # type: ignore[attr-defined]
        _unseal(path, seals)
    path.mkdir(exist_ok=True)


def await_move(checkpoint: str, rank: int) -> None:
    """Keeps a process that does not call `move_aside` from writing into an earlier save that is about to be moved."""
    path, deadline = Path(checkpoint), time.monotonic() + _SECONDS_FOR_OTHER_PROCESSES
    earlier = (path / f"rng_state_{rank}.pth", path / "rng_state.pth")
    # The folder may go away while it is being examined.
    with suppress(FileNotFoundError):
        while any(map(Path.exists, earlier)) and not find_flaw(path) and time.monotonic() < deadline:
            time.sleep(0.05)


def clear_aside(checkpoint: str, world_size: int, seals: Sequence[str] = ()) -> None:
    """Clears away what `move_aside` moved aside, now or before a kill."""
    path = Path(checkpoint)
    # Not a barrier: the processes may save at different steps, on a signal, or some may not save at all.
    deadline = time.monotonic() + _SECONDS_FOR_OTHER_PROCESSES
    while world_size > 1 and _is_awaiting_others(path) and time.monotonic() < deadline:
        time.sleep(0.05)
    for aside in path.parent.glob(f"{_REPLACED}checkpoint-*"):
        original = aside.with_name(aside.name.removeprefix(_REPLACED))
        if find_flaw(original) and not find_flaw(aside):
            shutil.rmtree(original, ignore_errors=True)
            aside.rename(original)
            continue
        # Overwriting in place would have kept the files that only callbacks and subclasses know of.
        _unseal(aside, seals)
        for entry in sorted(aside.rglob("*")):
            target = original / entry.relative_to(aside)
            if target.parent.is_dir() and not os.path.lexists(target):
                entry.rename(target)
        shutil.rmtree(aside, ignore_errors=True)


def _is_awaiting_others(checkpoint: Path) -> bool:
    # In this order, a file that another process begins in between is either missing or cut short.
    flaws = missing_share(checkpoint), find_flaw(checkpoint)
    return any(flaw and flaw.file.startswith("rng_state") for flaw in flaws)
