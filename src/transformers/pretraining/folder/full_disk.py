"""Turns what a library raises on a full disk into one message."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from .names import EARLIER_NAME
from .run_folder import saves_in


_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_TRIAL_BYTES = 2**20


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _nearest(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if path.is_dir())


def _lack_of_room(error: Exception, folder: Path) -> int | None:
    """The system's number for it. Libraries in Rust only quote the system's words, and torch gives no reason."""
    for cause in _causes(error):
        for number in _NO_ROOM:
            if getattr(cause, "errno", None) == number or os.strerror(number) in str(cause):
                return number
    try:
        if isinstance(error, RuntimeError):
            with tempfile.TemporaryFile(dir=_nearest(folder)) as trial:
                trial.write(bytes(_TRIAL_BYTES))
    except OSError as failure:
        return failure.errno if failure.errno in _NO_ROOM else None
    return None


def _megabytes(*folders: Path) -> str:
    size = 0
    for file in (file for folder in folders for file in folder.rglob("*")):
        with suppress(OSError):
            size += file.stat().st_size
    return f"{size / 1e6:,.1f} MB"


def explain_full_disk(error: Exception, folder: Path, cache: Path) -> OSError | None:
    """The error to raise in place of `error`, if that comes from a full disk. The run writes to `folder` and `cache`."""
    if (number := _lack_of_room(error, folder)) is None:
        return None
    whole = saves_in(folder)
    free = [f"{shutil.disk_usage(_nearest(path)).free / 1e6:,.1f} MB for {path}" for path in (folder, cache)]
    spare = [f"the checkpoints before {whole[-1].name} ({_megabytes(*whole[:-1])})"] if whole[1:] else []
    spare += [f"{path} ({_megabytes(path)})" for path in [folder / EARLIER_NAME] if path.is_dir()]
    spare += [f"the text that other runs have cached in {cache}"]
    lines = [f"The run cannot write: {os.strerror(number)}. There are {' and '.join(free)}."]
    lines += [f"Free some space{f' ({_megabytes(whole[-1])} for each checkpoint to come)' if whole else ''}."]
    lines += [f"This run can do without {', and without '.join(spare)}."]
    lines += [f"Then the same command {f'goes on from {whole[-1].name}' if whole else 'starts it again'}."]
    if whole:
        lines += [f"To keep fewer checkpoints, add --resume_from_checkpoint {folder} --save_total_limit 2."]
    explained = OSError(" ".join(lines))
    explained.errno = number
    return explained
