"""Works out the record of a new run from its request."""

import glob
import json
import os
from dataclasses import dataclass
from pathlib import Path

from .arguments import ModelArguments
from .families import family_of, library_type
from .flags import Flags, declared_defaults, part_of, spell
from .limits import check_flags
from .models import ModelBuilder
from .objectives.catalog import OBJECTIVES, noise_defaults
from .plan import derive
from .record import BEFORE_THE_CHOICE, RunRecord
from .report import say, warn
from .request import Request


PATH_FLAGS = (
    "train_file validation_file dataset_name model_name_or_path config_name tokenizer_name cache_dir deepspeed "
    "fsdp_config accelerator_config"
).split()


@dataclass
class Resolved:
    """The `record` that a run will keep, and the `values` of its flags here: with secrets, and with paths that work."""

    record: RunRecord
    values: Flags


def local_paths(flags: Flags, folder: Path) -> dict[str, list[str]]:
    """The relative paths among `flags`, as they are from `folder`, so that a resume can be started anywhere."""
    paths = {}
    for name in flags.keys() & PATH_FLAGS:
        texts = flags[name] if isinstance(flags[name], list) else [flags[name]]
        is_relative = all(isinstance(text, str) and not os.path.isabs(os.path.expanduser(text)) for text in texts)
        if is_relative and (name == "cache_dir" or all(map(_exists, texts))):
            paths[name] = [os.path.relpath(text, folder) for text in texts]
    return dict(sorted(paths.items()))


def _exists(pattern: str) -> bool:
    return os.path.exists(pattern) or next(glob.iglob(pattern, recursive=True), None) is not None


def found_again(record: RunRecord, home: Path) -> Flags:
    """The recorded relative paths, as they are from today's working folder."""
    found: Flags = {}
    for name, paths in record.paths.items():
        paths = [os.path.relpath(home / path) for path in paths]
        if name in record.flags and all(map(_exists, paths)):
            found[name] = paths if isinstance(record.flags[name], list) else paths[0]
    return found


def _inherited(flags: Flags, request: Request) -> Flags:
    """The length, the objective and the noise that the model to start from was pretrained with, and the text that it was spared."""
    origin = request.model.name_or_path if "pretrained_model" in request.objects else flags.get("model_name_or_path")
    record = RunRecord.peek(Path(origin).expanduser()) if origin else None
    if record is None or not record.trains:
        return {}
    if (transform := record.flags.get("transform") or record.objects.get("transform")) and not (
        request.transform or flags.get("transform")
    ):
        warn(f"{origin} was pretrained under the transform {transform}. If this text needs it too, pass it again.")
    names, earlier = {"max_seq_length"}, record.plan["objective"]
    is_open = request.objective is None and flags.get("objective", earlier) == earlier
    if is_open and earlier in OBJECTIVES:
        names |= {"objective", *noise_defaults(earlier)}
    elif is_open and "objective" not in flags:
        own = earlier or record.objects["objective"]
        warn(f"{origin} was pretrained with the objective {own}. To go on with that one, pass it again.")
    names |= set() if flags.keys() & {"source_weights", "sampling_alpha", "validation_file"} else {"hold_out"}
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
    inherited = _inherited(flags, request)
    model_type = _model_type(request, checkpoint)
    plan = derive(inherited | flags | ({"do_train": True} if is_resumed else {}), request.objects, model_type)
    if "init" in told:
        plan |= {name: flags.get(name, BEFORE_THE_CHOICE[name]) for name in ("demonstration", "halley")}
    check_flags(plan)
    usual = declared_defaults() | noise_defaults(plan["objective"]) | {"objective": family_of(model_type).objective}
    if own := {name: value for name, value in inherited.items() if value != usual[name]}:
        say(f"As when the model was pretrained: {spell(own)}")
    record = RunRecord(flags, plan, command=request.command, objects=request.objects, history=[(0, flags)])
    record.model_type = model_type
    record.paths, record.contents = local_paths(flags, folder), request.contents(plan, folder)
    return Resolved(record, request.flags | plan)
