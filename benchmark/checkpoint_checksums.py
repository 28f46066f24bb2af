"""What checksums add to saving and to resuming a large checkpoint. It needs Linux, to empty the page cache."""

import argparse
import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
from common import hardware
from safetensors.torch import save_file

from transformers.trainer_resume.saving.checksums import find_changed_file, write_checksums
from transformers.utils.durable_files import sync


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parameters", type=int, default=770_000_000, help="by default about t5-large's")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--folder", help="on the disk to measure; by default the temporary folder")
    args = parser.parse_args()
    # The weights, and as much again for Muon's momentum.
    tensors = {str(index): torch.rand(args.parameters // 100) for index in range(100)}
    times = defaultdict(list)

    def timed(name: str, action: Callable[[], object]) -> None:
        start = time.perf_counter()
        action()
        times[name].append(time.perf_counter() - start)

    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        files = [Path(folder, "model.safetensors"), Path(folder, "optimizer.pt")]

        def save() -> None:
            save_file(tensors, files[0])
            torch.save(tensors, files[1])

        def forget() -> None:
            for file in files:
                with file.open("rb") as stream:
                    os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

        def read() -> None:
            for file in files:
                with file.open("rb", buffering=0) as stream:
                    while stream.read(2**18):
                        pass

        for _ in range(args.turns):
            for file in files:
                file.unlink(missing_ok=True)
            timed("Writing the files, as without checksums", save)
            timed("Flushing them to the disk", lambda: sync(*files))
            timed("Hashing them", lambda: write_checksums(folder))
            forget()
            timed("Reading them from the disk, as any resume must", read)
            forget()
            timed("Checking them, from the disk", lambda: find_changed_file(folder))
            timed("Checking them again, from memory", lambda: find_changed_file(folder))
        print(
            f"{sum(file.stat().st_size for file in files) / 1e9:.1f} GB\n| | Median seconds | Range |\n|---|---|---|"
        )
    for name, each in times.items():
        print(f"| {name} | {statistics.median(each):.1f} | {min(each):.1f} to {max(each):.1f} |")
    print(hardware())


if __name__ == "__main__":
    main()
