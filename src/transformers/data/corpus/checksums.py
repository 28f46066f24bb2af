"""The checksums of a corpus's files, which are read once and not at every start."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path


def file_stamps(paths: Sequence[str | Path]) -> list[tuple[int, ...]]:
    """No edit leaves these as they were, but nor does a copy or a change of permissions."""
    return [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino) for stat in map(os.stat, paths)]


def remembered_checksums(paths: Sequence[str | Path], cache: Path) -> list[str]:
    """Each file's XXH3 hash. They are noted in the `cache` of `datasets`, if that can be written to."""
    from xxhash import xxh3_128

    key = repr((list(map(str, paths)), file_stamps(paths)))
    note, found = cache / "text_corpus" / "checksums" / hashlib.sha256(key.encode()).hexdigest()[:32], []
    with suppress(OSError):
        found = note.read_text(encoding="utf-8").split()
    if len(found) == len(paths) and all(len(each) == 32 for each in found):
        return found
    found = []
    for path in paths:
        with open(path, "rb") as file:
            found.append(hashlib.file_digest(file, xxh3_128).hexdigest())  # type: ignore[arg-type]
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text("\n".join(found), encoding="utf-8")
    return found
