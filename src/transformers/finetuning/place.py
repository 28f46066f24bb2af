"""Finds a fine-tuning command's folder: that of its own earlier run, or else a free one."""

from dataclasses import replace
from pathlib import Path

from ..pretraining.console import say, warn
from ..pretraining.folder.free_folders import IN_USE, alternatives, claim, existing_alternatives
from ..pretraining.folder.input_digests import InputDigests
from ..pretraining.folder.record import RunRecord
from ..pretraining.folder.run_folder import RunFolder, find_damaged_result
from .arguments import DEFAULT_OUTPUT_DIR


def _own_folder(wanted: Path, record: RunRecord, digests: InputDigests) -> tuple[RunFolder, RunRecord] | None:
    for folder in map(RunFolder, existing_alternatives(wanted, DEFAULT_OUTPUT_DIR)):
        earlier = folder.found
        if not earlier or (earlier.kind, earlier.flags, earlier.objects) != (
            record.kind,
            record.flags,
            record.objects,
        ):
            continue
        is_finished = earlier.stage == "finished"
        if changed := digests.doubted_since(earlier) if is_finished else digests.changed_since(earlier):
            say(f"The {' and the '.join(changed)} may have changed since the run in {folder.path}, so it is not used.")
        elif is_finished and not record.overwrote:
            if damage := find_damaged_result(folder.path, earlier):
                raise ValueError(f"In {folder.path}, {damage}. Pass --overwrite_output_dir or another --output_dir.")
            return folder, earlier
        # A job that is started again must not replace itself, though its command says to overwrite.
        elif not is_finished and record.overwrote <= earlier.overwrote and folder.lock():
            folder.settle(earlier := folder.found or earlier)
            say(f"Continuing the run in {folder.path}.")
            return folder, replace(earlier, plan=record.plan)
    return None


def place_run(wanted: Path, record: RunRecord, digests: InputDigests, source: str) -> tuple[RunFolder, RunRecord]:
    """The folder and its record. Unless that says that the run is finished, the folder is locked."""
    if wanted.is_file():
        raise ValueError(f"--output_dir {wanted} is a file. Name a folder.")
    if own := _own_folder(wanted, record, digests):
        return own
    folder, replaces, start = RunFolder(wanted), record.overwrote, Path(source).resolve()
    if replaces and (start == wanted or (start.parent == wanted and start.name.startswith("checkpoint-"))):
        raise ValueError(f"--overwrite_output_dir would remove {source}, the model to fine-tune. Name another folder.")
    if why := claim(folder, True, replaces):
        others = map(RunFolder, alternatives(wanted, DEFAULT_OUTPUT_DIR))
        folder, replaces = next(each for each in others if not claim(each, True, False)), False
        way_in = "" if why == IN_USE else " To write there anyway, pass --overwrite_output_dir."
        warn(f"{wanted} {why}, so this run writes to {folder.path}.{way_in}")
    folder.settle(folder.found)
    folder.take_over(record, 0, replaces)
    return folder, record
