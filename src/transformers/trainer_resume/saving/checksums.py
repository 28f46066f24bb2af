"""Finds damage that leaves a checkpoint's files looking whole, such as a block of zeros in the weights."""

import json
import os
from pathlib import Path

from ...utils.durable_files import checksum, sync, write_durably
from ..whole_checkpoints import JIT_MARK_NAME, Flaw


CHECKSUMS_NAME = "checksums.json"
FORMAT_VERSION = 1


def write_checksums(checkpoint: str | os.PathLike) -> None:
    """Lists the checksum of each file in `checkpoint`, once all of them are on the disk."""
    folder = Path(checkpoint)
    files = [file for file in sorted(folder.rglob("[!.]*")) if file.is_file()]
    files = [file for file in files if file.name not in (CHECKSUMS_NAME, JIT_MARK_NAME)]
    sync(*files)
    listed = {file.relative_to(folder).as_posix(): checksum(file) for file in files}
    content = {"version": FORMAT_VERSION, "xxh3_128": listed}
    write_durably(folder / CHECKSUMS_NAME, json.dumps(content, indent=2).encode())
    sync(folder)


def find_changed_file(checkpoint: str | os.PathLike) -> Flaw | None:
    """A rule for `find_flaw`: the first file that differs from its checksum, if `checkpoint` has any."""
    try:
        listed = json.loads(Path(checkpoint, CHECKSUMS_NAME).read_bytes())["xxh3_128"].items()
    except FileNotFoundError:
        return None
    except (AttributeError, KeyError, TypeError, ValueError):
        return Flaw("damaged", CHECKSUMS_NAME, f"{CHECKSUMS_NAME} cannot be read")
    for name, expected in listed:
        if not Path(checkpoint, name).is_file():
            return Flaw("damaged", name, f"{name} is missing, though {CHECKSUMS_NAME} lists it")
        if checksum(Path(checkpoint, name)) != expected:
            return Flaw("damaged", name, f"{name} does not match its checksum in {CHECKSUMS_NAME}")
    return None
