"""Brings all processes to one `Start`, though each node may have a disk of its own."""

from dataclasses import replace
from pathlib import Path

from ..console import say
from ..folder.locate import Locator, NothingToResume
from ..folder.names import RECORD_NAME, is_output_file, relative_path
from ..folder.start import Start
from .replicas import Replicas


_STAGES = ("training", "trained", "finished")


def agree_on_start(locator: Locator, replicas: Replicas) -> Start:
    """Each disk's keeper chooses. The disk on which the run has come furthest decides, and the others get its files."""
    processes = replicas.processes
    if replicas.is_shared:
        return processes.first(locator.locate)
    own: Start | None = None
    lack: NothingToResume | None = None
    with processes.failing_together():
        try:
            own = locator.locate() if replicas.keepers.rank >= 0 else None
        except NothingToResume as error:  # The node may be new.
            lack = error
    reached = processes.gather(own and (_STAGES.index(own.stage), own.step))
    if not any(reached):
        raise processes.share(lack)
    first = reached.index(max(filter(None, reached)))
    start, wanted, source = processes.share((own, locator.wanted, replicas.keepers.rank), first)

    def here(path: str | Path) -> Path:
        return (locator.wanted / relative_path(path, wanted)).resolve()

    start = replace(start, path=here(start.path), checkpoint=start.checkpoint and str(here(start.checkpoint)))
    with processes.failing_together():
        if own is not None and own.path != start.path and start.path.exists():
            raise ValueError(
                f"{start.path} holds another run on this node than on the others. Use another --output_dir."
            )
    locator.release(but=start.path)
    if sum(each == reached[first] for each in reached) < replicas.keepers.size:
        say("Not every node has the run's newest files, so they are being copied.")
        if start.checkpoint:
            replicas.copy_across(Path(start.checkpoint), source=source)
        if start.stage != "training":
            replicas.copy_across(
                start.path, lambda name: is_output_file(str(name)) or str(name) == RECORD_NAME, source
            )
    return start
