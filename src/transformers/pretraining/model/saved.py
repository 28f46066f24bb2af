"""Opens a trained model for use: a run, a checkpoint or a model on the Hub."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...configuration_utils import PreTrainedConfig
from ...tokenization_utils_base import PreTrainedTokenizerBase
from ...trainer_resume.checkpoints import find_whole_checkpoint
from ...utils import cached_file
from ..console import warn
from ..folder.names import RECORD_NAME
from ..folder.record import RunRecord
from ..folder.run_folder import require_sound_weights
from ..objectives.languages import load_with_codes
from ..settings.arguments import ModelArguments
from ..settings.flags import Flags, part_of, without
from ..settings.user_code import import_named, without_unasked_code
from .build import ModelBuilder
from .config_tokens import with_ids_of_config


@dataclass(frozen=True)
class SavedModel:
    """
    Attributes:
        source (`str`): What `from_pretrained` takes. For an unfinished run it is the newest checkpoint.
        record (`RunRecord`, *optional*): That of the run, if it is one.
        flags (`dict`): The run's, with the given ones over them. They name no code that this user has not asked for.
        objects (`dict`): The user's own code that was passed as an object.
    """

    source: str
    record: RunRecord | None
    flags: Flags
    objects: dict[str, Any]

    @classmethod
    def open(cls, name: str, flags: Flags, **objects: Any) -> "SavedModel":
        source = str(folder) if (folder := Path(name).expanduser()).exists() else name
        if not folder.exists():
            # A run that was uploaded has its record with it.
            lenient = {f"_raise_exceptions_for_{each}": False for each in ("missing_entries", "connection_errors")}
            found = cached_file(name, RECORD_NAME, **part_of(flags, ModelArguments).hub, **lenient)
            folder = Path(found).parent if found else folder
        if record := RunRecord.load(folder):
            # A checkpoint has the consent that was given to its run.
            home = folder.resolve().parent if record.stage == "checkpoint" else folder.resolve()
            flags = without(without_unasked_code(record.plan, home), ["cache_dir"]) | flags
            if record.stage == "training":
                if (newest := find_whole_checkpoint(folder)) is None:
                    raise ValueError(f"The run in {folder} has not saved a model yet.")
                source = newest
                warn(f"The run is not finished, so this is {source}.")
            else:
                require_sound_weights(folder, record)
        return cls(source, record, flags, objects)

    def code(self, name: str) -> Any:
        """The user's own `model_class`, `transform` or the like, if there is one."""
        spelling = self.flags.get(name) or ""
        return self.objects.get(name) or (import_named(name, spelling) if spelling else None)

    @property
    def lacking_transform(self) -> str | None:
        """The name of the transform that the model was trained under, unless there is one to use."""
        if self.record is None or self.flags.get("transform") or self.objects.get("transform"):
            return None
        return self.record.plan.get("transform") or self.record.objects.get("transform")

    @property
    def builder(self) -> ModelBuilder:
        return ModelBuilder(part_of(self.flags, ModelArguments), self.code("model_class"))

    def tokenizer(self) -> PreTrainedTokenizerBase:
        args = self.builder.args
        tokenizer = load_with_codes(self.source, trust_remote_code=args.trust_remote_code, **args.hub)
        return with_ids_of_config(tokenizer, PreTrainedConfig.get_config_dict(self.source, **args.hub)[0])
