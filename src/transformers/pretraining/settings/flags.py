"""Brings flags into one form, whether they came from a command line, a file or a call."""

import json
import os
import shlex
from argparse import ArgumentTypeError
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, fields
from difflib import get_close_matches
from enum import Enum
from functools import cache
from numbers import Real
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from ...data.corpus.arguments import CorpusArguments
from ...hf_argparser import string_to_bool
from ...training_args import TrainingArguments
from .arguments import FlaxArguments, ModelArguments, ObjectiveArguments, RunArguments


Flags = dict[str, Any]
# The dataclasses whose fields are a command's flags.
Groups = tuple[Any, ...]

GROUPS: Groups = (
    ModelArguments,
    CorpusArguments,
    ObjectiveArguments,
    RunArguments,
    TrainingArguments,
    FlaxArguments,
)
SECRETS = ("token", "hub_token")
# These say where a run is, or how far to take it, and not what it is.
LOCATION_FLAGS = ("output_dir", "resume_from_checkpoint", "overwrite_output_dir", "prepare_only", "dry_run")
# These say where a run is uploaded to.
UPLOAD_FLAGS = ("push_to_hub", "hub_")
# With --total_batch_size, flags that start like this fit a run to its hardware, and do not make it another run.
_HARDWARE = (
    "activation_checkpointing auto_find_batch_size dataloader_m dataloader_num dataloader_p ddp_ fsdp per_device_ "
    "peak_tflops save_minutes save_on_each_node use_cpu"
).split()
# What --config_overrides can change in the middle of a run.
LIVE_OVERRIDES = (
    "dropout_rate dropout attention_dropout activation_dropout hidden_dropout_prob attention_probs_dropout_prob "
    "embedding_dropout mlp_dropout resid_pdrop embd_pdrop attn_pdrop"
).split()

# They mean this even where a flag takes either a switch or a name.
_SWITCH_WORDS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
_KIND_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "a mapping",
}


def _alternatives(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


@cache
def _types(groups: Groups) -> dict[str, tuple[Any, ...]]:
    hints: dict[str, tuple[Any, ...]] = {}
    for group in groups:
        declared = get_type_hints(group)
        hints |= {each.name: _alternatives(declared[each.name]) for each in fields(group) if each.init}
    return hints | {"fsdp": (bool, str), "resume_from_checkpoint": (bool, str)}


def kinds_of(name: str, groups: Groups) -> list[Any]:
    """The types that a flag can have, without their parameters."""
    return [get_origin(hint) or hint for hint in _types(groups).get(name, ())]


@cache
def declared_defaults() -> Flags:
    return {each.name: each.default for group in GROUPS for each in fields(group) if each.default is not MISSING}


def without(flags: Mapping[str, Any], names: Any) -> Flags:
    return {name: value for name, value in flags.items() if name not in names}


def hardware_flags(flags: Mapping[str, Any]) -> set[str]:
    return {name for name in flags if "total_batch_size" in flags and name.startswith(tuple(_HARDWARE))}


def passing_flags(flags: Mapping[str, Any]) -> set[str]:
    """Those that a run's own command may add or leave out, and still be that run's."""
    return hardware_flags(flags) | {name for name in flags if name.startswith(UPLOAD_FLAGS)}


def part_of(flags: Mapping[str, Any], group: Any, **extra: Any) -> Any:
    """The dataclass `group`, from those of `flags` that it has."""
    return group(**{each.name: flags[each.name] for each in fields(group) if each.name in flags}, **extra)


def unknown_flag(name: str, groups: Groups) -> ValueError:
    nearest = get_close_matches(name.replace("-", "_"), _types(groups), n=1)
    advice = f"Did you mean --{nearest[0]}?" if nearest else "--help_all lists them."
    return ValueError(f"There is no flag --{name}. {advice}")


def _plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    return [_plain(each) for each in value] if isinstance(value, list | tuple) else value


def _typed(name: str, value: Any, groups: Groups) -> Any:
    hints, kinds = _types(groups)[name], kinds_of(name, groups)
    choices = [choice for hint in hints if get_origin(hint) is Literal for choice in get_args(hint)]
    if list in kinds and (isinstance(value, list) or (isinstance(value, str) and str not in kinds)):
        item = next((get_args(hint)[0] for hint in hints if get_origin(hint) is list), str)
        items = value if isinstance(value, list) else [value]
        return [_converted(name, each, [float if item is float else str]) for each in items]
    if name == "size" and type(value) is int:
        return str(value)
    return value if value in choices else _converted(name, value, kinds, choices)


def _converted(name: str, value: Any, kinds: list[Any], choices: Sequence[Any] = ()) -> Any:
    if bool in kinds and str(value).lower() in _SWITCH_WORDS:
        return _SWITCH_WORDS[str(value).lower()]
    if type(value) in kinds:
        return value
    try:
        if isinstance(value, Real | str) and not isinstance(value, bool):
            if float in kinds:
                return float(value)
            if int in kinds and float(value).is_integer():
                return int(float(value))
        if bool in kinds and isinstance(value, str | int):
            return string_to_bool(str(value))
    except (ArgumentTypeError, ValueError):
        pass
    wanted = [*choices, *(_KIND_NAMES[kind] for kind in kinds if kind in _KIND_NAMES)]
    given = "" if name in SECRETS else f", not {value!r}"
    raise ValueError(f"--{name} must be {' or '.join(map(str, wanted)) or 'left out'}{given}.")


def normalize(flags: Mapping[str, Any], groups: Groups = GROUPS) -> Flags:
    """`flags` in JSON's types, and without those that are `None`. An unknown name or a wrong type is a `ValueError`."""
    normal = {}
    for name, value in flags.items():
        if name not in _types(groups):
            raise unknown_flag(str(name), groups)
        if value is not None:
            try:
                normal[name] = json.loads(json.dumps(_typed(name, _plain(value), groups)))
            except TypeError:
                raise ValueError(
                    f"--{name} must be made of text and numbers, so that the run can record it."
                ) from None
    if resume := normal.pop("resume_from_checkpoint", False):
        normal["resume_from_checkpoint"] = "true" if resume is True else resume
    return normal


def spell(flags: Mapping[str, Any]) -> str:
    """`flags` as they are typed in a shell."""
    words = []
    for name, value in flags.items():
        if value == []:
            continue
        if value is True and (name == "fsdp" or isinstance(declared_defaults().get(name), bool)):
            words.append(f"--{name}")
            continue
        items = value if isinstance(value, list) else [value]
        texts = [each if isinstance(each, str) else json.dumps(each).removesuffix(".0") for each in items]
        is_mistakable = len(texts) == 1 and texts[0].startswith("-")
        words += [f"--{name}={texts[0]}"] if is_mistakable else [f"--{name}", *texts]
    return shlex.join(words)


def parse_overrides(text: str | None) -> dict[str, str]:
    items = [item.split("=") for item in (text or "").split(",") if item.strip()]
    if any(len(item) != 2 for item in items):
        raise ValueError(f"--config_overrides must look like `d_model=256,dropout_rate=0.0`, not {text!r}.")
    return {name.strip(): value.strip() for name, value in items}
