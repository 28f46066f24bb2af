"""Files that survive a crash, and checksums that tell whether they have."""

import hashlib
import os
from pathlib import Path


def checksum(path: str | os.PathLike) -> str:
    """The file's XXH3 hash, which is several times as fast to compute as a disk is to read. It finds accidents only."""
    import xxhash

    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]


def sync(*paths: Path) -> None:
    """Waits until these files, or the names in these folders, are on the disk."""
    for path in paths:
        if os.name == "nt" and path.is_dir():
            continue
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_durably(path: Path, content: bytes) -> None:
    """Whenever the process or the machine stops, `path` has either its old content or all of the new."""
    draft = path.with_name(f".{path.name}.partial")
    draft.write_bytes(content)
    sync(draft)
    draft.replace(path)
