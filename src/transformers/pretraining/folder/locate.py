"""Decides where a command writes, and what is left for it to do there. It deletes nothing and replaces nothing."""

from dataclasses import dataclass, replace
from pathlib import Path

from ...trainer_resume.checkpoints import check_checkpoint, find_whole_checkpoint
from ..console import say, warn
from ..settings.defaults import with_defaults
from ..settings.flags import Flags, passing_flags, without
from ..settings.inputs import Inputs
from .amend import Amendment
from .free_folders import HOLDS_A_RUN, IN_USE, alternatives, claim, existing_alternatives
from .input_digests import InputDigests
from .names import (
    STATE_NAME,
    checkpoint_name,
    checkpoint_step,
    checkpoints_in,
    relative_path,
)
from .record import RunRecord
from .run_folder import RunFolder, find_damaged_result, saves_in
from .start import Start, default_folder, saved_step, start_anew


_OVERWRITE = " To write there anyway, pass --overwrite_output_dir."
_WAYS_IN = {IN_USE: "", HOLDS_A_RUN: f" To continue that run, pass --resume_from_checkpoint true.{_OVERWRITE}"}


@dataclass
class _ResumePoint:
    """What `--resume_from_checkpoint` names: a run's folder, one of its checkpoints, or a checkpoint on its own."""

    folder: RunFolder | None
    checkpoint: Path | None

    @property
    def home(self) -> Path:
        """Where its record is: in the run's folder, which knows of later changes, or else in the checkpoint."""
        is_of_run = self.folder is not None and (self.checkpoint is None or self.folder.found)
        return self.folder.path if self.folder and is_of_run else Path(self.checkpoint or "")

    def record(self) -> RunRecord | None:
        return (self.folder and self.folder.found) or RunRecord.load(self.home)


def _absolute(path: str) -> Path:
    return Path(path).expanduser().resolve()


def _before_decay(folder: Path, record: RunRecord) -> Path:
    return folder / checkpoint_name(record.decay[0])


def _are_alike(before: Flags, now: Flags) -> bool:
    return without(before, passing_flags(before)) == without(now, passing_flags(now))


class Locator:
    """Finds the `Start` of one command. Afterwards its folder is locked, unless there is nothing left to do."""

    def __init__(self, inputs: Inputs) -> None:
        self.inputs, self.flags = inputs, inputs.flags
        self._folders: dict[Path, RunFolder] = {}
        self.resumed = self._resume_point()
        is_in_place = self.resumed and self.resumed.folder and "output_dir" not in self.flags
        self.wanted = self.resumed.folder.path if is_in_place else self._named_folder()  # type: ignore[union-attr]
        self.overwrites = bool(self.flags.get("overwrite_output_dir"))
        self.resumes_in_place = bool(self.resumed and self.resumed.folder is self.folder(self.wanted))

    def folder(self, path: Path) -> RunFolder:
        return self._folders.setdefault(path, RunFolder(path))

    def release(self, but: Path | None = None) -> None:
        for path in self._folders.keys() - {but}:
            self._folders[path].release()

    def _named_folder(self) -> Path:
        return _absolute(self.flags["output_dir"] if "output_dir" in self.flags else default_folder(self.inputs))

    def _resume_point(self) -> _ResumePoint | None:
        if not (named := self.flags.get("resume_from_checkpoint")):
            return None
        path = self._named_folder() if named == "true" else _absolute(named)
        if checkpoint_step(path.name) is not None:
            return _ResumePoint(self.folder(path.parent), path)
        record, has_state = self.folder(path).found, (path / STATE_NAME).is_file() and not checkpoints_in(path)
        if named != "true" and (record.stage == "checkpoint" if record else has_state):
            return _ResumePoint(None, path)
        return _ResumePoint(self.folder(path), None)

    def recorded_flags(self) -> Flags:
        """Those of the run that the command resumes, as far as this process can see it."""
        record = self.folder(self.resumed.home).found if self.resumed else None
        return record.flags if record else {}

    def locate(self) -> Start:
        """The command's own earlier run, or else the run that it resumes by name, or else a new one."""
        if self.wanted.is_file():
            raise ValueError(f"--output_dir {self.wanted} is a file. Name a folder.")
        if self.resumed and self.resumed.checkpoint == self.wanted:
            raise ValueError(f"--output_dir {self.wanted} is the checkpoint to resume from. Name another folder.")
        if self.resumed and (record := self.folder(self.resumed.home).found) and record.kind != "pretraining":
            raise ValueError(f"{self.resumed.home} is a fine-tuning run. Its own `finetune` command continues it.")
        outdated = []
        for folder in map(self.folder, existing_alternatives(self.wanted)):
            if (record := folder.found) and self._has_this_command(folder.path, record):
                if changed := self._changed_inputs(folder.path, record):
                    outdated.append((folder, record, changed))
                elif start := self._go_on(folder, None):
                    return start
        for each in outdated:
            self._leave_outdated(*each)
        if self.resumed and self.resumes_in_place:
            if not self.resumed.record() and not checkpoints_in(self.wanted):
                raise _nothing_to_resume(self.wanted)
            if start := self._go_on(self.folder(self.wanted), self.resumed.checkpoint):
                return start
        return self._begin()

    def _has_this_command(self, path: Path, record: RunRecord) -> bool:
        inputs = self.inputs
        if record.stage == "checkpoint" or not record.pretrains or record.objects != inputs.objects:
            return False
        if path != self.wanted and record.asked_for != self.wanted.name:
            return False
        if self.resumed:
            return _are_alike(record.command, inputs.command)
        if not _are_alike(record.flags, inputs.run_flags):
            return False
        is_finished = record.stage == "finished"
        if is_finished and len(record.history) > 1 and not _are_alike(record.command, inputs.command):
            # It ended under these flags, but began under others.
            return False
        # A job that is started again must not replace itself, though its command says to overwrite.
        return not self.overwrites or (record.overwrote and not is_finished)

    def _changed_inputs(self, path: Path, record: RunRecord) -> list[str]:
        """What keeps a command that has the run's flags from being that run. A resume by name is `Amendment`'s to judge."""
        if self.resumed:
            return []
        contents = InputDigests(self.inputs, self.flags, path)
        return contents.doubted_since(record) if record.stage == "finished" else contents.changed_since(record)

    def _leave_outdated(self, folder: RunFolder, record: RunRecord, changed: list[str]) -> None:
        """Stops if the user may expect the run in `folder` to go on, since starting from step 0 could waste days."""
        path, names = folder.path, " and the ".join(changed)
        if record.stage == "finished":
            say(f"The {names} may have changed since the run in {path}, so its result is not used.")
        elif saves_in(path) and folder.lock():
            copied = (
                " Large streamed files also count as changed if their times are." if "streaming" in self.flags else ""
            )
            raise ValueError(
                f"The {names} changed since the unfinished run in {path} was last started.{copied} To go on from its "
                f"checkpoint with what there is now, pass --resume_from_checkpoint {path}. To start anew, pass another "
                "--output_dir."
            )

    def _go_on(self, folder: RunFolder, named: Path | None) -> Start | None:
        """Continues the run in `folder` from its checkpoint `named`, or from where it is. `None` if it is running."""
        path = folder.path
        if (record := folder.found) and record.stage == "finished" and not record.pending:
            # Without a lock, which would be a change to the folder.
            if start := self._without_training(path, record, named):
                return start
        if not folder.lock():
            return None
        folder.settle(record := folder.found)
        if record and record.stage != "training" and (start := self._without_training(path, record, named)):
            return start
        if record and record.branched_from and not named and not saves_in(path):
            named = (path / record.branched_from).resolve()
        point = _ResumePoint(folder, named)
        checkpoint = self._checkpoint(point, may_be_none=record is not None and record.stage == "training")
        start = self._resume(point, checkpoint, path)
        say(f"Continuing the run in {path} from {Path(checkpoint).name if checkpoint else 'its first step'}.")
        return start

    def _without_training(self, path: Path, record: RunRecord, named: Path | None) -> Start | None:
        """The start of a run whose model is saved, unless the command asks for more steps."""
        if not record.trains:
            raise _nothing_to_resume(path)
        goes_back = named is not None and (checkpoint_step(named.name) or 0) < record.step
        amendment = Amendment(record, path, self.inputs)
        if goes_back or amendment.lengthens or (record.was_stopped and self.resumed):
            return None
        if self.resumed and not named and amendment.extends and _before_decay(path, record).is_dir():
            return None
        amendment.refuse_on_trained_run()
        if damage := find_damaged_result(path, record):
            if named is not None:
                return None
            raise _damaged(path, damage)
        if record.stage == "finished":
            return Start(path, record, record.plan | self.flags, stage="finished")
        say(f"The model in {path} is trained already. Going on with its evaluation.")
        return replace(amendment.start(path, record.step), stage="trained")

    def _checkpoint(self, point: _ResumePoint, may_be_none: bool = False) -> str | None:
        if point.checkpoint is not None:
            if not point.checkpoint.is_dir():
                raise _nothing_to_resume(point.checkpoint)
            check_checkpoint(str(point.checkpoint))
            return str(point.checkpoint)
        newest = find_whole_checkpoint(point.home)
        if newest is None and (not may_be_none or (self.resumed and saves_in(point.home))):
            raise _nothing_to_resume(point.home)
        record = point.record()
        is_decaying = self.resumed and record and record.decay and saved_step(newest) > record.decay[0]
        if record and is_decaying and Amendment(record, point.home, self.inputs).extends:
            if (steady := _before_decay(point.home, record)).is_dir():
                check_checkpoint(str(steady))
                say(f"The run goes back to step {record.decay[0]:,}, the last before its learning rate decayed.")
                return str(steady)
            warn(f"The run has no {steady.name}, from before its decay, so its learning rate jumps back up.")
        return newest

    def _resume(self, point: _ResumePoint, checkpoint: str | None, path: Path) -> Start:
        record, home = point.record(), point.home
        if record is None and checkpoint:
            record = self.folder(home := Path(checkpoint)).found
        if record is None:
            return start_anew(self.inputs, path, checkpoint)
        return replace(Amendment(record, home, self.inputs).start(path, saved_step(checkpoint)), checkpoint=checkpoint)

    def _begin(self) -> Start:
        """A new run, or a branch of one that is elsewhere."""
        point, checkpoint = self.resumed, None
        if point:
            if (record := point.record()) and record.pending.keys() & {"set_aside", "delete"}:
                raise ValueError(f"The run in {point.home} was cut off while tidying up. Resume it there first.")
            checkpoint = self._checkpoint(point)
        trains = bool(point) or with_defaults(self.inputs.run_flags, self.inputs.objects)["do_train"]
        path, replaces = self.wanted, self.overwrites and not self.resumes_in_place
        if why := claim(self.folder(path), trains, replaces):
            replaces = False
            path = next(each for each in alternatives(self.wanted) if not claim(self.folder(each), trains, replaces))
            warn(f"{self.wanted} {why}, so this run writes to {path}.{_WAYS_IN.get(why, _OVERWRITE)}")
        self.folder(path).settle(self.folder(path).found)
        if replaces and trains:
            self._spare_inputs(path)
        start = self._resume(point, checkpoint, path) if point else start_anew(self.inputs, path)
        record = replace(
            start.record, asked_for=self.wanted.name, overwrote=self.overwrites, checkpoints={}, tracked_as={}
        )
        if checkpoint:
            record.branched_from = relative_path(checkpoint, path)
            say(f"Continuing from {checkpoint}, in {path}.")
        return replace(start, record=record, replaces=replaces)

    def _spare_inputs(self, path: Path) -> None:
        for name, value in self.inputs.run_flags.items():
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
