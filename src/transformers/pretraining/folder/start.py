"""What a command starts from, and the record of a run that is new."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ...configuration_utils import PreTrainedConfig
from ...data.corpus.files import matching_paths
from ...models.auto.configuration_auto import CONFIG_MAPPING
from ...utils import CONFIG_NAME
from ..console import say, warn
from ..families import ENCODER_DECODER, family_of, library_type, saved_type, type_of
from ..objectives.catalog import OBJECTIVES, kind_of, noise_defaults
from ..settings.arguments import ModelArguments, check_ranges
from ..settings.defaults import DEFAULT_OUTPUT_DIR, is_continued, with_defaults
from ..settings.flags import Flags, declared_defaults, part_of, spell, without
from ..settings.inputs import Inputs
from ..settings.recipe import handed_down
from .input_digests import InputDigests
from .migrations import kept_for_a_score, unrecorded_flags
from .names import STATE_NAME, relative_path
from .record import RunRecord, Stage
from .run_folder import require_sound_weights


PATH_FLAGS = (
    "train_file validation_file dataset_name model_name_or_path config_name tokenizer_name cache_dir deepspeed "
    "fsdp_config accelerator_config"
).split()
# The flags and objects that name a run's text.
TRAINING_TEXT = ("train_file", "dataset_name", "train_dataset")
VALIDATION_TEXT = ("validation_file", "eval_dataset")


@dataclass(frozen=True)
class EarlierRun:
    """The run that trained the weights so far: its `record`, the folder that holds it, and its `paths` from here."""

    record: RunRecord
    home: Path
    paths: Flags
    is_resumed: bool = False


@dataclass(frozen=True)
class Start:
    """
    Attributes:
        path (`Path`): The run's folder.
        record (`RunRecord`): The run's record from now on.
        values (`dict`): Its flags here: with secrets, and with paths that work.
        origin (`EarlierRun`, *optional*): The run that trained the weights so far.
        stage (`str`): What is done already.
        checkpoint (`str`, *optional*): Where training goes on from.
        replaces (`bool`): Whether what is in the folder is to be replaced.
    """

    path: Path
    record: RunRecord
    values: Flags
    origin: EarlierRun | None = None
    stage: Stage = "training"
    checkpoint: str | None = None
    replaces: bool = False

    @property
    def step(self) -> int:
        return saved_step(self.checkpoint)

    @property
    def trains(self) -> bool:
        """Whether this command takes any training steps."""
        return self.record.trains and self.stage == "training"

    @property
    def saved(self) -> str | None:
        """Where the run's own config and tokenizer are, once it has saved any."""
        return str(self.path) if self.stage == "trained" else self.checkpoint


def saved_step(checkpoint: str | None) -> int:
    return json.loads(Path(checkpoint, STATE_NAME).read_bytes())["global_step"] if checkpoint else 0


def local_paths(flags: Flags, folder: Path) -> dict[str, list[str]]:
    """The relative paths among `flags`, as they are from `folder`, so that a resume can be started anywhere."""
    paths = {}
    for name in flags.keys() & PATH_FLAGS:
        texts = flags[name] if isinstance(flags[name], list) else [flags[name]]
        is_relative = all(isinstance(text, str) and not os.path.isabs(os.path.expanduser(text)) for text in texts)
        if is_relative and (name == "cache_dir" or all(map(_exists, texts))):
            paths[name] = [relative_path(text, folder) for text in texts]
    return dict(sorted(paths.items()))


def _exists(pattern: str) -> bool:
    return any(matching_paths(pattern))


def found_again(record: RunRecord, home: Path) -> Flags:
    """The recorded relative paths, as they are from today's working folder."""
    found: Flags = {}
    for name, paths in record.paths.items():
        paths = [relative_path(home / path) for path in paths]
        if name in record.flags and all(map(_exists, paths)):
            found[name] = paths if isinstance(record.flags[name], list) else paths[0]
    return found


def first_origin(flags: Flags, inputs: Inputs) -> EarlierRun | None:
    """The run that made the model to start from, if that is a local one."""
    name = inputs.model.name_or_path if "pretrained_model" in inputs.objects else flags.get("model_name_or_path")
    record = RunRecord.peek(home := Path(name).expanduser()) if name else None
    return EarlierRun(record, home.resolve(), found_again(record, home)) if record and record.pretrains else None


def _check_transform(origin: EarlierRun, record: RunRecord, contents: InputDigests) -> None:
    earlier = origin.record
    transform = earlier.flags.get("transform") or earlier.objects.get("transform")
    if transform and "transform" not in record.contents:
        told = f"{origin.home} was pretrained under the transform {transform}"
        shared = record.contents.keys() & earlier.contents.keys() & {*TRAINING_TEXT, *VALIDATION_TEXT}
        if shared - set(contents.changed_since(earlier)):
            raise ValueError(f"{told}, on this very text. Pass it again or, to use the text as it is, builtins:str.")
        warn(f"{told}. If this text needs it too, pass it again.")


def _inherited(flags: Flags, inputs: Inputs, origin: EarlierRun) -> Flags:
    """The length, the objective and the noise that the model was pretrained with, and the text that it was spared."""
    record = origin.record
    names, earlier = {"max_seq_length"}, record.plan["objective"]
    is_open = inputs.objective is None and flags.get("objective", earlier) == earlier
    if is_open and earlier in OBJECTIVES:
        names |= {"objective", *noise_defaults(earlier)}
        # Several codes belong to the sources that they were given with.
        is_same = len(record.plan.get("src_lang") or ()) < 2 or flags.get("train_file") == record.plan["train_file"]
        names |= {"src_lang"} if is_same else set()
    elif is_open and "objective" not in flags:
        own = earlier or record.objects["objective"]
        raise ValueError(
            f"{origin.home} was pretrained with the objective {own}. Name that one or another in --objective."
        )
    if "validation_file" not in flags and inputs.eval_dataset is None:
        names |= {"validation_split_percentage"} if record.plan.get("validation_split_percentage") else set()
        names |= set() if flags.keys() & {"source_weights", "sampling_alpha"} else {"hold_out"}
    return {name: value for name, value in record.plan.items() if name in names - flags.keys()}


def _going_on_from(earlier: RunRecord, flags: Flags) -> Flags:
    """Its optimizer, but not its batches and their noise, which the model has seen."""
    begun: Flags = {"earlier_optimizer": handed_down(earlier.plan, is_continued(earlier.plan, earlier.objects), flags)}
    plans = (declared_defaults() | each for each in (earlier.plan, flags))
    before, now = (each["seed"] if each["data_seed"] is None else each["data_seed"] for each in plans)
    is_open = "data_seed" not in flags and ("seed" not in flags or now == before)
    return begun | ({"data_seed": (before + 1) % 2**32} if is_open else {})


def model_type_of(inputs: Inputs, checkpoint: str | None = None) -> str:
    """The library's type that the model is of or derives from. No code of the model's folder is run to find that out."""
    objective = kind_of(inputs.flags.get("objective"))
    # Only the objective tells what kind of model a config of the user's own is for.
    assumed = "t5" if objective.architecture is ENCODER_DECODER else objective.model_type
    if inputs.model is not None:
        return type_of(inputs.model.config, assumed)
    args = part_of(inputs.flags, ModelArguments)
    has_config = checkpoint and not args.model_type and Path(checkpoint, CONFIG_NAME).is_file()
    source = args.config_name or args.model_name_or_path or (checkpoint if has_config else None)
    saved = PreTrainedConfig.get_config_dict(source, **args.hub)[0] if source else {}
    if own_class := inputs.code("model_class", inputs.flags):
        config_class = getattr(own_class, "config_class", None)
        # If no config can be made, building the model will say why.
        with suppress(Exception):
            return type_of(config_class.from_dict(saved), assumed)  # type: ignore[union-attr]
        return library_type(config_class, assumed)
    name = saved_type(saved) if source else args.model_type or objective.model_type
    return library_type(CONFIG_MAPPING[name], assumed) if name in CONFIG_MAPPING else assumed


def default_folder(inputs: Inputs) -> str:
    """Where a run goes without `--output_dir`. If its model cannot be read, a later step says why."""
    with suppress(OSError, ValueError):
        family = family_of(model_type := model_type_of(inputs))
        if family.architecture is not ENCODER_DECODER:
            return f"{model_type}-{family.objective}"
    return DEFAULT_OUTPUT_DIR


def start_anew(inputs: Inputs, folder: Path, checkpoint: str | None = None) -> Start:
    """A new run in `folder`, or one that goes on from a `checkpoint` without a record."""
    unrecorded, kept = unrecorded_flags(checkpoint) if checkpoint else ({}, {})
    flags = unrecorded | inputs.run_flags
    origin = first_origin(flags, inputs)
    inherited = _inherited(flags, inputs, origin) if origin else {}
    model_type = model_type_of(inputs, checkpoint)
    begun: Flags = {"do_train": True} if checkpoint else {}
    if origin and not checkpoint and with_defaults(flags, inputs.objects, model_type)["do_train"]:
        begun = _going_on_from(origin.record, flags)
    plan = with_defaults(inherited | flags | begun, inputs.objects, model_type)
    plan |= kept_for_a_score(origin.record.plan) if origin and not plan["do_train"] else without(kept, flags)
    check_ranges(plan)
    family = family_of(model_type)
    usual = declared_defaults() | noise_defaults(plan["objective"])
    usual |= {"objective": family.objective, "max_seq_length": family.length}
    if own := {name: value for name, value in inherited.items() if value != usual[name]}:
        say(f"As when the model was pretrained: {spell(own)}")
    record = RunRecord(flags, plan, command=inputs.command, objects=inputs.objects, history=[(0, flags)])
    contents = InputDigests(inputs, plan, folder)
    record = contents.noted_in(replace(record, model_type=model_type, paths=local_paths(flags, folder)))
    if origin and inputs.model is None:
        require_sound_weights(origin.home, origin.record)
    if origin:
        _check_transform(origin, record, contents)
    return Start(folder, record, inputs.flags | plan, origin, checkpoint=checkpoint)
