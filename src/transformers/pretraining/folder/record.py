"""The file in which a run says what it is and how far it has come."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from ...utils.durable_files import write_durably
from ..settings.flags import Flags
from .migrations import upgraded_record
from .names import RECORD_NAME


FORMAT_VERSION = 3
Stage = Literal["training", "trained", "finished", "checkpoint"]


@dataclass
class RunRecord:
    """
    Attributes:
        flags (`dict`): What the user has asked of the run, over all its commands.
        plan (`dict`): The flags, with all that was derived from them.
        model_type (`str`): The library's type that the model is of, or derives from.
        stage (`str`): `"trained"` once the model is saved, and `"finished"` once the results are. The copy in a
            checkpoint says `"checkpoint"`.
        command (`dict`): The flags of the last command, exactly.
        asked_for (`str`): The name of the folder that the first command asked for.
        overwrote (`bool`): Whether the first command said to overwrite.
        branched_from (`str`): The checkpoint of another folder that the run began from, relative to its own.
        objects (`dict`): What a program passed as an object, described.
        contents, exact_contents (`dict`): The `InputDigests` of the text, code and weights behind flags and objects.
        early_digests_time (`int`): If `contents` is from before format 3, when the record was written, in nanoseconds.
        trained_text (`list`): The names of the lists, in `_run`, of the documents that the model was trained on.
        lost_text (`dict`): For each source, the shares of its characters and its spaces that the tokenizer loses.
        paths (`dict`): The flags that name local files, relative to the record's folder.
        history (`list`): Each step at which the flags changed, with the flags from then on.
        step (`int`): The step at which training ended.
        decay (`list`): Under `warmup_stable_decay`, the last step before the decay, and the run's last.
        timed_steps (`list`): Each step at which `--max_minutes` was turned into a number of steps, with that number.
        tracked_as (`dict`): What TensorBoard, wandb or trackio knows the run by. A fine-tuning has one id for its `trials`.
        was_stopped (`bool`): Whether a callback ended the training with steps still to come.
        totals (`dict`): In a checkpoint, the number of `tokens` trained so far.
        files (`dict`): The checksum of each file that the run put into its folder, or `None` if it is not known.
        checkpoints (`dict`): The files of each checkpoint that the run wrote, or `None` while its save is not over.
        pending (`dict`): File operations that have been decided on, and may not all be done. See `RunFolder.settle`.
        kind (`str`): Whether `pretrain` or `finetune` made the run.
    """

    flags: Flags
    plan: Flags
    stage: Stage = "training"
    command: Flags = field(default_factory=dict)
    asked_for: str = ""
    overwrote: bool = False
    branched_from: str = ""
    objects: dict[str, str] = field(default_factory=dict)
    contents: dict[str, str] = field(default_factory=dict)
    paths: dict[str, list[str]] = field(default_factory=dict)
    history: list[tuple[int, Flags]] = field(default_factory=list)
    step: int = 0
    was_stopped: bool = False
    totals: dict[str, float] = field(default_factory=dict)
    files: dict[str, str | None] = field(default_factory=dict)
    pending: dict[str, Any] = field(default_factory=dict)
    model_type: str = "t5"
    exact_contents: dict[str, str] = field(default_factory=dict)
    early_digests_time: int = 0
    trained_text: list[str] = field(default_factory=list)
    checkpoints: dict[str, list[str] | None] = field(default_factory=dict)
    lost_text: dict[str, list[float]] = field(default_factory=dict)
    kind: Literal["pretraining", "finetuning"] = "pretraining"
    decay: list[int] = field(default_factory=list)
    timed_steps: list[tuple[int, int]] = field(default_factory=list)
    tracked_as: dict[str, str] = field(default_factory=dict)

    @property
    def trains(self) -> bool:
        """Whether the run trains a model, rather than only scoring one."""
        return bool(self.plan.get("do_train"))

    @property
    def pretrains(self) -> bool:
        return self.trains and self.kind == "pretraining"

    def save(self, folder: Path) -> None:
        content = {"format_version": FORMAT_VERSION, **asdict(self)}
        write_durably(folder / RECORD_NAME, json.dumps(content, indent=2).encode())

    @classmethod
    def load(cls, folder: str | os.PathLike) -> "RunRecord | None":
        """The record in `folder`, if there is one. Raises a `ValueError` if it cannot be read."""
        path = Path(folder, RECORD_NAME)
        if not path.is_file():
            return None
        try:
            content = json.loads(path.read_bytes())
            version = content.pop("format_version")
            if version in range(1, FORMAT_VERSION + 1):
                record = cls(**upgraded_record(content, version, path))
                record._check_names()
                return record
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"{path} is damaged ({error}). To go on with that run, name one of its checkpoints in "
                "--resume_from_checkpoint."
            ) from None
        raise ValueError(f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade it.")

    @classmethod
    def peek(cls, folder: str | os.PathLike) -> "RunRecord | None":
        """Like `load`, for a folder that may be someone else's: a record that cannot be read counts as none."""
        try:
            return cls.load(folder)
        except ValueError:
            return None

    def _check_names(self) -> None:
        """The run moves and deletes what its record names, so no name may lead out of its folder."""
        pending = [name for names in self.pending.values() for name in names]
        for name in [
            *self.files,
            *self.checkpoints,
            *self.trained_text,
            *pending,
            self.tracked_as.get("tensorboard", "none"),
        ]:
            if Path(name).name != name or name in ("", ".."):
                raise ValueError(f"{name!r} is not a name in its folder")
