"""Refuses flags that cannot work together, before any work is done."""

from collections.abc import Collection

from ..families import family_of
from ..objectives.catalog import check_objective
from .defaults import flag_of_trainers_loader, is_continued
from .flags import Flags
from .recipe import takes_tuned_recipe


def check_combinations(values: Flags, objects: Collection[str], model_type: str) -> None:
    """`values` has the defaults of the flags and of the machine."""
    flag, has_weights = values.get, is_continued(values, objects)
    _check_batches(values)
    check_objective(values, model_type)
    if not (flag("do_train") or flag("do_eval") or flag("do_predict")):
        raise ValueError("With --do_train and --do_eval both false there is nothing to do. Drop one of them.")
    if flag("do_train") and flag("streaming") and flag("max_steps", 0) <= 0:
        raise ValueError("A stream has no length, so --streaming needs --max_steps.")
    if flag("z_loss") and (flag("label_smoothing_factor") or not flag("fast_training")):
        raise ValueError("--z_loss is part of the fast step. Pass --fast_training, and no --label_smoothing_factor.")
    for name in ("lossless_tokenizer", "special_tokens"):
        if flag(name) and (has_weights or flag("tokenizer_name") or "tokenizer" in objects):
            raise ValueError(f"--{name} is for training a tokenizer, but this run has one already. Drop one of them.")
    if flag("init") == "tuned" and has_weights:
        raise ValueError("--init tuned is for a new model, and this one has its weights. Drop it.")
    if flag("deepspeed") and (flag("embedding_rate") or takes_tuned_recipe(values, family_of(model_type))):
        raise ValueError(
            "DeepSpeed may build its own optimizer, without the embeddings' own rate. Drop --embedding_rate, and pass "
            "--init stock."
        )


def _check_batches(values: Flags) -> None:
    is_portable, has_total = values["data_order"] == "portable", "total_batch_size" in values
    if name := flag_of_trainers_loader(values):
        if is_portable:
            raise ValueError(f"--{name} is for Trainer's own data loader. Drop it, or pass --data_order trainer.")
        if has_total:
            raise ValueError(f"With --{name}, a step's rows depend on the hardware. Drop it, or --total_batch_size.")
    if values.get("stream_lanes") and not (values.get("streaming") and is_portable):
        raise ValueError("--stream_lanes needs --streaming, and the portable --data_order. Drop it.")
    if has_total and "gradient_accumulation_steps" in values:
        raise ValueError("--total_batch_size sets the accumulation. Drop it, or --gradient_accumulation_steps.")
