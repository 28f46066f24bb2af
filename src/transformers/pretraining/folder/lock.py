"""Keeps a second run out of a folder, but not one that follows a killed run."""

import errno
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from ..console import say


LOCK_NAMES = ("lock", "lease")
LEASE_SECONDS = 30.0
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def acquire_lock(folder: Path) -> BaseFileLock | None:
    """The operating system's lock, which ends with the process, or `None` if a living run has it."""
    lock = FileLock(folder / "lock", thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return None
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        return _acquire_lease(folder / "lease")
    return lock


def _acquire_lease(path: Path) -> BaseFileLock | None:
    """For a disk without `flock`. A run renews its lease, so any node can tell a dead run's by watching it."""
    lease = SoftFileLease(path, lease_duration=LEASE_SECONDS, thread_local=False)
    for patience in (0, 1.2 * LEASE_SECONDS):
        if patience:
            say(
                f"This disk has no locks. Waiting {patience:.0f} seconds to see whether a run still uses {path.parents[1]}."
            )
        try:
            lease.acquire(timeout=patience)
            return lease
        except Timeout:
            pass
    return None
