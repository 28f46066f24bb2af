"""The optimizers that pretraining chooses, with their settings. benchmark/README.md compares them."""

from collections.abc import Mapping
from typing import Any

from ..trainer_optim_args import boolean
from .families import T5, Family


FLAX_RECIPE: dict[str, Any] = {"optim": "adafactor", "optim_args": "scale_parameter=True", "max_grad_norm": 0.0}
# These rates are relative to each tensor's size.
RECIPES: dict[str, dict[str, Any]] = {
    "muon": {"learning_rate": 0.04, "weight_decay": 0.01, "warmup_steps": 0.05},
    "adamw_rms": {"learning_rate": 0.02, "warmup_steps": 0.05},
    "adafactor": {"learning_rate": 0.02, "max_grad_norm": 0.0, "warmup_steps": 0.05},
}
CONTINUED_RATE = 0.001
# With T5's tuned initial values, whose embeddings are of size 1.
EMBEDDING_RATES = {"muon": 5.0, "adamw_rms": 10.0}
# Those are for a run of up to so many steps. A longer one's fall with its length, to this share.
_EMBEDDING_STEPS, _LEAST_EMBEDDING_SHARE = 1000, 0.2
# A separate head's, as a share of the embeddings' over the root of the width, by which T5 divides a tied head's logits.
_HEAD_RATES = {"adamw_rms": 1.0}
_USUAL_HEAD_RATE = 0.5
# What else those optimizers get with those initial values. Under Muon, Adam has the embeddings, norms and biases.
TUNED_SETTINGS = {"adam_beta1": 0.8, "weight_decay": 0.01}
# For the families whose tensors start at one size. Their rates are absolute, as AdamW's are.
_EVEN_RECIPE: dict[str, Any] = {"weight_decay": 0.01, "warmup_steps": 0.05}
_EVEN_CONTINUED_RATE = 2e-5
_EVEN_RATE, _ITS_WIDTH = 0.003, 128


def optimizer_settings(optim_args: str | None) -> dict[str, str]:
    return dict(item.partition("=")[::2] for item in (optim_args or "").replace(" ", "").split(","))


def _scale_setting(optim_args: str | None) -> bool | None:
    settings = optimizer_settings(optim_args)
    try:
        return boolean(settings["scale_parameter"]) if "scale_parameter" in settings else None
    except ValueError as error:
        raise ValueError(f"`scale_parameter` in --optim_args must be {error}.") from None


def scales_its_steps(optim: str, optim_args: str | None) -> bool:
    """Whether the optimizer's steps are relative to each tensor's size, which T5 needs."""
    return optim == "adamw_rms" or (optim in RECIPES and bool(_scale_setting(optim_args)))


def with_recipe(flags: Mapping[str, Any], is_continued: bool, family: Family = T5) -> dict[str, Any]:
    """
    `flags` with an optimizer and the settings that they leave open.

    Pretrained weights (`is_continued`) go on with what they were trained with: T5's with Adafactor, and others
    with AdamW.
    """
    if flags.get("adafactor"):
        if "optim" in flags or "optim_args" in flags:
            raise ValueError(
                "--adafactor chooses the optimizer and its arguments. Drop it, or --optim and --optim_args."
            )
        return {**FLAX_RECIPE, **flags, "weight_decay": 0.0}

    is_uneven = family.has_uneven_scales
    continued = "adafactor" if is_uneven else "adamw_torch_fused"
    optim = flags.get("optim") or (continued if is_continued else "muon")
    optim_args = flags.get("optim_args", "").replace(" ", "")
    if (optim == "adafactor" or (optim == "muon" and is_uneven)) and _scale_setting(optim_args) is None:
        optim_args = f"scale_parameter=True,{optim_args}".rstrip(",")
    settings = {}
    if scales_its_steps(optim, optim_args):
        settings = RECIPES[optim] | ({"learning_rate": CONTINUED_RATE} if is_continued else {})
        if flags.get("init") == "tuned" and is_uneven and optim in EMBEDDING_RATES:
            settings["embedding_rate"] = EMBEDDING_RATES[optim]
    elif not is_uneven and (optim == "muon" or "optim" not in flags):
        settings = _EVEN_RECIPE | ({"learning_rate": _EVEN_CONTINUED_RATE} if is_continued else {})
    if optim == "muon" and family.muon_modules:
        settings = {**settings, "optim_target_modules": family.muon_modules}
    return {**settings, **flags, "optim": optim, "optim_args": optim_args or None}


def embedding_rate(optim: str, steps: float) -> float:
    """A high rate teaches the embeddings soon, and its noise costs a long run more than that gains."""
    share = min(max((_EMBEDDING_STEPS / steps) ** 0.75, _LEAST_EMBEDDING_SHARE), 1.0)
    return round(EMBEDDING_RATES[optim] * share, 2)


def head_rate(optim: str, width: int) -> float:
    """A separate head's rate, as a share of the embeddings'."""
    return _HEAD_RATES.get(optim, _USUAL_HEAD_RATE) * width**-0.5


def rate_by_width(plan: Mapping[str, Any], family: Family, model: Any) -> float | None:
    """The rate that `with_recipe` left open for want of the model. It gives Muon's steps one norm at any width."""
    if "learning_rate" in plan or plan["optim"] != "muon" or family.has_uneven_scales:
        return None
    width = model.get_input_embeddings().weight.shape[1]
    return float(f"{_EVEN_RATE * (_ITS_WIDTH / max(width, _ITS_WIDTH)) ** 0.5:.2g}")
