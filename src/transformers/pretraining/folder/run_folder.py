"""
Changes a run's folder in steps that a kill cannot spoil.

Whatever moves or deletes files is first written into the record as pending, so the next start can complete it.
"""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

from filelock import BaseFileLock

from ...trainer_resume.whole_checkpoints import find_flaw
from ...utils.durable_files import checksum, sync
from ..console import say, warn
from .lock import LOCK_NAMES, acquire_lock
from .names import (
    CARD_NAME,
    EARLIER_NAME,
    PLOT_NAME,
    RECORD_NAME,
    RESULT_NAMES,
    STATE_NAME,
    WORK_NAME,
    checkpoints_in,
    files_in,
)
from .record import RunRecord, Stage


# They describe a model without being part of it, so they can do with another name.
_DESCRIPTIONS = (CARD_NAME, PLOT_NAME)


class RunFolder:
    """The folder of one run, of any kind. Only the process that has locked it moves or deletes anything in it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.work = path / WORK_NAME
        self.staging = self.work / "staging"
        self._lock: BaseFileLock | None = None
        self._created: list[Path] = []
        self._lasting: set[Path] = set()

    @property
    def is_locked(self) -> bool:
        return self._lock is not None

    @cached_property
    def found(self) -> RunRecord | None:
        """The record that was in the folder when it was locked or, until then, first looked at."""
        return RunRecord.peek(self.path)

    def lock(self) -> bool:
        """Returns whether no other run is using the folder."""
        created = [folder for folder in (self.work, self.path, *self.path.parents) if not folder.exists()]
        self.work.mkdir(parents=True, exist_ok=True)
        self._lock, self._created = acquire_lock(self.work), created
        vars(self).pop("found", None)
        return self.is_locked

    def release(self) -> None:
        """Unlocks the folder. If the run has written nothing, it leaves no trace."""
        if self._lock is None:
            return
        with contextlib.suppress(OSError):
            if self._created and {*os.listdir(self.work)} <= {*LOCK_NAMES} and not (self.path / RECORD_NAME).exists():
                for name in LOCK_NAMES:
                    (self.work / name).unlink(missing_ok=True)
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

        If it `replaces` a finished run, the checkpoints and results which that one wrote are deleted, and its model
        stays until there is a new one. So are saves that never ended. All else that is in the way moves into `_earlier`.
        """
        earlier = self.found
        record.files = dict(earlier.files) if earlier else {}
        record.checkpoints = (earlier.checkpoints if earlier else {}) | record.checkpoints
        own = [name for name in record.files if self._is_own(name, record)]
        later = [path.name for path, saved_at in checkpoints_in(self.path).items() if replaces or saved_at > step]
        written = [name for name in later if self._is_own_checkpoint(name, record)]
        saves = saves_in(self.path)
        deleted = [name for name in written if record.checkpoints[name] is None and self.path / name not in saves]
        kept = own if earlier and earlier.stage != "training" else []
        if replaces and earlier and earlier.stage == "finished":
            deleted = [*written, *(name for name in own if name in (*RESULT_NAMES, *_DESCRIPTIONS, STATE_NAME))]
            kept = []
            if written:
                warn(f"Deleting the checkpoints of the earlier run in {self.path}: {len(written)} in all.")
        record.pending = {"delete": deleted}
        if kept := [name for name in later if name not in deleted] + kept:
            aside = self._new_aside()
            if earlier:
                paths = {flag: [os.path.join("..", "..", p) for p in ps] for flag, ps in earlier.paths.items()}
                replace(earlier, paths=paths).save(aside)
            record.pending |= {"set_aside": kept, "into": [aside.name]}
            what = "The earlier run's work" if replaces else f"What was saved after step {step:,}"
            say(f"{what} is now in {aside}. Delete it if it is not needed.")
        self._commit(record)

    def begin_checkpoint(self, record: RunRecord, name: str) -> None:
        """Claims the folder `name`, before anything is saved into it."""
        if (self.path / name).exists() and not self._is_own_checkpoint(name, record):
            (self.path / name).rename((aside := self._new_aside()) / name)
            warn(f"{self.path / name} is not as this run wrote it. It has been kept as {aside / name}.")
        if not (self.path / name).exists():
            record.checkpoints[name] = None
        self._save(record)

    def note_checkpoint(self, record: RunRecord, name: str) -> None:
        """Lists the files that the save has written. No other is ever deleted from that folder."""
        if (files := files_in(self.path / name)) != record.checkpoints.get(name):
            record.checkpoints[name] = files
            self._save(record)

    def rotate(self, record: RunRecord, limit: int, needed: Collection[str]) -> None:
        """Deletes the run's oldest checkpoints beyond `limit`, except those that are `needed`."""
        own = [path.name for path in checkpoints_in(self.path) if self._is_own_checkpoint(path.name, record)]
        if surplus := [name for name in own if name not in needed][: max(len(own) - limit, 0)]:
            record.pending = {"delete": surplus}
            self._commit(record)

    def publish(self, record: RunRecord, stage: Stage, is_whole: bool = False) -> None:
        """
        Moves the files in `staging` into the folder, each at once, and brings the run to `stage`.

        If they are the whole model (`is_whole`), the files of the model before it are deleted.
        """
        sync(*self.staging.iterdir())
        for name in _DESCRIPTIONS:
            if (self.staging / name).exists() and (self.path / name).exists() and not self._is_own(name, record):
                (self.staging / name).rename(self.staging / f"run_{name}")
                if f"run_{name}" not in record.files:
                    warn(f"{self.path / name} was not written by this run, so it stays. The run's is run_{name}.")
        # Whoever finds the weights finds the rest.
        names = sorted(os.listdir(self.staging), key=lambda name: (".safetensors" in name, name))
        if is_whole:
            record.files = {name: each for name, each in record.files.items() if self._is_own(name, record)}
        stale = [name for name in record.files if is_whole and name not in names]
        record.stage, record.pending = stage, {"delete": stale, "publish": names}
        self._commit(record)

    def publish_score(self, record: RunRecord) -> None:
        """Like `publish`, for a run that only scores a model. Results other than its own move into `_earlier`."""
        earlier = self.found
        if earlier and earlier.trains:
            # The folder stays that run's.
            self._move_in([name for name in os.listdir(self.staging) if name != "all_results.json"], record)
            return
        record.files = earlier.files if earlier and earlier.flags == record.flags else {}
        self.publish(record, "finished")

    def settle(self, record: RunRecord | None) -> None:
        """Does what `record` has pending. Any part of it may have been done already."""
        if record is None or not (pending := record.pending):
            return
        for name in pending.get("delete", ()):
            _remove(self.path / name, record.checkpoints.pop(name, None))
            record.files.pop(name, None)
        for name in pending.get("set_aside", ()):
            if (self.path / name).exists():
                (self.path / name).rename(self.path / EARLIER_NAME / pending["into"][0] / name)
            record.files.pop(name, None)
            record.checkpoints.pop(name, None)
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

    def stage_results(self, split: str, metrics: dict[str, Any]) -> None:
        text = json.dumps(metrics, indent=4, sort_keys=True)
        (self.staging / f"{split}_results.json").write_text(text, encoding="utf-8")

    def finish(self, record: RunRecord) -> None:
        """Marks the run as finished, and clears away its scratch files."""
        for path in self.work.iterdir():
            if path.name not in LOCK_NAMES and path not in self._lasting:
                _remove(path)
        record.stage = "finished"
        record.save(self.path)

    def _is_own(self, name: str, record: RunRecord) -> bool:
        """Whether the file is there, and as a run wrote it."""
        path = self.path / name
        return name in record.files and path.is_file() and record.files[name] in (None, checksum(path))

    def _is_own_checkpoint(self, name: str, record: RunRecord) -> bool:
        """One from which files were taken has been kept for some purpose, and is the user's from then on."""
        path = self.path / name
        if name not in record.checkpoints or not path.is_dir() or path.is_symlink():
            return False
        return {*(record.checkpoints[name] or ())} <= {*files_in(path)}

    def _save(self, record: RunRecord) -> None:
        if getattr(self._lock, "compromise", None):
            raise ValueError(
                f"This run stood still for so long that another may have taken {self.path}. Start it again."
            )
        record.save(self.path)

    def _commit(self, record: RunRecord) -> None:
        self._save(record)
        self.settle(record)

    def _new_aside(self) -> Path:
        folders = (self.path / EARLIER_NAME / str(number) for number in count(1))
        aside = next(folder for folder in folders if not folder.exists())
        aside.mkdir(parents=True)
        return aside


def saves_in(folder: Path) -> list[Path]:
    """The checkpoints that have something to lose, oldest first: their saves got to the end. They may be damaged."""
    flaws = {path: path.is_dir() and find_flaw(path) for path in checkpoints_in(folder)}
    return [path for path, flaw in flaws.items() if not (flaw and flaw.kind == "unsaved")]


def find_damaged_result(folder: Path, record: RunRecord) -> str | None:
    """How the model or the results in `folder` differ from what the run saved, if they do."""
    # A person may edit or delete these, and a later score may replace the two splits' results.
    free = (*_DESCRIPTIONS, *(f"run_{name}" for name in _DESCRIPTIONS), "training_args.bin", *RESULT_NAMES[1:3])
    for name, expected in record.files.items():
        if name not in free and not (folder / name).is_file():
            return f"{name} is missing"
        if name not in free and expected and checksum(folder / name) != expected:
            return f"{name} is not as the run saved it"
    return flaw.reason if None in record.files.values() and (flaw := find_flaw(folder)) else None


def require_sound_weights(folder: Path, record: RunRecord) -> None:
    """For using a run's model. Its config and its tokenizer may have been edited for that."""
    for name, expected in record.files.items():
        if (
            name.endswith(".safetensors")
            and expected
            and (folder / name).is_file()
            and checksum(folder / name) != expected
        ):
            raise ValueError(
                f"{folder / name} is not as the run saved it. Use one of its checkpoints or, if the change is meant, "
                f"delete {folder / RECORD_NAME}."
            )


def _remove(path: Path, only: list[str] | None = None) -> None:
    """A folder that has other files than `only` stays, with those."""
    if not path.is_dir() or path.is_symlink():
        path.unlink(missing_ok=True)
    elif only is None or {*files_in(path)} <= {*only}:
        shutil.rmtree(path)
    else:
        for name in {*files_in(path)} & {*only}:
            (path / name).unlink()
