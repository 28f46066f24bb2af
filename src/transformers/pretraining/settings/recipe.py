"""Chooses the optimizer and its settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

from ...optimization_muon import Muon
from ...trainer_optim_args import boolean
from ..console import say
from ..families import Family, built_anew
from .flags import Flags, without


FLAX_RECIPE: dict[str, Any] = {"optim": "adafactor", "optim_args": "scale_parameter=True", "max_grad_norm": 0.0}
WARMUP_SHARE = 0.05
# These rates are relative to each tensor's size.
RECIPES: dict[str, dict[str, Any]] = {
    "muon": {"learning_rate": 0.04, "weight_decay": 0.01, "warmup_steps": WARMUP_SHARE},
    "adamw_rms": {"learning_rate": 0.02, "warmup_steps": WARMUP_SHARE},
    "adafactor": {"learning_rate": 0.02, "max_grad_norm": 0.0, "warmup_steps": WARMUP_SHARE},
}
CONTINUED_RATE = 0.001
# Pretrained weights whose tokenizer is changed have far more to learn, and get so many times their usual rate.
_NEW_LANGUAGE_FACTOR = 10
# With T5's tuned initial values, whose embeddings are of size 1.
EMBEDDING_RATES = {"muon": 5.0, "adamw_rms": 10.0}
# Those are for a run of up to so many steps. A longer one's fall with its length, to this share.
_EMBEDDING_STEPS, _LEAST_EMBEDDING_SHARE = 1000, 0.2
# A separate head's, as a share of the embeddings' over the root of the width, by which T5 divides a tied head's logits.
_HEAD_RATES = {"adamw_rms": 1.0}
_USUAL_HEAD_RATE = 0.5
# What else those optimizers get with those initial values. Under Muon, Adam has the embeddings, norms and biases.
TUNED_SETTINGS = {"adam_beta1": 0.8, "weight_decay": 0.01}
# A weight decay that makes a run forget what it does not use, and the steps beyond which it falls with their number.
_FADING_DECAY, _FADING_STEPS = 0.1, 1000
# For the families whose tensors start at one size. Their rates are absolute, as AdamW's are.
_EVEN_RECIPE: dict[str, Any] = {"weight_decay": 0.01, "warmup_steps": WARMUP_SHARE}
_EVEN_CONTINUED_RATE = 2e-5
# A family's rates are for this width, and fall with a greater one to these powers. Muon's steps then keep their norm.
_RATES_WIDTH, _RATE_POWERS = 128, {"muon": 0.5, "adamw_torch_fused": 1.0}
# Muon needs fewer steps than AdamW, but not few enough to pay for more than this share of the model's work.
_MOST_COST = 0.2
# The least size that the steps of a tensor which starts at zero are relative to. With it the rates above are AdamW's.
ZERO_START_SCALE = 0.1
# A tensor whose values are all within this of zero counts as zero.
_NEARLY_ZERO = 1e-4
# A flag that is meant for one optimizer leaves no choice.
_DECISIVE = ("optim", "optim_args", "optim_target_modules", "learning_rate", "embedding_rate")
# What a run takes over from the one that made its model, and the share of a first run's rate that it goes on at.
_HANDED_DOWN = (
    *_DECISIVE,
    "weight_decay",
    "position_decay",
    "max_grad_norm",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
)
_HANDED_DOWN_RATE = 0.25


@dataclass(frozen=True)
class Workload:
    """
    What a run is about to train.

    Attributes:
        model (`PreTrainedModel`): The model, which `is_new` unless the run has saved it before.
        zero_starts (`list[str]`): Its `zero_starts`, if it is new.
        rows (`Dataset` or a stream): The rows of an epoch. A stream `has_lanes`, except under `--data_order trainer`.
        steps (`float`): How many the whole run takes.
        step_operations (`int`): The floating-point operations of one step, or 0 if they are not known.
        is_on_cpu, is_bf16 (`bool`): Where and how it computes.
    """

    model: Any
    is_new: bool
    zero_starts: list[str]
    rows: Any
    has_lanes: bool
    steps: float
    step_operations: int
    is_on_cpu: bool
    is_bf16: bool


def zero_starts(model: Any) -> list[str]:
    """
    The parameters whose size says nothing about the steps that suit them: those that are zero, or were when the model's
    class made them, and all gates and biases, which are the vectors other than a layer's `weight`.
    """
    has_history = model.name_or_path and not type(model).__module__.startswith("transformers.")
    first = built_anew(type(model), model.config, "cpu") if has_history else None
    weights = chain(model.named_parameters(), first.named_parameters() if first else ())
    zeros = {name for name, each in weights if not each.is_meta and (each.abs() <= _NEARLY_ZERO).all()}
    vectors = {name for name, each in model.named_parameters() if sum(side > 1 for side in each.shape) < 2}
    found = zeros | {name for name in vectors if not name.endswith(".weight")}
    return [name for name, _ in model.named_parameters() if name in found]


def optimizer_settings(optim_args: str | None) -> dict[str, str]:
    return dict(item.partition("=")[::2] for item in (optim_args or "").replace(" ", "").split(","))


def _scale_setting(optim_args: str | None) -> bool | None:
    settings = optimizer_settings(optim_args)
    try:
        return boolean(settings["scale_parameter"]) if "scale_parameter" in settings else None
    except ValueError as error:
        raise ValueError(f"`scale_parameter` in --optim_args must be {error}.") from None


def scales_its_steps(flags: Mapping[str, Any]) -> bool:
    """Whether the optimizer's steps are relative to each tensor's size, which T5 needs."""
    return flags["optim"] == "adamw_rms" or (flags["optim"] in RECIPES and bool(_scale_setting(flags["optim_args"])))


def takes_tuned_recipe(flags: Mapping[str, Any], family: Family) -> bool:
    """Whether the optimizer and the initial values are those that `TUNED_SETTINGS` were found with."""
    is_tuned = flags.get("init") == "tuned" and family.has_uneven_scales
    return is_tuned and flags["optim"] in EMBEDDING_RATES and scales_its_steps(flags)


def handed_down(plan: Mapping[str, Any], had_weights: bool, flags: Mapping[str, Any]) -> Flags:
    """The optimizer of the run that had this `plan`, for one that continues its model, unless `flags` choose another."""
    if any(map(flags.get, ("optim", "optim_args", "adafactor", "deepspeed"))):
        return {}
    settings = {name: plan[name] for name in _HANDED_DOWN if plan.get(name) is not None}
    if "learning_rate" in settings and not had_weights:
        settings["learning_rate"] = round(_HANDED_DOWN_RATE * settings["learning_rate"], 8)
    return settings | {"warmup_steps": WARMUP_SHARE}


def recipe(flags: Mapping[str, Any], has_weights: bool, family: Family, work: Workload | None = None) -> Flags:
    """
    The optimizer, and those of its settings that `flags` leave open.

    Without the `work` it is a preview, which is enough to check the flags and to see what a changed flag would alter.
    """
    if flags.get("adafactor"):
        if "optim" in flags or "optim_args" in flags:
            raise ValueError(
                "--adafactor chooses the optimizer and its arguments. Drop it, or --optim and --optim_args."
            )
        return without(FLAX_RECIPE, flags) | {"weight_decay": 0.0} | ({"halley": False} if work else {})

    earlier = without(flags.get("earlier_optimizer") or {}, flags)
    flags = earlier | dict(flags)
    optim = _optimizer(flags, has_weights, family, work)
    optim_args = flags.get("optim_args", "").replace(" ", "")
    if (optim == "adafactor" or (optim == "muon" and family.has_uneven_scales)) and _scale_setting(optim_args) is None:
        optim_args = f"scale_parameter=True,{optim_args}".rstrip(",")
    chosen = {"optim": optim, "optim_args": optim_args or None}

    settings = {}
    if scales_its_steps(chosen):
        settings = RECIPES[optim] | ({"learning_rate": CONTINUED_RATE} if has_weights else {})
    elif not family.has_uneven_scales and (optim == "muon" or "optim" not in flags):
        settings = _EVEN_RECIPE | _even_rate(has_weights, optim, family, work)
    if has_weights and settings and (flags.get("extend_tokenizer") or flags.get("replace_tokenizer")):
        settings["learning_rate"] = round(_NEW_LANGUAGE_FACTOR * settings["learning_rate"], 8)
    if optim == "muon" and family.muon_modules:
        settings["optim_target_modules"] = family.muon_modules
    if work and hasattr(work.model.config, "initializer_factor") and takes_tuned_recipe({**flags, **chosen}, family):
        settings |= TUNED_SETTINGS | {"embedding_rate": _embedding_rate(optim, work)}
        settings["position_decay"] = fading_decay(work.steps) if flags.get("weight_decay", True) else 0.0
    if work:
        # Halley's method is the faster way to Muon's step on a CPU.
        is_open = not optimizer_settings(optim_args).keys() & {"halley", "ns_steps"}
        chosen["halley"] = optim == "muon" and work.is_on_cpu and is_open
        if scales_its_steps(chosen) and not optimizer_settings(optim_args).keys() & {"min_scale", "eps2"}:
            chosen["zero_starts"] = work.zero_starts
    return earlier | without(settings, flags) | chosen


def _optimizer(flags: Mapping[str, Any], has_weights: bool, family: Family, work: Workload | None) -> str:
    if flags.get("optim"):
        return flags["optim"]
    if has_weights:
        # What they were trained with.
        return "adafactor" if family.has_uneven_scales else "adamw_torch_fused"
    other = "adamw_rms" if family.has_uneven_scales else "adamw_torch_fused"
    if work and not Muon.hidden_matrices(work.model):
        return other
    if not (work and work.step_operations) or flags.keys() & _DECISIVE:
        return "muon"
    if (cost := _muon_cost(work, family)) <= _MOST_COST:
        say(f"Muon adds {cost:.0%} to the model's work, and is chosen over {other}.")
        return "muon"
    say(f"With so few tokens a step, Muon would add {cost:.0%} to the model's work, so {other} is chosen.")
    return other


def _muon_cost(work: Workload, family: Family) -> float:
    """Its operations, as a share of the model's. An inverse takes about as long as two products of its size."""
    sides = [sorted(matrix.shape) for matrix in Muon.hidden_matrices(work.model, family.muon_modules)]
    if not work.is_on_cpu:
        return sum(5 * (4 * short**2 * long + 2 * short**3) for short, long in sides) / work.step_operations
    # In bf16 the model's products take about half the time of Halley's, which are in float32.
    model_operations = work.step_operations // (2 if work.is_bf16 else 1)
    return sum(4 * short**2 * long + 4 * short**3 for short, long in sides) / model_operations


def _even_rate(has_weights: bool, optim: str, family: Family, work: Workload | None) -> Flags:
    if has_weights or work is None:
        return {"learning_rate": _EVEN_CONTINUED_RATE} if has_weights else {}
    width = max(work.model.get_input_embeddings().weight.shape[1], _RATES_WIDTH)
    return {"learning_rate": float(f"{family.rates[optim] * (_RATES_WIDTH / width) ** _RATE_POWERS[optim]:.2g}")}


def _embedding_rate(optim: str, work: Workload) -> float:
    """A high rate teaches the embeddings soon, and its noise costs a long run more than that gains."""
    share = min(max((_EMBEDDING_STEPS / work.steps) ** 0.75, _LEAST_EMBEDDING_SHARE), 1.0)
    return round(EMBEDDING_RATES[optim] * share, 2) * work.model.config.initializer_factor


def fading_decay(steps: float) -> float:
    """A long run forgets no more of its start under it than a short one does."""
    return _FADING_DECAY * min(_FADING_STEPS / steps, 1.0)


def head_rate(optim: str, width: int) -> float:
    """A separate head's rate, as a share of the embeddings'."""
    return _HEAD_RATES.get(optim, _USUAL_HEAD_RATE) * width**-0.5
