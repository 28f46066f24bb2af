"""Gives a command its place: its processes, its folder, and the stage that the run has reached there."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from .console import tolerant_console
from .distributed.common_start import agree_on_start
from .distributed.group import Processes
from .distributed.launch import launch_processes
from .distributed.replicas import Replicas
from .distributed.signals import children_ending_with_parent
from .folder.code_digest import unchanged_by_use
from .folder.full_disk import explain_full_disk
from .folder.locate import Locator
from .folder.names import cache_folder
from .folder.record import RunRecord
from .folder.run_folder import RunFolder, saves_in
from .folder.start import Start
from .settings.flags import Flags
from .settings.inputs import CODE, Inputs


@dataclass(frozen=True)
class Job:
    """One command at work on a run. All processes have the same `start`, and one on each disk has locked the `folder`."""

    inputs: Inputs
    start: Start
    folder: RunFolder
    replicas: Replicas

    @property
    def processes(self) -> Processes:
        return self.replicas.processes

    def with_plan(self, flags: Flags, **notes: Any) -> "Job":
        """With `flags` that had to wait for a measurement, and `notes` for the record. They hold for every resume."""
        record = replace(self.start.record, plan=self.start.record.plan | flags, **notes)
        return replace(self, start=replace(self.start, record=record, values=self.start.values | flags))

    def code(self, name: str) -> Any:
        """The user's own `model_class`, `transform` or `objective`, if the run has one."""
        return self.inputs.code(name, self.start.values)


@contextmanager
def open_job(inputs: Inputs) -> Iterator[Job]:
    """Holds the folder meanwhile. If the work is interrupted or the disk fills up, the error says how to go on."""
    locator, start = Locator(inputs), None
    launch = launch_processes(locator.recorded_flags() | inputs.flags)
    with ExitStack() as cleanup, tolerant_console(), children_ending_with_parent():
        processes = cleanup.enter_context(closing(Processes(range(launch.world_size), launch.process_index)))
        replicas = Replicas(processes, launch.local_process_index, locator.wanted)
        cleanup.callback(replicas.keepers.close)
        cleanup.callback(locator.release)
        try:
            start = agree_on_start(locator, replicas)
            job = Job(inputs, start, locator.folder(start.path), replicas)
            if start.stage != "finished":
                if replicas.keepers.rank >= 0 and not job.folder.is_locked and not job.folder.lock():
                    raise ValueError(f"{start.path} is in use by a run that is still going. Use another --output_dir.")
                for code in filter(None, (inputs.model, *map(job.code, CODE))):
                    cleanup.enter_context(unchanged_by_use(code))
            yield job
        except KeyboardInterrupt as interrupt:
            interrupt.args = (_how_to_continue(start),)
            raise
        except Exception as error:
            path, flags = (start.path, start.values) if start else (locator.wanted, inputs.flags)
            if explained := explain_full_disk(error, path, cache_folder(flags.get("cache_dir"))):
                raise explained from error
            raise


def _how_to_continue(start: Start | None) -> str:
    if start is None or not start.record.trains:
        return "Interrupted. Run the same command again to continue."
    saved = RunRecord.peek(start.path)
    has_taken_over = saved and saved.stage != "finished" and saved.command == start.record.command
    checkpoints = saves_in(start.path) if has_taken_over else []
    if newest := (checkpoints[-1] if checkpoints else start.checkpoint):
        return f"Interrupted. Run the same command again to continue from {newest}."
    return "Interrupted before the first checkpoint. Run the same command to start again."
