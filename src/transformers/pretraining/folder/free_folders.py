"""Whether a new run may write into a folder, and where else it can go."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path

from ..settings.defaults import DEFAULT_OUTPUT_DIR
from .names import PLOT_NAME, RECORD_NAME, RESULT_NAMES, TRIAL_PREFIX, WORK_NAME, checkpoints_in, is_output_file
from .record import RunRecord
from .run_folder import RunFolder, saves_in


HOLDS_A_RUN, IN_USE = "holds an earlier run", "is in use by a run that is still going"


def alternatives(wanted: Path, child: str = DEFAULT_OUTPUT_DIR) -> Iterator[Path]:
    """The siblings of `wanted`. Those of the working folder may be anybody's, so that one gets a `child`."""
    if Path.cwd().is_relative_to(wanted):
        wanted = wanted / child
        yield wanted
    yield from (wanted.with_name(f"{wanted.name}-{number}") for number in count(2))


def existing_alternatives(wanted: Path, child: str = DEFAULT_OUTPUT_DIR) -> Iterator[Path]:
    """With any gaps: one of them may have been deleted."""
    base = wanted / child if Path.cwd().is_relative_to(wanted) else wanted
    named = ((path.name.removeprefix(f"{base.name}-"), path) for path in base.parent.glob("*-*"))
    numbered = sorted((int(rest), path) for rest, path in named if rest != path.name and rest.isdecimal())
    return iter(dict.fromkeys([wanted, base, *(path for _, path in numbered)]))


def _obstacle(folder: Path, record: RunRecord | None, trains: bool) -> str | None:
    """Why a new run must not write into `folder`, as the end of a sentence."""
    if folder.is_file():
        return "is a file"
    names = sorted(path.name for path in folder.glob("*") if is_output_file(path.name))
    # A run that was cut off before its first checkpoint has nothing to lose, though it may have drawn its plot.
    names = [] if record and record.stage == "training" and names == [PLOT_NAME] == [*record.files] else names
    begun = [name for name, files in record.checkpoints.items() if files is None] if record else []
    saves = [path for path in checkpoints_in(folder) if path.name not in begun]
    saves += [*saves_in(folder), *folder.glob(f"{WORK_NAME}/{TRIAL_PREFIX}*/*")]
    if not trains:
        # A score takes the place of the last one, and can stand beside a model that is no run's.
        names = [name for name in names if name in RESULT_NAMES and not (record and name in record.files)]
        return HOLDS_A_RUN if saves or names or (record and record.trains) else None
    if saves or (names and record) or (record is None and (folder / RECORD_NAME).exists()):
        return HOLDS_A_RUN
    return f"has files that a run would replace ({', '.join(names)})" if names else None


def claim(folder: RunFolder, trains: bool, replaces: bool) -> str | None:
    """Locks `folder` for a new run, or says why not."""
    may_be_running = folder.found is not None and folder.found.stage != "finished"
    if not replaces and not may_be_running and (obstacle := _obstacle(folder.path, folder.found, trains)):
        return obstacle
    if not folder.lock():
        return IN_USE
    # Another run may have come and gone between the look and the lock.
    if not replaces and (obstacle := _obstacle(folder.path, folder.found, trains)):
        folder.release()
        return obstacle
    return None
