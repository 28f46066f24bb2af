"""The defaults that follow from the flags alone. A run's record keeps them, so they hold on any machine."""

from collections.abc import Collection, Mapping
from typing import Any

from ...utils import is_torch_xla_available
from ..families import ENCODER_DECODER, Family, family_of
from ..objectives.catalog import noise_defaults
from .flags import Flags
from .recipe import recipe
from .sizes import AUTO, SIZES, size_name


DEFAULT_OUTPUT_DIR = "t5-mlm"
# The filter would hide a NaN loss, and waits for the GPU at every step.
_DEFAULTS = {"do_eval": True, "logging_nan_inf_filter": False, "save_checksums": True, "hold_out": "spread"}
_TINY_LENGTH = 64
# Trainer's batch, and the tokens that it has at the usual length.
_ROWS, _BATCH_TOKENS = 8, 4096
_DEMONSTRATION = {"per_device_train_batch_size": 16, "per_device_eval_batch_size": 64}
_DEMONSTRATION_STEPS = 1000
# Without any of these, the model is ours to choose.
_NAMING_A_MODEL = {"config_name", "model_type", "config_overrides", "size", "model", "model_class"}


def is_continued(flags: Mapping[str, Any], objects: Collection[str]) -> bool:
    """Whether the run begins with pretrained weights."""
    return bool(flags.get("model_name_or_path")) or "pretrained_model" in objects


def flag_of_trainers_loader(flags: Mapping[str, Any]) -> str | None:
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


def _batches_of_long_rows(flags: Mapping[str, Any], length: int) -> Flags:
    """A step has as many rows as ever, but takes them a few at a time, so that longer ones need no more memory."""
    rows = next((each for each in (_ROWS, 4, 2) if each * length <= _BATCH_TOKENS), 1)
    if rows == _ROWS:
        return {}
    if flags.keys() & {"per_device_train_batch_size", "gradient_accumulation_steps"}:
        return {"per_device_eval_batch_size": rows}
    batches = {} if "total_batch_size" in flags else {"gradient_accumulation_steps": _ROWS // rows}
    return {"per_device_eval_batch_size": rows, "per_device_train_batch_size": rows, **batches}


def _rows_of_size(flags: Mapping[str, Any], family: Family) -> Flags:
    if (size := SIZES.get(size_name(flags) or "")) is None or family.length != Family.length:
        return {}
    batches = dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), size.rows)
    return {"max_seq_length": size.length} | (batches if flags.get("max_seq_length", 0) <= size.length else {})


def with_defaults(given: Flags, objects: Collection[str] = (), model_type: str = "t5") -> Flags:
    """
    The flags `given`, and all that follows from them on any hardware. A flag always wins.

    Args:
        given (`dict`):
            Normalized flags.
        objects (`Collection[str]`):
            What was passed to [`pretrain`] as an object, under the names of `Inputs.objects`.
        model_type (`str`):
            The library's type that the model is of, or derives from.
    """
    flags = dict(given)
    if "evaluation_strategy" in flags:
        flags["eval_strategy"] = flags.pop("evaluation_strategy")
    if dtype := flags.pop("dtype", None):
        flags = {"bf16": dtype == "bfloat16", "fp16": dtype == "float16", **flags}

    present = {name for name, value in flags.items() if value} | set(objects)
    has_weights = is_continued(flags, objects)
    family = family_of(model_type)
    if flags.get("max_minutes") and not has_weights and not present & _NAMING_A_MODEL:
        flags = {"size": AUTO, **flags}
    # After minutes on a CPU, that is the T5 which does best on tasks.
    is_chosen = flags.get("size") == AUTO and not present & {"model_type", "model_class"} and model_type == "t5"
    objective = None if "objective" in objects else flags.get("objective", "bart" if is_chosen else family.objective)
    defaults: Flags = {**_DEFAULTS, "max_seq_length": family.length}
    defaults |= noise_defaults(objective)
    if not has_weights and not present & {"config_name", "model_type", "model"}:
        defaults["max_seq_length"] = _TINY_LENGTH
    if not present & {"dataset_name", "train_file", "train_dataset", "num_train_epochs"}:
        defaults |= {} if flags.get("size") else _DEMONSTRATION
        defaults |= {} if "max_minutes" in flags else {"max_steps": _DEMONSTRATION_STEPS}
    defaults |= _rows_of_size(flags, family)
    if family.architecture is not ENCODER_DECODER:
        defaults |= _batches_of_long_rows(flags, (defaults | flags)["max_seq_length"])
    if not present & {"dataset_name", "train_file", "train_dataset"}:
        defaults["demonstration"] = "docstrings"
    if len(flags.get("src_lang") or ()) > 1 and "source_weights" not in flags:
        # Only a mixture keeps each source to rows of its own.
        defaults["sampling_alpha"] = 1.0
    if "eval_steps" in flags:
        defaults["eval_strategy"] = "steps"
    defaults["data_order"] = "trainer" if flag_of_trainers_loader(flags) or is_torch_xla_available() else "portable"
    if flags.get("save_minutes") and not flags.keys() & {"save_steps", "load_best_model_at_end"}:
        defaults["save_strategy"] = "no"
    # Asking only for a pretrained model's evaluation is the one way to get no training without saying so.
    defaults["do_train"] = not (has_weights and present & {"do_eval", "do_predict"})
    # A model object has its weights already, and the Flax script's flags mean what they did there.
    is_tuned = family.has_tuned_init and not has_weights and not present & {"model", "adafactor"}
    flags = {"init": "tuned" if is_tuned else "stock", **flags}
    return defaults | flags | recipe(flags, has_weights, family) | {"objective": objective}
