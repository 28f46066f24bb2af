"""Brings all processes to one `Start`, though each node may have a disk of its own."""

from dataclasses import replace
from pathlib import Path

from .choice import Chooser, NothingToResume, Start
from .disks import Disks
from .outputs import RECORD_NAME, is_output_file, relative_path
from .report import say


_STAGES = ("training", "trained", "finished")


def agree_on_start(chooser: Chooser, disks: Disks) -> Start:
    """Each disk's keeper chooses. The disk on which the run has come furthest decides, and the others get its files."""
    team = disks.team
    if disks.is_shared:
        return team.first(chooser.choose)
    own: Start | None = None
    lack: NothingToResume | None = None
    with team.failing_together():
        try:
            own = chooser.choose() if disks.keepers.rank >= 0 else None
        except NothingToResume as error:  # The node may be new.
            lack = error
    reached = team.gather(own and (_STAGES.index(own.stage), own.step))
    if not any(reached):
        raise team.share(lack)
    first = reached.index(max(filter(None, reached)))
    start, wanted, source = team.share((own, chooser.wanted, disks.keepers.rank), first)

    def here(path: str | Path) -> Path:
        return (chooser.wanted / relative_path(path, wanted)).resolve()

    start = replace(start, path=here(start.path), checkpoint=start.checkpoint and str(here(start.checkpoint)))
    with team.failing_together():
        if own is not None and own.path != start.path and start.path.exists():
            raise ValueError(
                f"{start.path} holds another run on this node than on the others. Use another --output_dir."
            )
    if chooser.folder is not None and chooser.folder.path != start.path:
        chooser.folder.release()
        chooser.folder = None
    if sum(each == reached[first] for each in reached) < disks.keepers.size:
        say("Not every node has the run's newest files, so they are being copied.")
        if start.checkpoint:
            disks.level(Path(start.checkpoint), source=source)
        if start.stage != "training":
            disks.level(start.path, lambda name: is_output_file(str(name)) or str(name) == RECORD_NAME, source)
    return start
