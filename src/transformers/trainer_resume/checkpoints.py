"""
Tells whole checkpoints from those that a kill has torn, and keeps a whole one on disk at every moment of a save.

`trainer_state.json` is written last, and each process ends its share with its random state. That is true of every
release, so a checkpoint is judged by its files alone, without loading them. The one that a run is about to resume from
is also held to its checksums, if it has any.
"""

import json
import os
import re
import shutil
import time
import zipfile
from pathlib import Path

from ..utils import logging
from .checksums import CHECKSUMS_NAME, JIT_MARK_NAME, find_changed_file


logger = logging.get_logger(__name__)

_STATE_NAME = "trainer_state.json"
# The underscore keeps it out of what is pushed to the Hub.
_REPLACED = "_replaced-"
_CHECKPOINT = re.compile(rf"({_REPLACED})?checkpoint-(\d+)")
_TORCH_FILE = re.compile(r"(optimizer|scheduler|scaler|rng_state|pytorch_model|adapter_model).*\.(pt|pth|bin)")
_WEIGHTS = ("*.safetensors", "*/*.safetensors", "*model*", "*/*model*", "user_content.pt")
_JSON_NAMES = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json")
_SECONDS_FOR_OTHER_PROCESSES = 10


def _is_cut_short(file: Path) -> bool:
    try:
        if file.suffix == ".json":
            json.loads(file.read_bytes())
        elif file.suffix == ".safetensors":
            with file.open("rb") as stream:
                size, length = file.stat().st_size, int.from_bytes(stream.read(8), "little")
                tensors = json.loads(stream.read(min(length, size)))
            ends = (entry["data_offsets"][1] for name, entry in tensors.items() if name != "__metadata__")
            return size < 8 + length + max(ends, default=0)
        elif _TORCH_FILE.fullmatch(file.name):
            with file.open("rb") as stream:
                # A zip archive ends with its directory. torch's older format has no such mark.
                start = stream.read(2)
                return start == bytes(2) or (b"PK".startswith(start) and not zipfile.is_zipfile(stream))
    except (OSError, ValueError):
        return True
    return False


def find_damage(checkpoint: str | os.PathLike) -> str | None:
    """Why `checkpoint` cannot be resumed from, or `None`."""
    if not Path(checkpoint, _STATE_NAME).is_file():
        return f"it has no {_STATE_NAME}"
    files = sorted(file for file in Path(checkpoint).iterdir() if file.is_file())
    files = [file for file in files if file.suffix != ".json" or file.name == _STATE_NAME]
    return next((f"{file.name} is cut short" for file in files if _is_cut_short(file)), None)


def _examine(checkpoint: str | os.PathLike) -> str | None:
    """Like `find_damage`, but reads whole files."""
    files = (Path(checkpoint, name) for name in _JSON_NAMES)
    cut = (f"{file.name} is cut short" for file in files if file.exists() and _is_cut_short(file))
    return find_damage(checkpoint) or find_changed_file(checkpoint) or next(cut, None)


def _checkpoints(folder: str | os.PathLike) -> list[Path]:
    """Newest first. A checkpoint that was moved aside to be saved again follows its replacement."""
    named = [(_CHECKPOINT.fullmatch(path.name), path) for path in Path(folder).glob("*checkpoint-*") if path.is_dir()]
    return [path for *_, path in sorted((-int(name[2]), bool(name[1]), path) for name, path in named if name)]


def _ranks(checkpoint: Path) -> set[int]:
    names = (re.fullmatch(r"rng_state_(\d+)\.pth", file.name) for file in checkpoint.glob("rng_state_*"))
    return {int(name[1]) for name in names if name}


def _find_gap(checkpoint: Path) -> str | None:
    """What `checkpoint` seems to lack. A node may see only its own processes' files, so the last save is the guide."""
    if not any(any(checkpoint.glob(pattern)) for pattern in _WEIGHTS):
        return "it has no weights"
    listed, ranks = _checkpoints(checkpoint.parent), _ranks(checkpoint)
    older = listed[listed.index(checkpoint) + 1 :] if checkpoint in listed else []
    expected = _ranks(next((path for path in older if (path / _STATE_NAME).is_file()), checkpoint))
    if not ranks or not (missing := sorted(expected - ranks)):
        return None
    # The run may have moved to fewer processes since that save.
    return f"it has no rng_state_{missing[0]}.pth" if missing[0] < _world_size(checkpoint, ranks) else None


def _world_size(checkpoint: Path, ranks: set[int]) -> int:
    """How many processes wrote `checkpoint`: what it records, or else the fewest that can have."""
    try:
        position = json.loads(Path(checkpoint, f"data_state_{min(ranks)}.json").read_bytes())
        return max(2, position["settings"]["the number of processes"])
    except (OSError, KeyError, TypeError, ValueError):
        return max(2, max(ranks) + 1)


def find_whole_checkpoint(folder: str | os.PathLike) -> str | None:
    """
    The newest checkpoint in `folder` whose save was finished and is undamaged. Warns of each newer one that it passes over.

    Args:
        folder (`str` or `os.PathLike`):
            A run's `output_dir`.

    Returns:
        `str` or `None`: The checkpoint's path, or `None` if there is no whole one.
    """
    flaws: dict[Path, str] = {}
    chosen = None
    for checkpoint in _checkpoints(folder):
        damage = _examine(checkpoint)
        mark = f"it has {JIT_MARK_NAME}" if (checkpoint / JIT_MARK_NAME).exists() else None
        if (flaw := damage or mark or _find_gap(checkpoint)) is None:
            chosen = checkpoint
            break
        flaws[checkpoint] = flaw
        # One that only looks unfinished is better than none.
        chosen = chosen or (None if damage else checkpoint)
    for checkpoint, flaw in flaws.items():
        if checkpoint == chosen:
            break
        logger.warning(f"Passing over {checkpoint}, which is not whole: {flaw}.")
    return None if chosen is None else os.path.join(folder, chosen.name)


def check_checkpoint(checkpoint: str) -> None:
    """Raises a `ValueError` that names the way out if `checkpoint` is torn."""
    if damage := _examine(checkpoint):
        others = (path for path in _checkpoints(Path(checkpoint).parent) if not _examine(path))
        whole = next(others, None)
        advice = f"The newest whole one is {whole}" if whole else "There is no whole one beside it; start a new run"
        raise ValueError(f"Can't find a valid checkpoint at {checkpoint}: {damage}. {advice}.")


def agree_on_checkpoint(choice: str) -> str:
    """The name of the oldest of the checkpoints that the processes chose, for nodes that do not share a disk."""
    from accelerate.utils import gather_object

    names = gather_object([os.path.basename(choice)])
    return min(names, key=lambda name: int(name.rpartition("-")[2]))


def order_for_deletion(checkpoints: list[str]) -> tuple[list[str], set[str]]:
    """`checkpoints`, which are oldest first, with the torn ones moved ahead; and the newest whole one, if any."""
    usable = [path for path in checkpoints if not find_damage(path)]
    whole = [path for path in usable if not _find_gap(Path(path))] or usable
    return sorted(checkpoints, key=usable.__contains__), set(whole[-1:])


def begin_save(checkpoint: str) -> None:
    """Makes sure that writing into `checkpoint` neither spoils a whole save, nor looks finished before it is."""
    path = Path(checkpoint)
    if find_damage(path):
        (path / _STATE_NAME).unlink(missing_ok=True)
        (path / CHECKSUMS_NAME).unlink(missing_ok=True)
        return
    aside = path.with_name(_REPLACED + path.name)
    shutil.rmtree(aside, ignore_errors=True)
    try:
        path.rename(aside)
    except OSError as error:  # Some object stores cannot rename a folder.
        logger.warning_once(f"Overwriting a checkpoint in place, because it cannot be moved aside: {error}")  # type: ignore[attr-defined]
        (path / _STATE_NAME).unlink()
        (path / CHECKSUMS_NAME).unlink(missing_ok=True)
    path.mkdir(exist_ok=True)


def finish_save(checkpoint: str, world_size: int) -> None:
    """Clears away what `begin_save` moved aside, now or before a kill."""
    path = Path(checkpoint)
    # Not a barrier: the processes may save at different steps, on a signal, or some may not save at all.
    deadline = time.monotonic() + _SECONDS_FOR_OTHER_PROCESSES
    while world_size > 1 and _is_awaiting_others(path) and time.monotonic() < deadline:
        time.sleep(0.05)
    for aside in path.parent.glob(f"{_REPLACED}checkpoint-*"):
        original = aside.with_name(aside.name.removeprefix(_REPLACED))
        if find_damage(original) and not find_damage(aside):
            shutil.rmtree(original, ignore_errors=True)
            aside.rename(original)
            continue
        # Overwriting in place would have kept the files that only callbacks and subclasses know of.
        (aside / _STATE_NAME).unlink(missing_ok=True)
        (aside / CHECKSUMS_NAME).unlink(missing_ok=True)
        for entry in list(aside.iterdir()):
            if original.is_dir() and not (original / entry.name).exists():
                entry.rename(original / entry.name)
        shutil.rmtree(aside, ignore_errors=True)


def _is_awaiting_others(checkpoint: Path) -> bool:
    return "rng_state" in f"{find_damage(checkpoint)} {_find_gap(checkpoint)}"
