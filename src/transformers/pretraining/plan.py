"""Resolves flags into the plan of a run."""

import os
from collections.abc import Collection
from copy import deepcopy
from dataclasses import asdict, dataclass, fields
from typing import Any

import torch

from ..data.corpus.arguments import CorpusArguments
from ..data.denoising.spans import check_noise
from ..trainer import Trainer
from ..training_args import TrainingArguments
from ..utils import is_torch_xla_available
from .arguments import ModelArguments, ObjectiveArguments, RunArguments
from .flags import Flags
from .recipes import RECIPES, with_recipe


DEFAULT_OUTPUT_DIR = "t5-mlm"
# The filter would hide a NaN loss, and waits for the GPU at every step.
_DEFAULTS = {"do_eval": True, "logging_nan_inf_filter": False, "save_checksums": True, "hold_out": "spread"}
_TINY_LENGTH = 64
_DEMONSTRATION = {
    "max_steps": 1000,
    "per_device_train_batch_size": 16,
    "per_device_eval_batch_size": 64,
    "logging_steps": 100,
}
# What sets up the processes, which has to be done before they can agree on anything else.
_LAUNCH_FLAGS = ("use_cpu", "ddp_backend", "ddp_timeout", "deepspeed", "accelerator_config")


@dataclass(frozen=True)
class Plan:
    """Everything that decides a run, apart from the objects that a program passes."""

    model: ModelArguments
    corpus: CorpusArguments
    objective: ObjectiveArguments
    run: RunArguments
    training: TrainingArguments


def derive(given: Flags, objects: Collection[str] = ()) -> Flags:
    """
    The flags `given`, and all that follows from them on any hardware. A flag always wins.

    Args:
        given (`dict`):
            Normalized flags.
        objects (`Collection[str]`):
            What was passed to [`pretrain`] as an object, under the names of `Request.objects`.
    """
    flags = dict(given)
    if "evaluation_strategy" in flags:
        flags["eval_strategy"] = flags.pop("evaluation_strategy")
    if dtype := flags.pop("dtype", None):
        flags = {"bf16": dtype == "bfloat16", "fp16": dtype == "float16", **flags}

    present = {name for name, value in flags.items() if value} | set(objects)
    is_continued = bool(present & {"model_name_or_path", "pretrained_model"})
    defaults: Flags = {**_DEFAULTS, **asdict(ObjectiveArguments())}
    if not is_continued and not present & {"config_name", "model_type", "model"}:
        defaults["max_seq_length"] = _TINY_LENGTH
    if not present & {"dataset_name", "train_file", "train_dataset", "num_train_epochs"}:
        defaults |= _DEMONSTRATION
    if "eval_steps" in flags:
        defaults["eval_strategy"] = "steps"
    # Asking only for a pretrained model's evaluation is the one way to get no training without saying so.
    defaults["do_train"] = not (is_continued and present & {"do_eval", "do_predict"})
    return defaults | with_recipe(flags, is_continued)


def hardware_defaults(flags: Flags) -> Flags:
    """What is chosen anew each time that a run starts, since it may come back on another machine."""
    has_accelerator = torch.accelerator.is_available() or is_torch_xla_available()
    has_cuda = torch.cuda.is_available() and not flags.get("use_cpu")
    return {
        # Without this, accelerate would let each of torchrun's processes train alone, all into the same folder.
        "use_cpu": "LOCAL_RANK" in os.environ and not has_accelerator,
        "fast_training": bool(flags.get("use_cpu")) or not has_accelerator,
        "dataloader_pin_memory": has_cuda,
        "bf16": has_cuda and not flags.get("fp16") and torch.cuda.is_bf16_supported(including_emulation=False),
    }


def launch_processes(flags: Flags) -> TrainingArguments:
    """Connects this process to the others, if there are any. Only its place among them is to be read from the result."""
    flags = hardware_defaults(flags) | deepcopy(flags)
    return TrainingArguments(DEFAULT_OUTPUT_DIR, **{name: flags[name] for name in _LAUNCH_FLAGS if name in flags})


def make_plan(values: Flags, objects: Collection[str]) -> Plan:
    """Turns the result of `derive` into a plan, and refuses values that cannot work together."""
    # `TrainingArguments` changes the dicts that it is given.
    values = hardware_defaults(values) | deepcopy(values)

    def build(group: Any, **extra: Any) -> Any:
        return group(**{each.name: values[each.name] for each in fields(group) if each.name in values}, **extra)

    corpus = build(CorpusArguments, has_dataset="train_dataset" in objects)
    plan = Plan(
        build(ModelArguments), corpus, build(ObjectiveArguments), build(RunArguments), build(TrainingArguments)
    )
    args = plan.training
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
    check_noise(plan.objective.mlm_probability, plan.objective.mean_noise_span_length)
    if args.do_train and args.optim in RECIPES and not args.optim_target_modules:
        # A stand-in model, so that a mistake in --optim_args shows before the corpus is prepared.
        stand_in: Any = torch.nn.Linear(1, 1, device="meta")
        Trainer.get_optimizer_cls_and_kwargs(args, stand_in)
    return plan
