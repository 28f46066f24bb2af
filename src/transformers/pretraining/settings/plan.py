"""
A run's flags with every default filled in. `Settings` has those that are known before the text is read, and `Plan`
also those that depend on the text and the model. Neither changes once it is made.
"""

import math
from collections.abc import Collection, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

import torch

from ...data.corpus.arguments import CorpusArguments
from ...trainer import Trainer
from ...trainer_utils import has_length
from ...training_args import OptimizerNames, TrainingArguments
from ..console import say, warn
from ..families import Family, family_of, finds_idle_weights
from ..objectives.catalog import kind_of
from ..tuned_init import TunedStart
from .arguments import ModelArguments, ObjectiveArguments, RunArguments
from .batch_size import lanes_for, split_step
from .combinations import check_combinations
from .defaults import is_continued
from .flags import Flags, declared_defaults, part_of, spell
from .flags_file import read_flags_file
from .hardware import default_workers
from .inputs import MODEL_OBJECTS
from .recipe import RECIPES, WARMUP_SHARE, Workload, recipe
from .schedule import intervals, is_steady
from .sizes import size_name


@dataclass(frozen=True)
class Settings:
    """
    Attributes:
        given (`Mapping`): The flags that the user has given, over all commands of the run.
        values (`Mapping`): Every flag that is set, for this machine. The other attributes hold the same, typed.
        objects (`frozenset`): The names of what was passed as an object.
        model_type (`str`): The library's type that the model is of, or derives from.
    """

    given: Mapping[str, Any]
    values: Mapping[str, Any]
    objects: frozenset[str]
    model_type: str
    model: ModelArguments
    corpus: CorpusArguments
    objective: ObjectiveArguments
    run: RunArguments
    training: TrainingArguments

    @property
    def family(self) -> Family:
        return family_of(self.model_type)

    @property
    def has_weights(self) -> bool:
        """Whether the run begins with pretrained ones."""
        return is_continued(self.values, self.objects)

    @property
    def step_rows(self) -> int:
        """The rows of a step, in all processes together."""
        args = self.training
        return self.run.total_batch_size or args.train_batch_size * args.gradient_accumulation_steps * args.world_size

    @property
    def lanes(self) -> int:
        """How many parts a stream is read in."""
        fitting = min(lanes_for(self.step_rows), self.corpus.max_train_samples or self.step_rows)
        return self.values.get("lanes") or self.run.stream_lanes or fitting

    @property
    def lacks_steps(self) -> bool:
        """Whether they are still to be worked out from `--max_minutes`."""
        return bool(self.run.max_minutes) and self.training.max_steps < 0

    @property
    def needs_timing(self) -> bool:
        return self.lacks_steps or self.run.dry_run

    def with_values(self, values: Mapping[str, Any]) -> "Settings":
        return replace(self, **_typed({**self.values, **values}, self.objects))

    def rows_to_train(self, rows: Any) -> float:
        """In the whole run, given the `rows` of one epoch."""
        if self.training.max_steps > 0:
            return self.training.max_steps * self.step_rows
        # Trainer will refuse a dataset without a length, and say why.
        return self.training.num_train_epochs * len(rows) if has_length(rows) else 0


@dataclass(frozen=True)
class Plan(Settings):
    """What is `chosen` for the text and the model goes into the run's record, and holds for every resume."""

    chosen: Mapping[str, Any]

    @property
    def optimizer_flags(self) -> str:
        """As they would be typed."""
        args = self.training
        flags: Flags = {"optim": OptimizerNames(args.optim).value, "optim_args": args.optim_args}
        flags |= {"learning_rate": args.learning_rate, "embedding_rate": self.run.embedding_rate}
        return spell({name: value for name, value in flags.items() if value is not None})


def _typed(values: Flags, objects: Collection[str]) -> dict[str, Any]:
    """The attributes that follow from `values`."""
    groups = {"model": ModelArguments, "objective": ObjectiveArguments, "run": RunArguments}
    parts = {name: part_of(values | {"size": size_name(values)}, group) for name, group in groups.items()}
    parts["corpus"] = part_of(values, CorpusArguments, has_dataset="train_dataset" in objects)
    # `TrainingArguments` changes the dicts that it is given.
    args = part_of(deepcopy(values), TrainingArguments)
    if values.get("halley"):
        args.optim_args = ",".join(filter(None, [args.optim_args, "halley=True"]))
    if rows := values.get("total_batch_size"):
        split = split_step(rows, args.world_size * max(args.n_gpu, 1), args.per_device_train_batch_size)
        args.per_device_train_batch_size, args.gradient_accumulation_steps = split
    if args.fsdp_plugin_args and "state_dict_type" not in str(args.fsdp_config) and not args.save_only_model:
        args.fsdp_plugin_args["state_dict_type"] = "SHARDED_STATE_DICT"
    return parts | {"training": args, "values": MappingProxyType(values)}


def make_settings(given: Flags, values: Flags, objects: Collection[str], model_type: str) -> Settings:
    """From the flags that are `given`, and their `values` with all defaults. Refuses those that cannot work together."""
    check_combinations(given, values, objects, model_type)
    # A `forward` of one's own need not name its arguments.
    values = {"remove_unused_columns": False, **values}
    if "dataloader_num_workers" not in values and (workers := default_workers(values, objects)):
        # Started in another way, as Python 3.14 would, each would run the user's script again.
        values = {"dataloader_num_workers": workers, "dataloader_multiprocessing_context": "fork", **values}
    if (
        values.get("streaming")
        and values["data_order"] == "trainer"
        and not kind_of(values["objective"]).has_one_shape
    ):
        values["accelerator_config"] = _without_dispatch(values.get("accelerator_config"))
    settings = Settings(
        given=MappingProxyType(dict(given)),
        objects=frozenset(objects),
        model_type=model_type,
        **_typed(values, objects),
    )
    args = settings.training
    if args.do_train and args.optim in RECIPES and not args.optim_target_modules:
        # A stand-in model, so that a mistake in --optim_args shows before the corpus is prepared.
        stand_in: Any = torch.nn.Linear(1, 1, device="meta")
        Trainer.get_optimizer_cls_and_kwargs(args, stand_in)
    return settings


def _without_dispatch(config: dict[str, Any] | str | None) -> dict[str, Any]:
    """To hand out the batches of a stream, the first process would join them, for which they need one shape."""
    settings = read_flags_file(config) if isinstance(config, str) else config or {}
    if settings.get("dispatch_batches"):
        raise ValueError("This objective's batches differ in shape. Set `dispatch_batches` to false.")
    return {**settings, "dispatch_batches": False}


def make_plan(settings: Settings, work: Workload | None) -> Plan:
    """Decides what has waited for the `work`. A command that trains nothing has none, and leaves nothing to decide."""
    chosen, defaults = (_choices(settings, work), _trainer_defaults(settings, work)) if work else ({}, {})
    typed = _typed(defaults | dict(settings.values) | chosen, settings.objects)
    return Plan(**vars(settings) | typed, chosen=MappingProxyType(chosen))


def _choices(settings: Settings, work: Workload) -> Flags:
    chosen: Flags = _initial_values(settings, work.model) if work.is_new else {"init": settings.model.init}
    chosen |= {"lanes": settings.lanes} if work.has_lanes else {}
    if "halley" in settings.values:
        # The run chose its recipe when it began.
        return chosen
    if is_steady(settings.values) and work.is_new:
        # The run may be made longer, so nothing before its decay may depend on its length, except through its warm-up.
        chosen["first_steps"] = steps = math.ceil(work.steps)
        warmup = settings.given.get("warmup_steps", WARMUP_SHARE)
        work = replace(work, steps=max(warmup if warmup >= 1 else math.ceil(steps * warmup), 1) / WARMUP_SHARE)
    flags, has_weights = dict(settings.given) | chosen, settings.has_weights
    flags["earlier_optimizer"] = settings.values.get("earlier_optimizer")
    unset = {name: declared_defaults().get(name) for name in recipe(flags, has_weights, settings.family)}
    return chosen | unset | recipe(flags, has_weights, settings.family, work)


def _initial_values(settings: Settings, model: Any) -> Flags:
    """What `--init` says, if that can be done, and which of a plain model's tuned tensors stay `untuned` here."""
    is_wanted, is_asked, name = settings.model.init == "tuned", "init" in settings.given, type(model).__name__
    is_unasked_object = "model" in settings.objects and not is_asked and not settings.run.adafactor
    if not is_wanted and not (is_unasked_object and settings.family.has_tuned_init):
        return {"init": "stock"}
    start = TunedStart(model)
    if is_asked and not start.is_possible:
        raise ValueError(f"--init tuned has no values for the layers of this {name}. Drop it.")
    init = "tuned" if is_wanted and start.is_possible else "stock"
    untuned = start.untuned if is_wanted else start.all_names()
    if init == "tuned":
        say(f"It starts from {'partly ' * bool(untuned)}tuned initial values. --init stock keeps its class's own.")
    elif start.is_possible:
        warn(
            'The model keeps the weights that it came with. With `init="tuned"`, which a model from a class or a config '
            "gets, it learns far sooner."
        )
    if untuned:
        warn(
            f"This {name} does not get the tuned values of a plain model's {', '.join(untuned)}. To compare the two, "
            "give both --init stock."
        )
    elif not start.is_possible:
        say(f"No values are tuned for the layers of this {name}.")
    return {"init": init, "untuned": untuned}


def _trainer_defaults(settings: Settings, work: Workload) -> Flags:
    batches = settings.training.gradient_accumulation_steps if settings.run.data_order == "trainer" else 1
    # As in the Flax script, an epoch has only full batches, if there is one.
    defaults = {"dataloader_drop_last": not has_length(work.rows) or len(work.rows) >= settings.step_rows // batches}
    defaults |= intervals(settings.values, work.steps, settings.step_rows)
    # The search costs time at every step. An object may have been given weights that nothing uses.
    searches = finds_idle_weights(work.model, settings.model_type)
    if searches or (searches is False and not settings.objects & MODEL_OBJECTS):
        defaults["ddp_find_unused_parameters"] = searches
    return defaults
