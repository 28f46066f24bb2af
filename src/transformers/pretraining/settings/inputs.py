"""What one call of [`pretrain`] was given: flags, and objects in place of some."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import datasets

from ...modeling_utils import PreTrainedModel
from ...tokenization_utils_base import PreTrainedTokenizerBase
from ..families import LIBRARY_TYPE_KEY
from ..objectives.base import Objective
from .arguments import check_ranges
from .digests import digest
from .flags import LOCATION_FLAGS, SECRETS, Flags, normalize, without
from .flags_file import FILE_SUFFIXES, read_flags_file
from .named_recipes import with_named_recipe
from .user_code import code_flags, import_named, name_of


# For each object, the flags that would name the same thing.
RIVALS = {
    "model": ("model_name_or_path", "config_name", "model_type", "size", "config_overrides", "model_class"),
    "model_class": ("model_class",),
    "tokenizer": ("tokenizer_name",),
    "train_dataset": ("train_file", "dataset_name", "dataset_config_name"),
    "eval_dataset": ("validation_file",),
    "transform": ("transform",),
    "objective": ("objective",),
}
MODEL_OBJECTS = {"model", "pretrained_model"}
CODE = ("model_class", "transform", "objective")
# What training or saving changes in a config.
_VOLATILE = "use_cache dtype architectures transformers_version _name_or_path vocab_size".split() + [LIBRARY_TYPE_KEY]
_SAMPLED_ROWS = 16


def _is_pretrained(model: PreTrainedModel) -> bool:
    """Whether the weights were loaded. `name_or_path` does not tell, since a new model takes it from its config."""
    return any(getattr(weight, "_is_hf_initialized", False) for weight in model.parameters())


def mark_as_pretrained(model: PreTrainedModel, folder: Path) -> None:
    """Makes `model` look as if it had been loaded from `folder`, so that another call goes on with its tokenizer."""
    model.name_or_path = str(folder)
    for weight in model.parameters():
        weight._is_hf_initialized = True  # type: ignore[attr-defined]


def _rows_digest(rows: Any) -> str:
    if isinstance(rows, dict):
        return digest({str(split): _rows_digest(each) for split, each in rows.items()})
    if isinstance(rows, datasets.IterableDataset):
        # Iterating moves a stream's `state_dict()`, so look at a copy.
        return digest(rows.num_shards, list(islice(rows.with_format(None), 1)))
    stride = max(len(rows) // _SAMPLED_ROWS, 1)
    return digest(len(rows), rows.with_format(None)[::stride])


@dataclass
class Inputs:
    """The arguments of [`pretrain`]. Whatever could be a flag is one, in `flags`; the rest are objects or `None`."""

    flags: Flags
    model: Any = None
    model_class: Any = None
    tokenizer: Any = None
    train_dataset: Any = None
    eval_dataset: Any = None
    transform: Callable[[str], str] | None = None
    objective: Any = None

    @classmethod
    def gather(cls, flags: Flags, **objects: Any) -> "Inputs":
        flags, model = dict(flags), objects["model"]
        file = flags.pop("flags_file", None)
        if isinstance(model, str | os.PathLike) and os.fspath(model).lower().endswith(FILE_SUFFIXES) and not file:
            file, objects["model"] = model, None
        if isinstance(model, type):
            objects |= {"model": None, "model_class": model}
        elif isinstance(flags.get("model_class"), type):
            objects["model_class"] = flags.pop("model_class")
        if not isinstance(flags.get("objective"), str | None):
            objects["objective"] = own = flags.pop("objective")
            if isinstance(own, Objective):
                if objects["tokenizer"] not in (None, own.tokenizer) or flags.get("tokenizer_name"):
                    raise ValueError(
                        "The `objective` has its tokenizer. Name no other, or pass the objective's class."
                    )
                objects["tokenizer"] = own.tokenizer
        flags = normalize(flags)
        for name, flag in (
            ("model", "model_name_or_path"),
            ("tokenizer", "tokenizer_name"),
            ("transform", "transform"),
        ):
            if isinstance(objects[name], str | os.PathLike) and flag not in flags:
                flags[flag] = os.fspath(objects.pop(name))
        for name in ("train_dataset", "eval_dataset"):
            if isinstance(rows := objects[name], list | tuple):
                objects[name] = datasets.Dataset.from_list([{"text": r} if isinstance(r, str) else r for r in rows])
        flags = (normalize(read_flags_file(file)) if file else {}) | flags
        inputs = cls(with_named_recipe(flags, objects.get("model") is not None, "objective" in objects), **objects)
        inputs._check()
        if isinstance(inputs.train_dataset, datasets.IterableDataset | datasets.IterableDatasetDict):
            if not inputs.flags.setdefault("streaming", True):
                raise ValueError("`train_dataset` is a stream, so it cannot have `streaming=False`. Pass a table.")
        return inputs

    def _check(self) -> None:
        check_ranges(self.flags)
        tables = (datasets.Dataset, datasets.IterableDataset)
        expected: dict[str, tuple[Any, str]] = {
            "model": (PreTrainedModel, "a `PreTrainedModel`, its class, or a name"),
            "tokenizer": (PreTrainedTokenizerBase, "a tokenizer or its name"),
            "train_dataset": (
                (*tables, datasets.DatasetDict, datasets.IterableDatasetDict),
                "a table or stream of `datasets`, or a list of texts (files go in `train_file`)",
            ),
            "eval_dataset": (tables, "a table or stream of `datasets`, or a list of texts"),
            "transform": (Callable, "a function from text to text"),
            "objective": ((Objective, Callable), "a name, an `Objective`, or its class"),
        }
        for name, rivals in RIVALS.items():
            if (value := getattr(self, name)) is None:
                continue
            if clash := [flag for flag in rivals if flag in self.flags]:
                raise ValueError(f"`{name}` is given, so `{clash[0]}` would not be used. Pass only one of them.")
            if name in expected and not isinstance(value, expected[name][0]):
                raise TypeError(f"`{name}` must be {expected[name][1]}, not a {type(value).__name__}.")
        if self.model is not None and self.model_class is not None:
            raise ValueError("`model` is given, so `model_class` would not be used. Pass only one of them.")

    @property
    def command(self) -> Flags:
        """The flags that may be written down."""
        return without(self.flags, (*SECRETS, "prepare_only", "dry_run"))

    @property
    def run_flags(self) -> Flags:
        """The flags that say what the run is."""
        return without(self.command, LOCATION_FLAGS)

    @cached_property
    def objects(self) -> dict[str, str]:
        """A description of each object, which is the same whenever the program is run again."""
        described = {name: name_of(code) for name in CODE if (code := getattr(self, name))}
        if self.model is not None:
            config = self.model.config.to_dict()
            settings = {name: config[name] for name in sorted(config.keys() - _VOLATILE) if "_token_id" not in name}
            kind = "pretrained_model" if _is_pretrained(self.model) else "model"
            described[kind] = f"{name_of(type(self.model))} {digest(settings, list(self.model.state_dict()))}"
        if self.tokenizer is not None:
            described["tokenizer"] = (
                f"{name_of(type(self.tokenizer))} {digest(sorted(self.tokenizer.get_vocab().items()))}"
            )
        for name in ("train_dataset", "eval_dataset"):
            if (rows := getattr(self, name)) is not None:
                described[name] = f"{name_of(type(rows))} {_rows_digest(rows)}"
        return described

    def code(self, name: str, flags: Mapping[str, Any]) -> Any:
        """The user's own `model_class`, `transform` or `objective`, whether it was passed or `flags` name it."""
        return getattr(self, name) or (import_named(name, flags[name]) if name in code_flags(flags) else None)
