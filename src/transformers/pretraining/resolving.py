"""Works out the record of a new run from its request."""

import glob
import json
import os
from dataclasses import dataclass
from pathlib import Path

from .arguments import ModelArguments
from .contents import Contents
from .families import family_of, library_type
from .flags import Flags, declared_defaults, part_of, spell
from .limits import check_flags
from .models import ModelBuilder
from .objectives.catalog import OBJECTIVES, noise_defaults
from .outputs import relative_path
from .plan import derive
from .record import BEFORE_FORMAT_3, BEFORE_THE_CHOICE, RunRecord
from .report import say, warn
from .request import Request
from .run_folder import require_sound_weights


PATH_FLAGS = (
    "train_file validation_file dataset_name model_name_or_path config_name tokenizer_name cache_dir deepspeed "
    "fsdp_config accelerator_config"
).split()
# The flags and objects that name a run's text.
TRAINING_TEXT = ("train_file", "dataset_name", "train_dataset")
VALIDATION_TEXT = ("validation_file", "eval_dataset")


@dataclass
class Origin:
    """The run that trained the weights so far: its `record`, the folder that holds it, and its `paths` from here."""

    record: RunRecord
    home: Path
    paths: Flags
    is_resumed: bool = False


@dataclass
class Resolved:
    """The `record` that a run will keep, and the `values` of its flags here: with secrets, and with paths that work."""

    record: RunRecord
    values: Flags
    origin: Origin | None = None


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
    return os.path.exists(pattern) or next(glob.iglob(pattern, recursive=True), None) is not None


def found_again(record: RunRecord, home: Path) -> Flags:
    """The recorded relative paths, as they are from today's working folder."""
    found: Flags = {}
    for name, paths in record.paths.items():
        paths = [relative_path(home / path) for path in paths]
        if name in record.flags and all(map(_exists, paths)):
            found[name] = paths if isinstance(record.flags[name], list) else paths[0]
    return found


def first_origin(flags: Flags, request: Request) -> Origin | None:
    """The run that made the model to start from, if that is a local one."""
    name = request.model.name_or_path if "pretrained_model" in request.objects else flags.get("model_name_or_path")
    record = RunRecord.peek(home := Path(name).expanduser()) if name else None
    return Origin(record, home.resolve(), found_again(record, home)) if record and record.trains else None


def _check_transform(origin: Origin, record: RunRecord, contents: Contents) -> None:
    earlier = origin.record
    transform = earlier.flags.get("transform") or earlier.objects.get("transform")
    if transform and "transform" not in record.contents:
        told = f"{origin.home} was pretrained under the transform {transform}"
        shared = record.contents.keys() & earlier.contents.keys() & {*TRAINING_TEXT, *VALIDATION_TEXT}
        if shared - set(contents.changed_since(earlier)):
            raise ValueError(f"{told}, on this very text. Pass it again or, to use the text as it is, builtins:str.")
        warn(f"{told}. If this text needs it too, pass it again.")


def _inherited(flags: Flags, request: Request, origin: Origin) -> Flags:
    """The length, the objective and the noise that the model was pretrained with, and the text that it was spared."""
    record = origin.record
    names, earlier = {"max_seq_length"}, record.plan["objective"]
    is_open = request.objective is None and flags.get("objective", earlier) == earlier
    if is_open and earlier in OBJECTIVES:
        names |= {"objective", "src_lang", *noise_defaults(earlier)}
    elif is_open and "objective" not in flags:
        own = earlier or record.objects["objective"]
        raise ValueError(
            f"{origin.home} was pretrained with the objective {own}. Name that one or another in --objective."
        )
    if "validation_file" not in flags and request.eval_dataset is None:
        names |= {"validation_split_percentage"} if record.plan.get("validation_split_percentage") else set()
        names |= set() if flags.keys() & {"source_weights", "sampling_alpha"} else {"hold_out"}
    return {name: value for name, value in record.plan.items() if name in names - flags.keys()}


def _told_by_position(checkpoint: str | None) -> Flags:
    """What a checkpoint without a record was saved under, where that may not be today's default."""
    if checkpoint is None:
        return {}
    try:
        position = json.loads(Path(checkpoint, "data_state_0.json").read_bytes())
        flags = {} if "rows" in position["loader"] else {"data_order": "trainer"}
        return flags | ({"hold_out": "head", "init": "stock"} if position["version"] == 1 else {})
    except (OSError, KeyError, TypeError, ValueError):
        return {"data_order": "trainer", "init": "stock"}


def _model_type(request: Request, checkpoint: str | None) -> str:
    if request.model is not None:
        return library_type(type(request.model.config))
    builder = ModelBuilder(part_of(request.flags, ModelArguments), request.code("model_class", request.flags))
    return builder.model_type("bart" if request.flags.get("objective") == "bart" else "t5", checkpoint)


def resolve_anew(request: Request, folder: Path, is_resumed: bool = False, checkpoint: str | None = None) -> Resolved:
    """For a new run in `folder`, or one that `is_resumed` from a `checkpoint` without a record."""
    flags = (told := _told_by_position(checkpoint)) | request.run_flags
    origin = first_origin(flags, request)
    inherited = _inherited(flags, request, origin) if origin else {}
    model_type = _model_type(request, checkpoint)
    plan = derive(inherited | flags | ({"do_train": True} if is_resumed else {}), request.objects, model_type)
    if "init" in told:
        plan |= {name: flags.get(name, BEFORE_THE_CHOICE[name]) for name in ("demonstration", "halley")}
    if is_resumed:
        plan |= BEFORE_FORMAT_3 if "init" in told else {}
    elif origin and not plan["do_train"] and origin.record.plan.get("byte_sentinels"):
        plan["byte_sentinels"] = True
    check_flags(plan)
    usual = declared_defaults() | noise_defaults(plan["objective"]) | {"objective": family_of(model_type).objective}
    if own := {name: value for name, value in inherited.items() if value != usual[name]}:
        say(f"As when the model was pretrained: {spell(own)}")
    record = RunRecord(flags, plan, command=request.command, objects=request.objects, history=[(0, flags)])
    record.model_type = model_type
    record.paths, contents = local_paths(flags, folder), Contents(request, plan, folder)
    contents.note_in(record)
    if origin and request.model is None:
        require_sound_weights(origin.home, origin.record)
    if origin:
        _check_transform(origin, record, contents)
    return Resolved(record, request.flags | plan, origin)
