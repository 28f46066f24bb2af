"""Tells whole checkpoints from those that a kill has torn, without loading them. The state is written last."""

import json
import os
import re
import zipfile
from collections.abc import Callable
from pathlib import Path

from ..utils import logging


logger = logging.get_logger(__name__)

STATE_NAME = "trainer_state.json"
# It is there only while a checkpoint is being written on a signal.
JIT_MARK_NAME = "checkpoint-is-incomplete.txt"
_TORCH_FILE = re.compile(r"(optimizer|scheduler|scaler|rng_state|pytorch_model|adapter_model).*\.(pt|pth|bin)")
_JSON_NAMES = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json")

# Returns what is wrong with a checkpoint, if anything.
Check = Callable[[Path], str | None]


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
    if not Path(checkpoint, STATE_NAME).is_file():
        return f"it has no {STATE_NAME}"
    files = sorted(file for file in Path(checkpoint).iterdir() if file.is_file())
    files = [file for file in files if file.suffix != ".json" or file.name == STATE_NAME]
    return next((f"{file.name} is cut short" for file in files if _is_cut_short(file)), None)


def examine(checkpoint: Path) -> str | None:
    """Like `find_damage`, but also reads the model's and the tokenizer's JSON files."""
    cut = (name for name in _JSON_NAMES if (checkpoint / name).exists() and _is_cut_short(checkpoint / name))
    return find_damage(checkpoint) or next((f"{name} is cut short" for name in cut), None)


def list_checkpoints(folder: str | os.PathLike, pattern: str = r"checkpoint-\d+") -> list[Path]:
    """Newest first."""
    paths = [path for path in Path(folder).glob("*-*") if re.fullmatch(pattern, path.name) and path.is_dir()]
    return sorted(paths, key=lambda path: (int(path.name.rpartition("-")[2]), path.name), reverse=True)


def find_newest_whole(checkpoints: list[Path], check: Check = examine, doubt: Check | None = None) -> Path | None:
    """The first that is undamaged and finished, with a warning for each before it. `doubt` finds unfinished ones."""
    flaws: dict[Path, str] = {}
    chosen = None
    for checkpoint in checkpoints:
        damage = check(checkpoint)
        mark = f"it has {JIT_MARK_NAME}" if (checkpoint / JIT_MARK_NAME).exists() else None
        if (flaw := damage or mark or (doubt(checkpoint) if doubt else None)) is None:
            chosen = checkpoint
            break
        flaws[checkpoint] = flaw
        # One that only looks unfinished is better than none.
        chosen = chosen or (None if damage else checkpoint)
    for checkpoint, flaw in flaws.items():
        if checkpoint == chosen:
            break
        logger.warning(f"Passing over {checkpoint}, which is not whole: {flaw}.")
    return chosen


def require_whole(checkpoint: str, others: list[Path], check: Check = examine) -> None:
    """Raises a `ValueError` if `checkpoint` is torn, and names the first of `others` that is not."""
    if damage := check(Path(checkpoint)):
        whole = next((path for path in others if not check(path)), None)
        advice = f"The newest whole one is {whole}" if whole else "There is no whole one beside it; start a new run"
        raise ValueError(f"Can't find a valid checkpoint at {checkpoint}: {damage}. {advice}.")
