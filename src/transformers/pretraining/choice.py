"""Decides where a command writes, and what is left for it to do there. It deletes nothing and replaces nothing."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from ..trainer_resume.checkpoints import check_checkpoint, find_whole_checkpoint
from .changes import Amendment
from .contents import Contents
from .flags import Flags, hardware_flags, without
from .outputs import (
    RECORD_NAME,
    RESULT_NAMES,
    STATE_NAME,
    checkpoint_step,
    checkpoints_in,
    is_output_file,
    relative_path,
)
from .plan import DEFAULT_OUTPUT_DIR, derive
from .record import RunRecord, Stage
from .report import say, warn
from .request import Request
from .resolving import Resolved, resolve_anew
from .run_folder import RunFolder, find_damaged_result, is_torn


_HOLDS_A_RUN, _IN_USE = "holds an earlier run", "is in use by a run that is still going"
_OVERWRITE = " To write there anyway, pass --overwrite_output_dir."
_WAYS_IN = {_IN_USE: "", _HOLDS_A_RUN: f" To continue that run, pass --resume_from_checkpoint true.{_OVERWRITE}"}


@dataclass
class Start:
    """
    Attributes:
        path (`Path`): The run's folder.
        resolved (`Resolved`): The run's record from now on, and the values to run with.
        stage (`str`): What is done already.
        checkpoint (`str`, *optional*): Where training goes on from.
        replaces (`bool`): Whether what is in the folder is to be replaced.
    """

    path: Path
    resolved: Resolved
    stage: Stage = "training"
    checkpoint: str | None = None
    replaces: bool = False

    @property
    def step(self) -> int:
        return _step_of(self.checkpoint) if self.checkpoint else 0


@dataclass
class _Source:
    """What `--resume_from_checkpoint` names: a run's folder, one of its checkpoints, or a checkpoint on its own."""

    folder: Path | None
    checkpoint: Path | None

    @classmethod
    def of(cls, flags: Flags) -> "_Source | None":
        if not (named := flags.get("resume_from_checkpoint")):
            return None
        path = _absolute(flags.get("output_dir", DEFAULT_OUTPUT_DIR) if named == "true" else named)
        if checkpoint_step(path.name) is not None:
            return cls(path.parent, path)
        record = RunRecord.peek(path)
        has_state = (path / STATE_NAME).is_file() and not checkpoints_in(path)
        if named != "true" and (record.stage == "checkpoint" if record else has_state):
            return cls(None, path)
        return cls(path, None)

    def record(self) -> RunRecord | None:
        """The run's record, which knows of later changes, or else the checkpoint's copy."""
        if self.checkpoint is None:
            return RunRecord.load(self.folder or "")
        return (RunRecord.peek(self.folder) if self.folder else None) or RunRecord.load(self.checkpoint)

    def home(self) -> Path:
        """Where `record` is from."""
        is_of_run = self.folder is not None and (self.checkpoint is None or RunRecord.peek(self.folder))
        return Path((self.folder if is_of_run else self.checkpoint) or "")


def _absolute(path: str) -> Path:
    return Path(path).expanduser().resolve()


def _are_alike(before: Flags, now: Flags) -> bool:
    return without(before, hardware_flags(before)) == without(now, hardware_flags(now))


def _step_of(checkpoint: str | Path) -> int:
    return json.loads(Path(checkpoint, STATE_NAME).read_bytes())["global_step"]


def recorded_flags(flags: Flags) -> Flags:
    """Those of the run that `flags` resume, as far as this process can see it."""
    source = _Source.of(flags)
    record = RunRecord.peek(source.home()) if source else None
    return record.flags if record else {}


def _alternatives(wanted: Path) -> Iterator[Path]:
    """The siblings of `wanted`. Those of the working folder may be anybody's, so that one gets children."""
    if Path.cwd().is_relative_to(wanted):
        wanted = wanted / DEFAULT_OUTPUT_DIR
        yield wanted
    yield from (wanted.with_name(f"{wanted.name}-{number}") for number in count(2))


def _existing_alternatives(wanted: Path) -> Iterator[Path]:
    """With any gaps: one of them may have been deleted."""
    base = wanted / DEFAULT_OUTPUT_DIR if Path.cwd().is_relative_to(wanted) else wanted
    named = ((path.name.removeprefix(f"{base.name}-"), path) for path in base.parent.glob("*-*"))
    numbered = sorted((int(rest), path) for rest, path in named if rest != path.name and rest.isdecimal())
    return iter(dict.fromkeys([wanted, base, *(path for _, path in numbered)]))


def _obstacle(folder: Path, trains: bool) -> str | None:
    """Why a new run must not write into `folder`, as the end of a sentence."""
    if folder.is_file():
        return "is a file"
    record = RunRecord.peek(folder)
    names = sorted(path.name for path in folder.glob("*") if is_output_file(path.name))
    # A run that was cut off before its first checkpoint has nothing to lose.
    begun = [name for name, files in record.checkpoints.items() if files is None] if record else []
    saves = [path for path in checkpoints_in(folder) if not (path.name in begun and is_torn(path))]
    if not trains:
        # A score takes the place of the last one, and can stand beside a model that is no run's.
        names = [name for name in names if name in RESULT_NAMES and not (record and name in record.files)]
        return _HOLDS_A_RUN if saves or names or (record and record.trains) else None
    if saves or (names and record) or (record is None and (folder / RECORD_NAME).exists()):
        return _HOLDS_A_RUN
    return f"has files that a run would replace ({', '.join(names)})" if names else None


class Chooser:
    """Makes the `Start` of one request. Afterwards `folder` is locked, unless there is nothing left to do."""

    def __init__(self, request: Request) -> None:
        self.request, self.flags = request, request.flags
        self.source = _Source.of(self.flags)
        default = self.source.folder if self.source and self.source.folder else DEFAULT_OUTPUT_DIR
        self.wanted = _absolute(self.flags.get("output_dir", str(default)))
        self.overwrites = bool(self.flags.get("overwrite_output_dir"))
        self.folder: RunFolder | None = None

    def choose(self) -> Start:
        if self.wanted.is_file():
            raise ValueError(f"--output_dir {self.wanted} is a file. Name a folder.")
        source = self.source
        if source and source.checkpoint == self.wanted:
            raise ValueError(f"--output_dir {self.wanted} is the checkpoint to resume from. Name another folder.")
        outdated = {}
        for path in _existing_alternatives(self.wanted):
            if (record := RunRecord.peek(path)) and self._has_this_command(path, record):
                if changed := self._changed_inputs(path, record):
                    outdated[path] = record, changed
                elif start := self._go_on(path, None):
                    return start
        for path, (record, changed) in outdated.items():
            self._leave_outdated(path, record, changed)
        if source and source.folder == self.wanted:
            if not source.record() and not checkpoints_in(self.wanted):
                raise _nothing_to_resume(self.wanted)
            if start := self._go_on(self.wanted, source.checkpoint):
                return start
        return self._begin()

    def _has_this_command(self, path: Path, record: RunRecord) -> bool:
        request = self.request
        if record.stage == "checkpoint" or not record.trains or record.objects != request.objects:
            return False
        if path != self.wanted and record.asked_for != self.wanted.name:
            return False
        if self.source:
            return _are_alike(record.command, request.command)
        if not _are_alike(record.flags, request.run_flags):
            return False
        is_finished = record.stage == "finished"
        if is_finished and len(record.history) > 1 and not _are_alike(record.command, request.command):
            # It ended under these flags, but began under others.
            return False
        # A job that is started again must not replace itself, though its command says to overwrite.
        return not self.overwrites or (record.overwrote and not is_finished)

    def _changed_inputs(self, path: Path, record: RunRecord) -> list[str]:
        """What keeps a command that has the run's flags from being that run. A resume by name is `Amendment`'s to judge."""
        if self.source:
            return []
        contents = Contents(self.request, self.flags, path)
        return contents.doubted_since(record) if record.stage == "finished" else contents.changed_since(record)

    def _leave_outdated(self, path: Path, record: RunRecord, changed: list[str]) -> None:
        """Stops if the user may expect the run in `path` to go on, since starting from step 0 could waste days."""
        names = " and the ".join(changed)
        if record.stage == "finished":
            say(f"The {names} may have changed since the run in {path}, so its result is not used.")
        elif not all(map(is_torn, checkpoints_in(path))) and self._lock(path):
            copied = (
                " Large streamed files also count as changed if their times are." if "streaming" in self.flags else ""
            )
            raise ValueError(
                f"The {names} changed since the unfinished run in {path} was last started.{copied} To go on from its "
                f"checkpoint with what there is now, pass --resume_from_checkpoint {path}. To start anew, pass another "
                "--output_dir."
            )

    def _lock(self, path: Path) -> bool:
        folder = RunFolder(path)
        if is_locked := folder.lock():
            self.folder = folder
        return is_locked

    def _go_on(self, path: Path, named: Path | None) -> Start | None:
        """Continues the run in `path` from its checkpoint `named`, or from where it is. `None` if it is running."""
        record = RunRecord.peek(path)
        if record and record.stage == "finished" and not record.pending:
            # Without a lock, which would be a change to the folder.
            if start := self._without_training(path, record, named):
                return start
        if not self._lock(path):
            return None
        if (record := RunRecord.peek(path)) and self.folder:
            self.folder.settle(record)
            if record.stage != "training" and (start := self._without_training(path, record, named)):
                return start
        source = _Source(path, named)
        if record and record.branched_from and not named and all(map(is_torn, checkpoints_in(path))):
            source.checkpoint = (path / record.branched_from).resolve()
        checkpoint = self._checkpoint(source, may_be_none=record is not None and record.stage == "training")
        resolved = self._resolve(source, checkpoint, path)
        say(f"Continuing the run in {path} from {Path(checkpoint).name if checkpoint else 'its first step'}.")
        return Start(path, resolved, checkpoint=checkpoint)

    def _without_training(self, path: Path, record: RunRecord, named: Path | None) -> Start | None:
        """The start of a run whose model is saved, unless the request is for more steps."""
        if not record.trains:
            raise _nothing_to_resume(path)
        goes_back = named is not None and (checkpoint_step(named.name) or 0) < record.step
        amendment = Amendment(record, path, self.request)
        if goes_back or amendment.lengthens or (record.was_stopped and self.source):
            return None
        amendment.refuse_on_trained_run()
        if damage := find_damaged_result(path, record):
            if named is not None:
                return None
            raise _damaged(path, damage)
        if record.stage == "finished":
            return Start(path, Resolved(record, record.plan | self.request.flags), "finished")
        say(f"The model in {path} is trained already. Going on with its evaluation.")
        return Start(path, amendment.resolve(path, record.step), "trained")

    def _checkpoint(self, source: _Source, may_be_none: bool = False) -> str | None:
        if source.checkpoint is not None:
            if not source.checkpoint.is_dir():
                raise _nothing_to_resume(source.checkpoint)
            check_checkpoint(str(source.checkpoint))
            return str(source.checkpoint)
        folder = Path(source.folder or "")
        newest = find_whole_checkpoint(folder)
        has_damaged = not all(map(is_torn, checkpoints_in(folder)))
        if newest is None and (not may_be_none or (has_damaged and self.source)):
            raise _nothing_to_resume(folder)
        return newest

    def _resolve(self, source: _Source, checkpoint: str | None, path: Path) -> Resolved:
        record, home = source.record(), source.home()
        if record is None and checkpoint:
            record, home = RunRecord.peek(checkpoint), Path(checkpoint)
        if record is None:
            return resolve_anew(self.request, path, is_resumed=True, checkpoint=checkpoint)
        return Amendment(record, home, self.request).resolve(path, _step_of(checkpoint) if checkpoint else 0)

    def _begin(self) -> Start:
        """A new run, or a branch of one that is elsewhere."""
        source, checkpoint = self.source, None
        if source:
            if (record := source.record()) and record.pending.keys() & {"set_aside", "delete"}:
                raise ValueError(f"The run in {source.home()} was cut off while tidying up. Resume it there first.")
            checkpoint = self._checkpoint(source)
        trains = bool(source) or derive(self.request.run_flags, self.request.objects)["do_train"]
        replaces = self.overwrites and not (source and source.folder == self.wanted)
        path = self.wanted
        if why := self._claim(path, trains, replaces):
            replaces = False
            path = next(each for each in _alternatives(self.wanted) if not self._claim(each, trains, replaces))
            warn(f"{self.wanted} {why}, so this run writes to {path}.{_WAYS_IN.get(why, _OVERWRITE)}")
        if (earlier := RunRecord.peek(path)) and self.folder:
            self.folder.settle(earlier)
        if replaces and trains:
            self._spare_inputs(path)
        resolved = self._resolve(source, checkpoint, path) if source else resolve_anew(self.request, path)
        record = resolved.record
        record.asked_for, record.overwrote, record.checkpoints = self.wanted.name, self.overwrites, {}
        if checkpoint:
            record.branched_from = relative_path(checkpoint, path)
            say(f"Continuing from {checkpoint}, in {path}.")
        return Start(path, resolved, checkpoint=checkpoint, replaces=replaces)

    def _claim(self, path: Path, trains: bool, replaces: bool) -> str | None:
        """Locks `path` for a new run, or says why not."""
        record = RunRecord.peek(path)
        may_be_running = record is not None and record.stage != "finished"
        if not replaces and not may_be_running and (obstacle := _obstacle(path, trains)):
            return obstacle
        if not self._lock(path):
            return _IN_USE
        # Another run may have come and gone between the look and the lock.
        if not replaces and self.folder and (obstacle := _obstacle(path, trains)):
            self.folder.release()
            return obstacle
        return None

    def _spare_inputs(self, path: Path) -> None:
        for name, value in self.request.run_flags.items():
            for text in value if isinstance(value, list) else [value]:
                if isinstance(text, str) and checkpoints_in(path).keys() & {_absolute(text), *_absolute(text).parents}:
                    raise ValueError(f"--overwrite_output_dir would remove --{name} {text}. Use another --output_dir.")


class NothingToResume(ValueError):
    """Where a resume was asked for, there is no checkpoint."""


def _damaged(path: Path, damage: str) -> ValueError:
    newest = find_whole_checkpoint(path)
    repair = f"To make it again, pass --resume_from_checkpoint {newest}. " if newest else ""
    return ValueError(
        f"The run in {path} has done its steps, but {damage}. {repair}To train anew, pass --overwrite_output_dir or "
        "another --output_dir."
    )


def _nothing_to_resume(path: Path) -> ValueError:
    return NothingToResume(
        f"{path} holds no checkpoint that is whole. Leave out --resume_from_checkpoint to start afresh, or name a "
        "saved model in --model_name_or_path to train it further."
    )
