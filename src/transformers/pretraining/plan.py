"""Resolves flags into the plan of a run."""

import multiprocessing
import os
from collections.abc import Collection
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from ..data.corpus.arguments import CorpusArguments
from ..trainer import Trainer
from ..training_args import TrainingArguments
from ..utils import is_torch_tf32_available, is_torch_xla_available
from .arguments import ModelArguments, ObjectiveArguments, RunArguments
from .families import family_of
from .flags import Flags, part_of, read_flags_file, without
from .objectives.catalog import OBJECTIVES, check_objective, noise_defaults
from .order.batch_size import split_step
from .recipes import RECIPES, with_recipe
from .report import say, warn
from .restarts import use_fresh_store


DEFAULT_OUTPUT_DIR = "t5-mlm"
# The filter would hide a NaN loss, and waits for the GPU at every step.
_DEFAULTS = {"do_eval": True, "logging_nan_inf_filter": False, "save_checksums": True, "hold_out": "spread"}
_TINY_LENGTH = 64
_MOST_WORKERS = 4
_DEMONSTRATION = {
    "max_steps": 1000,
    "per_device_train_batch_size": 16,
    "per_device_eval_batch_size": 64,
    "logging_steps": 100,
}
# What sets up the processes, which has to be done before they can agree on anything else.
_LAUNCH_FLAGS = ("use_cpu", "ddp_backend", "ddp_timeout", "deepspeed", "accelerator_config")
# What a machine without GPUs, which only prepares the text, might refuse.
_DEVICE_FLAGS = (
    "bf16 fp16 tf32 bf16_full_eval fp16_full_eval fsdp fsdp_config deepspeed ddp_backend parallelism_config"
).split()


@dataclass(frozen=True)
class Plan:
    """Everything that decides a run, apart from the objects that a program passes."""

    model: ModelArguments
    corpus: CorpusArguments
    objective: ObjectiveArguments
    run: RunArguments
    training: TrainingArguments

    @property
    def step_rows(self) -> int:
        """The rows of a step, in all processes together."""
        args = self.training
        return self.run.total_batch_size or args.train_batch_size * args.gradient_accumulation_steps * args.world_size


def _flag_of_trainers_loader(flags: Flags) -> str | None:
    """One that only Trainer's own data loader can follow."""
    config = flags.get("accelerator_config") or {}
    is_about_batches = any(word in str(config) for word in ("_batches", "_sampler", "num_steps"))
    asked = {
        "train_sampling_strategy": flags.get("train_sampling_strategy", "random") != "random",
        "dataloader_in_order": flags.get("dataloader_in_order") is False,
        "accelerator_config": is_about_batches or (isinstance(config, str) and not config.startswith("{")),
        "parallelism_config": bool(flags.get("parallelism_config")),
    }
    return next((name for name, is_asked in asked.items() if is_asked), None)


def derive(given: Flags, objects: Collection[str] = (), model_type: str = "t5") -> Flags:
    """
    The flags `given`, and all that follows from them on any hardware. A flag always wins.

    Args:
        given (`dict`):
            Normalized flags.
        objects (`Collection[str]`):
            What was passed to [`pretrain`] as an object, under the names of `Request.objects`.
        model_type (`str`):
            The library's type that the model is of, or derives from.
    """
    flags = dict(given)
    if "evaluation_strategy" in flags:
        flags["eval_strategy"] = flags.pop("evaluation_strategy")
    if dtype := flags.pop("dtype", None):
        flags = {"bf16": dtype == "bfloat16", "fp16": dtype == "float16", **flags}

    present = {name for name, value in flags.items() if value} | set(objects)
    is_continued = bool(present & {"model_name_or_path", "pretrained_model"})
    family = family_of(model_type)
    objective = None if "objective" in objects else flags.get("objective", family.objective)
    defaults: Flags = {**_DEFAULTS, "max_seq_length": ObjectiveArguments.max_seq_length}
    defaults |= noise_defaults(objective)
    if not is_continued and not present & {"config_name", "model_type", "model"}:
        defaults["max_seq_length"] = _TINY_LENGTH
    if not present & {"dataset_name", "train_file", "train_dataset", "num_train_epochs"}:
        defaults |= _DEMONSTRATION
    if not present & {"dataset_name", "train_file", "train_dataset"}:
        defaults["demonstration"] = "docstrings"
    if "eval_steps" in flags:
        defaults["eval_strategy"] = "steps"
    defaults["data_order"] = "trainer" if _flag_of_trainers_loader(flags) or is_torch_xla_available() else "portable"
    if flags.get("save_minutes") and not flags.keys() & {"save_steps", "load_best_model_at_end"}:
        defaults["save_strategy"] = "no"
    # Asking only for a pretrained model's evaluation is the one way to get no training without saying so.
    defaults["do_train"] = not (is_continued and present & {"do_eval", "do_predict"})
    # A model object has its weights already, and the Flax script's flags mean what they did there.
    is_tuned = family.has_tuned_init and not is_continued and not present & {"model", "adafactor"}
    flags = {"init": "tuned" if is_tuned else "stock", **flags}
    return defaults | with_recipe(flags, is_continued, family) | {"objective": objective}


def hardware_defaults(flags: Flags) -> Flags:
    """What is chosen anew each time that a run starts, since it may come back on another machine."""
    has_accelerator = torch.accelerator.is_available() or is_torch_xla_available()
    # Processes cannot share a Mac's GPU, so they train together on its CPU.
    has_accelerator &= not (torch.backends.mps.is_available() and int(os.environ.get("WORLD_SIZE", 1)) > 1)
    has_cuda = torch.cuda.is_available() and not flags.get("use_cpu")
    has_bf16 = has_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
    return {
        # Without this, accelerate would let each of torchrun's processes train alone, all into the same folder.
        "use_cpu": "LOCAL_RANK" in os.environ and not has_accelerator,
        "fast_training": bool(flags.get("use_cpu"))
        or not has_accelerator
        or (has_cuda and not flags.get("deepspeed")),
        "dataloader_pin_memory": has_cuda,
        "bf16": has_bf16 and not flags.get("fp16"),
        "tf32": (has_cuda and is_torch_tf32_available()) or None,
    }


def _default_workers(values: Flags, objects: Collection[str]) -> int:
    """A GPU's batches are made ahead in other processes, where that changes no row and runs no code of the user's."""
    is_own = {"transform", "objective", "train_dataset"} & set(objects) or values.get("transform")
    if not torch.cuda.is_available() or values["use_cpu"] or values["data_order"] != "portable":
        return 0
    # Otherwise each worker would run the user's script again.
    if is_own or values["objective"] not in OBJECTIVES or multiprocessing.get_all_start_methods()[0] != "fork":
        return 0
    cores = len(psutil.Process().cpu_affinity()) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(min(cores - 1, _MOST_WORKERS), 0)


def _for_this_machine(flags: Flags) -> Flags:
    # `TrainingArguments` changes the dicts that it is given.
    flags = deepcopy(flags)
    if flags.get("prepare_only"):
        flags = without(flags, _DEVICE_FLAGS) | {"use_cpu": True}
    return hardware_defaults(flags) | flags


def launch_processes(flags: Flags) -> TrainingArguments:
    """Connects this process to the others, if there are any. Only its place among them is to be read from the result."""
    use_fresh_store()
    flags = _for_this_machine(flags)
    return TrainingArguments(DEFAULT_OUTPUT_DIR, **{name: flags[name] for name in _LAUNCH_FLAGS if name in flags})


def _without_dispatch(config: dict[str, Any] | str | None) -> dict[str, Any]:
    """To hand out the batches of a stream, the first process would join them, for which they need one shape."""
    settings = read_flags_file(config) if isinstance(config, str) else config or {}
    if settings.get("dispatch_batches"):
        raise ValueError("Only --objective span makes batches of one shape. Set `dispatch_batches` to false.")
    return {**settings, "dispatch_batches": False}


def _fit_to_processes(values: Flags, processes: int, share_a_disk: bool) -> None:
    if values.get("fsdp") and processes == 1:
        say("There is one process, so --fsdp has nothing to shard. To use several, start them with torchrun.")
        values |= {"fsdp": None, "fsdp_config": None}
    if not share_a_disk:
        say("The nodes share no disk, so each keeps a copy of the run.")
    if values.get("save_on_each_node", not share_a_disk) == share_a_disk:
        warn(
            f"--save_on_each_node is not followed, since the processes write to {'one disk' if share_a_disk else 'several'}."
        )
    # A run always saves on a signal, and in its own way.
    values |= {"save_on_each_node": not share_a_disk, "enable_jit_checkpoint": False}


def _set_batches(values: Flags, run: RunArguments, args: TrainingArguments) -> None:
    if name := _flag_of_trainers_loader(values):
        if run.data_order == "portable":
            raise ValueError(f"--{name} is for Trainer's own data loader. Drop it, or pass --data_order trainer.")
        if run.total_batch_size:
            raise ValueError(f"With --{name}, a step's rows depend on the hardware. Drop it, or --total_batch_size.")
    if run.stream_lanes and not (values.get("streaming") and run.data_order == "portable"):
        raise ValueError("--stream_lanes needs --streaming, and the portable --data_order. Drop it.")
    if run.total_batch_size:
        if "gradient_accumulation_steps" in values:
            raise ValueError("--total_batch_size sets the accumulation. Drop it, or --gradient_accumulation_steps.")
        devices = args.world_size * max(args.n_gpu, 1)
        split = split_step(run.total_batch_size, devices, args.per_device_train_batch_size)
        args.per_device_train_batch_size, args.gradient_accumulation_steps = split


def make_plan(values: Flags, objects: Collection[str], processes: int = 1, share_a_disk: bool = True) -> Plan:
    """Turns the result of `derive` into a plan, and refuses values that cannot work together."""
    values = _for_this_machine(values)
    values.setdefault("dataloader_num_workers", _default_workers(values, objects))
    _fit_to_processes(values, processes, share_a_disk)
    given = dict(values)
    if values.get("streaming") and values["objective"] != "span" and values["data_order"] == "trainer":
        values["accelerator_config"] = _without_dispatch(values.get("accelerator_config"))
    corpus = part_of(values, CorpusArguments, has_dataset="train_dataset" in objects)
    others = (part_of(values, group) for group in (ObjectiveArguments, RunArguments, TrainingArguments))
    plan = Plan(part_of(values, ModelArguments), corpus, *others)
    args = plan.training
    _set_batches(given, plan.run, args)
    if args.fsdp_plugin_args and "state_dict_type" not in str(args.fsdp_config) and not args.save_only_model:
        args.fsdp_plugin_args["state_dict_type"] = "SHARDED_STATE_DICT"
    if not (args.do_train or args.do_eval or args.do_predict):
        raise ValueError("With --do_train and --do_eval both false there is nothing to do. Drop one of them.")
    if args.do_train and corpus.streaming and args.max_steps <= 0:
        raise ValueError("A stream has no length, so --streaming needs --max_steps.")
    if plan.run.z_loss and (args.label_smoothing_factor or not plan.run.fast_training):
        raise ValueError("--z_loss is part of the fast step. Pass --fast_training, and no --label_smoothing_factor.")
    for name in ("lossless_tokenizer", "special_tokens"):
        has_tokenizer = plan.model.tokenizer_name or plan.model.model_name_or_path
        if getattr(plan.model, name) and (has_tokenizer or {"tokenizer", "pretrained_model"} & set(objects)):
            raise ValueError(f"--{name} is for training a tokenizer, but this run has one already. Drop one of them.")
    if plan.model.init == "tuned" and (plan.model.model_name_or_path or "pretrained_model" in objects):
        raise ValueError("--init tuned is for a new model, and this one has its weights. Drop it.")
    check_objective(values)
    if args.do_train and args.optim in RECIPES and not args.optim_target_modules:
        # A stand-in model, so that a mistake in --optim_args shows before the corpus is prepared.
        stand_in: Any = torch.nn.Linear(1, 1, device="meta")
        Trainer.get_optimizer_cls_and_kwargs(args, stand_in)
    if plan.run.embedding_rate and args.deepspeed:
        raise ValueError("DeepSpeed may build its own optimizer, without --embedding_rate. Drop one of them.")
    return plan
