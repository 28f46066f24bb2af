"""Where copies of the first release's `run_t5_mlm.py` write. It guesses from files; new code should call `pretrain`."""

import json
import re
import shutil
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from .trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint
from .utils import logging


logger = logging.get_logger(__name__)

FLAGS_NAME = "run_flags.json"
FORMAT_VERSION = 1
RESULT_NAMES = ("train_results.json", "eval_results.json", "test_results.json", "all_results.json")


def _checkpoints(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*") if re.fullmatch(rf"{PREFIX_CHECKPOINT_DIR}-\d+", path.name)]


def _holds_a_run(folder: Path) -> bool:
    weights = [*folder.glob("model*.safetensors"), *folder.glob("pytorch_model*.bin")]
    return bool(weights or _checkpoints(folder))


def _record(flags: dict[str, Any]) -> str:
    public = {name: value for name, value in flags.items() if name not in ("token", "hub_token")}
    return json.dumps({"format_version": FORMAT_VERSION, "flags": public}, indent=2, sort_keys=True, default=str)


def _was_interrupted(folder: Path, flags: dict[str, Any]) -> bool:
    record = folder / FLAGS_NAME
    return (
        record.is_file()
        and record.read_text(encoding="utf-8") == _record(flags)
        and not (folder / RESULT_NAMES[0]).exists()
    )


@dataclass
class RunFolder:
    """
    Where a run writes, and the checkpoint that it resumes from, if any. Make one with [`~RunFolder.choose`] and call
    [`~RunFolder.claim`] just before training, both on one process only.
    """

    path: Path
    checkpoint: str | None
    flags: dict[str, Any]

    @classmethod
    def choose(cls, output_dir: str, flags: dict[str, Any], resume: str | None, overwrite: bool) -> "RunFolder":
        """
        Chooses without changing anything on disk. If `output_dir` holds an earlier run, and neither `resume` nor
        `overwrite` is given, an interrupted run with the same flags is resumed. Any other is left alone, and the
        choice moves on to `output_dir-2`, `output_dir-3` and so on.

        Args:
            output_dir (`str`):
                The folder that was asked for.
            flags (`dict[str, Any]`):
                What the user passed to the script.
            resume (`str`, *optional*):
                A checkpoint, a folder of checkpoints, or `"true"` for the newest one in `output_dir`.
            overwrite (`bool`):
                Whether to replace an earlier run.
        """
        wanted = Path(output_dir).expanduser().resolve()
        if wanted.exists() and not wanted.is_dir():
            raise ValueError(f"--output_dir {output_dir} is a file. Name a folder.")
        if resume is not None and resume.lower() != "false":
            source = wanted if resume.lower() == "true" else Path(resume).expanduser()
            newest = get_last_checkpoint(str(source)) if _checkpoints(source) else None
            if newest is None and not (source / "trainer_state.json").is_file():
                raise ValueError(f"{source} holds no checkpoint. Leave out --resume_from_checkpoint to start afresh.")
            return cls(wanted, newest or str(source), flags)
        if overwrite:
            for name, value in flags.items():
                if isinstance(value, str) and value and Path(value).resolve() in _checkpoints(wanted):
                    raise ValueError(
                        f"--overwrite_output_dir would delete --{name} {value}. Use another --output_dir."
                    )
            return cls(wanted, None, flags)

        folder, numbers = wanted, count(2)
        while _holds_a_run(folder) and not _was_interrupted(folder, flags):
            folder = wanted.with_name(f"{wanted.name}-{next(numbers)}")
        if folder != wanted:
            logger.warning(
                f"{wanted} holds an earlier run, so this one writes to {folder}. To continue the earlier run instead, "
                "pass --resume_from_checkpoint true; to replace it, --overwrite_output_dir."
            )
        checkpoint = get_last_checkpoint(str(folder)) if _checkpoints(folder) else None
        if checkpoint is not None:
            logger.warning(f"A run with the same flags was interrupted. Resuming it from {checkpoint}.")
        return cls(folder, checkpoint, flags)

    def claim(self) -> None:
        """Records the flags, and clears what an earlier run would leave mixed up with this one. Other files stay."""
        self.path.mkdir(parents=True, exist_ok=True)
        # Left in place, their higher numbers would win both the next resume and the rotation of checkpoints.
        stale = [] if self.checkpoint else _checkpoints(self.path)
        if stale:
            logger.warning(f"Deleting the checkpoints of the earlier run in {self.path}: {len(stale)} in all.")
        for checkpoint in stale:
            shutil.rmtree(checkpoint)
        for name in RESULT_NAMES:
            (self.path / name).unlink(missing_ok=True)
        (self.path / FLAGS_NAME).write_text(_record(self.flags), encoding="utf-8")
