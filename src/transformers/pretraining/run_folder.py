"""
Changes a run's folder in steps that a kill cannot spoil.

Whatever moves or deletes files is first written into the record as pending, so the next start can complete it.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from ..utils.durable_files import checksum, sync
from .outputs import (
    CARD_NAME,
    EARLIER_NAME,
    PLOT_NAME,
    RECORD_NAME,
    RESULT_NAMES,
    STATE_NAME,
    WORK_NAME,
    checkpoints_in,
)
from .record import RunRecord, Stage
from .report import say, warn


# They describe a model without being part of it, so they can do with another name.
_DESCRIPTIONS = (CARD_NAME, PLOT_NAME)


class RunFolder:
    """The folder of one run. Only the process that has locked it moves or deletes anything in it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.work = path / WORK_NAME
        self.staging = self.work / "staging"
        self._lock: FileLock | None = None
        self._created: list[Path] = []
        self._lasting: set[Path] = set()

    @property
    def is_locked(self) -> bool:
        return self._lock is not None

    def lock(self) -> bool:
        """Returns whether no other run is using the folder. The lock ends with the process, however that ends."""
        created = [folder for folder in (self.work, self.path, *self.path.parents) if not folder.exists()]
        self.work.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.work / "lock", thread_local=False)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            return False
        self._lock, self._created = lock, created
        return True

    def release(self) -> None:
        """Unlocks the folder. If the run has written nothing, it leaves no trace."""
        if self._lock is None:
            return
        with contextlib.suppress(OSError):
            if self._created and os.listdir(self.work) == ["lock"] and not (self.path / RECORD_NAME).exists():
                (self.work / "lock").unlink()
                for folder in self._created:
                    folder.rmdir()
        self._lock.release()
        self._lock = None

    def prepared(self, name: str, write: Callable[[Path], object], lasts: bool = False) -> Path:
        """
        A folder that `write` has filled, now or before a restart. `name` must change with all that it depends on.

        Unless it `lasts`, for a run that is made longer, it is deleted when the run finishes.
        """
        target = self.work / name
        self._lasting |= {target} if lasts else set()
        if not target.exists():
            self.work.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.work) as scratch:
                draft = Path(scratch, name)
                draft.mkdir()
                write(draft)
                sync(*draft.iterdir())
                try:
                    draft.rename(target)
                except OSError:
                    if not target.exists():  # Otherwise another node was faster.
                        raise
        return target

    def take_over(self, record: RunRecord, step: int, replaces: bool) -> None:
        """
        Makes `record` the run in this folder, going on from `step`.

        If it `replaces` another run, that one's checkpoints and results are deleted, and its model stays until there
        is a new one. Otherwise nothing whole is deleted: what came after `step` moves into `_earlier`.
        """
        earlier = RunRecord.peek(self.path)
        record.files = dict(earlier.files) if earlier else {}
        own = [name for name in record.files if self._is_own(name, record)]
        checkpoints = checkpoints_in(self.path)
        if replaces:
            results = [name for name in own if name in (*RESULT_NAMES, *_DESCRIPTIONS, STATE_NAME)]
            record.pending = {"delete": [*(path.name for path in checkpoints), *results]}
            if checkpoints:
                warn(f"Deleting the checkpoints of the earlier run in {self.path}: {len(checkpoints)} in all.")
        else:
            later = [path for path, saved_at in checkpoints.items() if saved_at > step]
            torn = [path.name for path in later if is_torn(path)]
            kept = [path.name for path in later if path.name not in torn]
            kept += own if earlier and earlier.stage != "training" else []
            record.pending = {"delete": torn}
            if kept:
                aside = self._new_aside()
                if earlier:
                    paths = {flag: [os.path.join("..", "..", p) for p in ps] for flag, ps in earlier.paths.items()}
                    replace(earlier, paths=paths).save(aside)
                record.pending |= {"set_aside": kept, "into": [aside.name]}
                say(f"What the run had saved after step {step:,} is now in {aside}. Delete it if it is not needed.")
        record.save(self.path)
        self.settle(record)

    def publish(self, record: RunRecord, stage: Stage, is_whole: bool = False) -> None:
        """
        Moves the files in `staging` into the folder, each at once, and brings the run to `stage`.

        If they are the whole model (`is_whole`), the files of the model before it are deleted.
        """
        sync(*self.staging.iterdir())
        for name in _DESCRIPTIONS:
            if (self.staging / name).exists() and (self.path / name).exists() and not self._is_own(name, record):
                (self.staging / name).rename(self.staging / f"run_{name}")
                warn(f"{self.path / name} was not written by this run, so it stays. The run's is run_{name}.")
        # Whoever finds the weights finds the rest.
        names = sorted(os.listdir(self.staging), key=lambda name: (".safetensors" in name, name))
        stale = [name for name in record.files if is_whole and name not in names and self._is_own(name, record)]
        record.stage, record.pending = stage, {"delete": stale, "publish": names}
        record.save(self.path)
        self.settle(record)

    def publish_score(self, record: RunRecord) -> None:
        """Like `publish`, for a run that only scores a model. Results other than its own move into `_earlier`."""
        earlier = RunRecord.peek(self.path)
        if earlier and earlier.trains:
            # The folder stays that run's.
            self._move_in([name for name in os.listdir(self.staging) if name != "all_results.json"], record)
            return
        record.files = earlier.files if earlier and earlier.flags == record.flags else {}
        self.publish(record, "finished")

    def settle(self, record: RunRecord) -> None:
        """Does what `record` has pending. Any part of it may have been done already."""
        pending = record.pending
        if not pending:
            return
        for name in pending.get("delete", ()):
            _remove(self.path / name)
            record.files.pop(name, None)
        for name in pending.get("set_aside", ()):
            if (self.path / name).exists():
                (self.path / name).rename(self.path / EARLIER_NAME / pending["into"][0] / name)
            record.files.pop(name, None)
        self._move_in(pending.get("publish", []), record)
        sync(self.path)
        record.pending = {}
        record.save(self.path)

    def _move_in(self, names: list[str], record: RunRecord) -> None:
        aside = None
        for name in names:
            source, target = self.staging / name, self.path / name
            if source.exists():
                if target.exists() and not self._is_own(name, record) and checksum(target) != checksum(source):
                    aside = aside or self._new_aside()
                    target.rename(aside / name)
                    warn(f"{target} was not written by this run. It has been kept as {aside / name}.")
                source.replace(target)
            record.files[name] = checksum(target)

    def clear_staging(self) -> None:
        _remove(self.staging)
        self.staging.mkdir()

    def finish(self, record: RunRecord) -> None:
        """Marks the run as finished, and clears away its scratch files."""
        for path in self.work.iterdir():
            if path.name != "lock" and path not in self._lasting:
                _remove(path)
        record.stage = "finished"
        record.save(self.path)

    def _is_own(self, name: str, record: RunRecord) -> bool:
        """Whether the file is there, and as a run wrote it."""
        path = self.path / name
        return name in record.files and path.is_file() and record.files[name] in (None, checksum(path))

    def _new_aside(self) -> Path:
        folders = (self.path / EARLIER_NAME / str(number) for number in count(1))
        aside = next(folder for folder in folders if not folder.exists())
        aside.mkdir(parents=True)
        return aside


def is_torn(checkpoint: Path) -> bool:
    """Whether the save never got as far as its last file, so that there is nothing in it to lose."""
    state = checkpoint / STATE_NAME
    return checkpoint.is_dir() and not (state.is_file() and state.stat().st_size)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
