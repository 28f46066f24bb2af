"""How a model is fine-tuned where no flag says otherwise, and the search for its learning rate."""

import math
import random
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from ..configuration_utils import PreTrainedConfig
from ..pretraining.families import family_of_config
from ..pretraining.settings.batch_size import split_step
from ..pretraining.settings.flags import Flags
from ..pretraining.settings.recipe import fading_decay, recipe, scales_its_steps


RATES = [float(f"{digit}e{power}") for power in range(-7, 0) for digit in (1, 3)] + [1.0]
# Where the search begins for a model of this width, with steps that are relative to each tensor's size or absolute.
_WIDTH, _RELATIVE_RATE, _ABSOLUTE_RATE = 128, 0.02, 0.001
_STEP_ROWS, _EPOCHS, _LEAST_STEPS = 16, 3, 300
_SHORT_ROW, _POOLED_STEPS = 256, 8
_DEFAULTS = {"warmup_steps": 0.05, "save_total_limit": 1, "logging_nan_inf_filter": False}


def plan_training(flags: Flags, config: PreTrainedConfig, rows: int, longest: int, devices: int) -> Flags:
    """
    `flags`, and the training flags that they leave open, except the learning rate.

    Args:
        rows (`int`): The training rows, of which the `longest` has so many tokens.
    """
    family = family_of_config(config)
    flags = {"optim": "adamw_rms" if family.has_uneven_scales else "adamw_torch_fused"} | flags
    optimizer = {name: value for name, value in recipe(flags, True, family).items() if name.startswith("optim")}
    plan: Flags = _DEFAULTS | {"per_device_eval_batch_size": 64 if longest <= _SHORT_ROW else 8} | flags | optimizer

    size, batches = flags.get("per_device_train_batch_size"), flags.get("gradient_accumulation_steps")
    if batches and "total_batch_size" in flags:
        raise ValueError("--total_batch_size sets --gradient_accumulation_steps. Drop one of them.")
    if "total_batch_size" in flags or not (size or batches):
        total = flags.get("total_batch_size", math.ceil(_STEP_ROWS / devices) * devices)
        size, batches = split_step(total, devices, size or total)
    size, batches = size or _STEP_ROWS, batches or 1
    plan |= {"per_device_train_batch_size": size, "gradient_accumulation_steps": batches}
    plan["total_batch_size"] = size * batches * devices
    if flags.get("max_steps", -1) < 0:
        per_epoch = math.ceil(rows / plan["total_batch_size"])
        least = 1 if "num_train_epochs" in flags else _LEAST_STEPS
        plan["max_steps"] = max(math.ceil(flags.get("num_train_epochs", _EPOCHS) * per_epoch), least)
    return {"weight_decay": fading_decay(plan["max_steps"])} | plan


def training_order(lengths: Sequence[int], steps: int, step_rows: int, seed: int) -> list[int]:
    """
    The rows of all steps, in shuffled epochs. Each step has rows of like length, which saves padding. Trainer's own
    grouping would go from long rows to short ones, and a model then learns to stop too soon.
    """
    rng, order = random.Random(seed), list[int]()
    while len(order) < steps * step_rows:
        order += rng.sample(range(len(lengths)), len(lengths))
    pool = step_rows * max(min(_POOLED_STEPS, len(lengths) // step_rows), 1)
    del order[steps * step_rows :]
    for start in range(0, len(order), pool):
        rows = sorted(order[start : start + pool], key=lengths.__getitem__)
        batches = [rows[first : first + step_rows] for first in range(0, len(rows), step_rows)]
        order[start : start + pool] = chain.from_iterable(rng.sample(batches, len(batches)))
    return order


def first_rate(plan: Flags, config: PreTrainedConfig) -> float:
    """Wider models need lower ones."""
    width = getattr(config.get_text_config(decoder=True), "hidden_size", None) or _WIDTH
    return (_RELATIVE_RATE if scales_its_steps(plan) else _ABSOLUTE_RATE) * min(_WIDTH / width, 1) ** 1.5


def search_rate(first: float, merit: Callable[[float], Any]) -> float:
    """Tries the three rates around `first`, and then further ones while the best is the lowest or the highest."""
    best = min(range(len(RATES)), key=lambda index: abs(math.log(RATES[index] / first)))
    merits: dict[int, Any] = {}
    while new := [each for each in (best, best - 1, best + 1) if each not in merits and 0 <= each < len(RATES)]:
        merits |= {index: merit(RATES[index]) for index in new}
        # Of equals the lowest, so that the search goes down where every rate diverges.
        best = max(sorted(merits), key=merits.__getitem__)
    return RATES[best]
