"""Finds out whether the nodes share a disk. If they do not, it keeps a whole copy of the run on each."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from uuid import uuid4

from ...utils.durable_files import sync
from ..folder.names import RECORD_NAME, STATE_NAME
from .group import Processes


_CHUNK_BYTES = 2**26


def _share_a_disk(processes: Processes, leaders: list[int], folder: Path) -> bool:
    """Each node's first process leaves a file, and looks for those of the others."""
    parent = next(path for path in (folder, *folder.parents) if path.is_dir())
    token, is_leader = parent / f".disk-{uuid4().hex}", processes.rank in leaders
    try:
        with processes.failing_together():
            if is_leader:
                token.touch()
        names = processes.gather(token.name)
        seen = processes.gather(sum((parent / names[each]).exists() for each in leaders) if is_leader else None)
    finally:
        with suppress(OSError):
            token.unlink()
    if (counts := set(seen) - {None}) not in ({1}, {len(leaders)}):
        raise ValueError(f"Only some of the nodes share {parent}. Use an --output_dir that all share, or none.")
    return counts != {1}


class Replicas:
    """
    Attributes:
        is_shared (`bool`): Whether all nodes see one `folder`.
        is_leader (`bool`): Whether this is the first process of its node.
        keepers (`Processes`): One process for each disk, which alone moves or deletes files there.
    """

    def __init__(self, processes: Processes, local_rank: int, folder: Path) -> None:
        self.processes, self.is_leader = processes, local_rank == 0
        leaders = [rank for rank, is_leader in enumerate(processes.gather(self.is_leader)) if is_leader]
        self.is_shared = len(leaders) == 1 or _share_a_disk(processes, leaders, folder)
        self.keepers = Processes([0] if self.is_shared else leaders, processes.rank)

    def copy_across(self, folder: Path, wanted: Callable[[Path], bool] = bool, source: int | None = None) -> None:
        """
        Gives each disk the `wanted` files that any has in its `folder`, as the first of those has them. With a keeper
        as the `source`, its files replace the others', even if they look alike. All processes must call it.
        """
        if self.is_shared:
            return
        self.processes.wait()
        if (keepers := self.keepers).rank >= 0:
            files = [file.relative_to(folder) for file in folder.rglob("*") if file.is_file()]
            sizes = {name: (folder / name).stat().st_size for name in files if wanted(name)}
            listings = keepers.gather(sizes if source in (None, keepers.rank) else {})
            # Whoever finds these two finds the rest.
            for name in sorted(
                set().union(*listings), key=lambda name: (name.name in (STATE_NAME, RECORD_NAME), name)
            ):
                holder = next(index for index, listing in enumerate(listings) if name in listing)
                lacking = [index for index, each in enumerate(listings) if each.get(name) != listings[holder][name]]
                if lacking:
                    self._send(folder / name, holder, keepers.rank in lacking)
        self.processes.wait()

    def _send(self, file: Path, holder: int, is_lacking: bool) -> None:
        keepers = self.keepers
        if keepers.rank == holder:
            with file.open("rb") as stream:
                while keepers.share(stream.read(_CHUNK_BYTES), holder):
                    pass
            return
        chunks = iter(partial(keepers.share, None, holder), b"")
        if is_lacking:
            file.parent.mkdir(parents=True, exist_ok=True)
            draft = file.with_name(f".{file.name}.part")
            with draft.open("wb") as stream:
                stream.writelines(chunks)
            sync(draft)
            draft.replace(file)
        for _ in chunks if not is_lacking else ():
            pass
