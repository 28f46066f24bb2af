"""The arguments that `TrainingArguments` has lost, and what became of each."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


Values = Mapping[str, Any]


@dataclass(frozen=True)
class Renamed:
    """
    An old argument whose meaning a field of today's carries.

    Args:
        kind (`type`):
            Its type on the command line.
        new (`str`):
            Today's field.
        write (`Callable`, *optional*):
            Gives the field's value, from the old argument's and those of all the fields.
        read (`Callable`, *optional*):
            Gives the old argument's value from the field's, or `None` if the field leaves it open.
        default (*optional*):
            What the old argument reads as when it is left open.
    """

    kind: type
    new: str
    write: Callable[[Any, Values], Any] = lambda value, values: value
    read: Callable[[Any], Any] = lambda value: value
    default: Any = None


@dataclass(frozen=True)
class Kept:
    """An old argument without a field of today's. Its value can be read back, and `advice` says what it does."""

    kind: type
    default: Any
    advice: str


def _switch(new: str, on: str, off: str) -> Renamed:
    return Renamed(bool, new, lambda value, _: on if value else off, lambda value: value == on, False)


def _member(new: str, item: str) -> Renamed:
    def items(value: Any) -> list[str]:
        return value.split() if isinstance(value, str) else list(value or ())

    def write(value: bool, values: Values) -> list[str]:
        return [each for each in items(values[new]) if each != item] + ([item] if value else [])

    return Renamed(bool, new, write, lambda value: item in items(value) or None, False)


def _entry(kind: type, new: str, key: str, default: Any = None, **also: Any) -> Renamed:
    def write(value: Any, values: Values) -> dict[str, Any]:
        settings = values[new].to_dict() if hasattr(values[new], "to_dict") else values[new] or {}
        if not isinstance(settings, dict):
            raise ValueError(f"`{key}` is now an entry of `{new}`. Put it into {settings}.")
        return {**also, **settings, key: value}

    def read(settings: Any) -> Any:
        value = settings.get(key) if isinstance(settings, dict) else getattr(settings, key, None)
        return None if value == default else value

    return Renamed(kind, new, write, read, default)


def _warmup_steps(ratio: float, values: Values) -> float:
    if not 0 <= ratio <= 1:
        raise ValueError(f"`warmup_ratio` must be from 0 to 1, not {ratio}. For a count, use `warmup_steps`.")
    # From 1 on, `warmup_steps` is a count.
    return min(ratio, math.nextafter(1, 0))


def _hub_id(owner: str | None, name: str | None, values: Values) -> str:
    old_owner, _, old_name = (values["hub_model_id"] or "").rpartition("/")
    folder = os.path.basename(os.path.abspath(values["output_dir"] or "trainer_output"))
    return "/".join(filter(None, [owner or old_owner, name or old_name or folder]))


def _idle(kind: type, default: Any, reason: str) -> Kept:
    return Kept(kind, default, f"has no effect: {reason}.")


_AMP = "`fp16` and `bf16` always use torch's own mixed precision"
_COMPILE = "see `torch_compile`"

OLD_ARGUMENTS: dict[str, Renamed | Kept] = {
    "per_gpu_train_batch_size": Renamed(int, "per_device_train_batch_size"),
    "per_gpu_eval_batch_size": Renamed(int, "per_device_eval_batch_size"),
    "evaluation_strategy": Renamed(str, "eval_strategy"),
    "evaluate_during_training": Renamed(
        bool, "eval_strategy", lambda on, _: "steps" if on else "no", lambda strategy: strategy != "no"
    ),
    "no_cuda": Renamed(bool, "use_cpu"),
    "warmup_ratio": Renamed(
        float, "warmup_steps", _warmup_steps, lambda steps: 0.0 if steps >= 1 else steps or None, 0.0
    ),
    "group_by_length": _switch("train_sampling_strategy", "group_by_length", "random"),
    "adafactor": _switch("optim", "adafactor", "adamw_torch"),
    "include_inputs_for_metrics": _member("include_for_metrics", "inputs"),
    "tpu_metrics_debug": _member("debug", "tpu_metrics_debug"),
    "include_tokens_per_second": Renamed(
        bool,
        "include_num_input_tokens_seen",
        lambda on, _: "all" if on else "no",
        lambda counted: counted not in ("no", False),
    ),
    "torchdynamo": Renamed(str, "torch_compile_backend"),
    "xpu_backend": Renamed(str, "ddp_backend"),
    "push_to_hub_token": Renamed(str, "hub_token"),
    "push_to_hub_model_id": Renamed(
        str,
        "hub_model_id",
        lambda name, values: _hub_id(None, name, values),
        lambda repo: repo and repo.rpartition("/")[2],
    ),
    "push_to_hub_organization": Renamed(
        str,
        "hub_model_id",
        lambda owner, values: _hub_id(owner, None, values),
        lambda repo: (repo or "").rpartition("/")[0] or None,
    ),
    "dispatch_batches": _entry(bool, "accelerator_config", "dispatch_batches"),
    "split_batches": _entry(bool, "accelerator_config", "split_batches", False),
    "fsdp_min_num_params": _entry(int, "fsdp_config", "min_num_params", 0, auto_wrap_policy="SIZE_BASED_WRAP"),
    "fsdp_transformer_layer_cls_to_wrap": _entry(str, "fsdp_config", "transformer_layer_cls_to_wrap"),
    "logging_dir": Kept(
        str, None, "is now the variable TENSORBOARD_LOGGING_DIR, and needs `report_to='tensorboard'`."
    ),
    "overwrite_output_dir": _idle(
        bool, False, "Trainer writes into any folder, so drop it unless your script reads it"
    ),
    "save_safetensors": _idle(bool, True, "weights are always saved as safetensors"),
    "fp16_opt_level": _idle(str, "O1", _AMP),
    "fp16_backend": _idle(str, "auto", _AMP),
    "half_precision_backend": _idle(str, "auto", _AMP),
    "use_mps_device": _idle(bool, False, "MPS is used where it exists, unless `use_cpu` is set"),
    "jit_mode_eval": _idle(bool, False, _COMPILE),
    "use_ipex": _idle(bool, False, _COMPILE),
    "sharded_ddp": _idle(str, "", "nothing is sharded without `fsdp`"),
    "past_index": _idle(int, -1, "Trainer no longer hands a model its memory of the last batch"),
    "use_legacy_prediction_loop": _idle(bool, False, "there is one evaluation loop"),
    "tpu_num_cores": _idle(int, None, "the launcher sets the number of cores"),
    "mp_parameters": _idle(str, "", "SageMaker's launcher sets these"),
    "ray_scope": _idle(str, "last", "set the environment variable RAY_SCOPE"),
}

# Values that a field of today's no longer takes, and the one that means the same.
OLD_VALUES: list[tuple[str, Any, Any]] = [("optim", "adamw_hf", "adamw_torch"), ("report_to", None, "none")]
