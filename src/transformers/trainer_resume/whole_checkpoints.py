"""Tells whole checkpoints from those that a kill has torn, without loading them. The state is written last."""

import json
import os
import re
import zipfile
from collections.abc import Callable
from itertools import takewhile
from pathlib import Path
from typing import Literal, NamedTuple

from safetensors import SafetensorError, safe_open

from ..utils import logging


logger = logging.get_logger(__name__)

STATE_NAME = "trainer_state.json"
# It is there only while a checkpoint is being written on a signal.
JIT_MARK_NAME = "checkpoint-is-incomplete.txt"
_TORCH_FILE = re.compile(r"(optimizer|scheduler|scaler|rng_state|pytorch_model|adapter_model).*\.(pt|pth|bin)")
_JSON_NAMES = (STATE_NAME, "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json")


class Flaw(NamedTuple):
    """An `"unsaved"` checkpoint has no state yet, and a `"damaged"` one cannot load. A `"doubtful"` one may be sound."""

    kind: Literal["unsaved", "damaged", "doubtful"]
    file: str
    reason: str


Rule = Callable[[Path], Flaw | None]


def _is_cut_short(file: Path) -> bool:
    try:
        if file.name in _JSON_NAMES:
            json.loads(file.read_bytes())
        elif file.suffix == ".safetensors":
            safe_open(file, "numpy")
        elif _TORCH_FILE.fullmatch(file.name):
            with file.open("rb") as stream:
                # A zip archive ends with its directory. torch's older format has no such mark.
                start = stream.read(2)
                return start == bytes(2) or (b"PK".startswith(start) and not zipfile.is_zipfile(stream))
    except (OSError, SafetensorError, ValueError):
        return True
    return False


def find_flaw(checkpoint: str | os.PathLike, *rules: Rule) -> Flaw | None:
    """What keeps `checkpoint` from being whole: a file that is missing or cut short, or else what `rules` find first."""
    folder = Path(checkpoint)
    if not (exists := (folder / STATE_NAME).is_file()) or not (folder / STATE_NAME).stat().st_size:
        return Flaw("unsaved", STATE_NAME, f"{STATE_NAME} is cut short" if exists else f"it has no {STATE_NAME}")
    if cut := next((file.name for file in sorted(folder.iterdir()) if file.is_file() and _is_cut_short(file)), None):
        return Flaw("damaged", cut, f"{cut} is cut short")
    return next(filter(None, (rule(folder) for rule in rules)), None)


def _signal_mark(folder: Path) -> Flaw | None:
    return Flaw("doubtful", JIT_MARK_NAME, f"it has {JIT_MARK_NAME}") if (folder / JIT_MARK_NAME).exists() else None


def list_checkpoints(folder: str | os.PathLike, pattern: str = r"checkpoint-\d+") -> list[Path]:
    """Newest first."""
    paths = [path for path in Path(folder).glob("*-*") if re.fullmatch(pattern, path.name) and path.is_dir()]
    return sorted(paths, key=lambda path: (int(path.name.rpartition("-")[2]), path.name), reverse=True)


def find_newest_whole(checkpoints: list[Path], *rules: Rule) -> Path | None:
    """The first that has no flaw, or else the first that is only doubtful. Warns of each one before it."""
    flaws: dict[Path, Flaw] = {}
    for checkpoint in checkpoints:
        if (flaw := find_flaw(checkpoint, *rules, _signal_mark)) is None:
            break
        flaws[checkpoint] = flaw
    chosen = next((path for path in checkpoints if path not in flaws), None)
    chosen = chosen or next((path for path in flaws if flaws[path].kind == "doubtful"), None)
    for checkpoint in takewhile(lambda path: path != chosen, flaws):
        logger.warning(f"Passing over {checkpoint}, which is not whole: {flaws[checkpoint].reason}.")
    return chosen


def require_whole(checkpoint: str, others: list[Path], *rules: Rule) -> None:
    """Raises a `ValueError` if `checkpoint` is torn, and names the first of `others` that is not."""
    if flaw := find_flaw(checkpoint, *rules):
        whole = next((path for path in others if not find_flaw(path, *rules)), None)
        advice = f"The newest whole one is {whole}" if whole else "There is no whole one beside it; start a new run"
        raise ValueError(f"Can't find a valid checkpoint at {checkpoint}: {flaw.reason}. {advice}.")
