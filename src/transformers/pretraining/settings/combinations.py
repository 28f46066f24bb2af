"""Refuses flags that cannot work together, before any work is done."""

from collections.abc import Collection

from ..families import FAMILIES, family_of
from ..objectives.catalog import check_objective
from .defaults import flag_of_trainers_loader, is_continued
from .flags import Flags
from .recipe import takes_tuned_recipe
from .sizes import AUTO, SIZES, size_name


def check_combinations(given: Flags, values: Flags, objects: Collection[str], model_type: str) -> None:
    """`values` has the flags that are `given`, their defaults and the machine's."""
    flag, has_weights = values.get, is_continued(values, objects)
    _check_batches(values)
    check_objective(values, model_type)
    if not (flag("do_train") or flag("do_eval") or flag("do_predict")):
        raise ValueError("With --do_train and --do_eval both false there is nothing to do. Drop one of them.")
    if flag("do_train") and flag("streaming") and flag("max_steps", 0) <= 0 and not flag("max_minutes"):
        raise ValueError("A stream has no length, so --streaming needs --max_steps or --max_minutes.")
    _check_budget(given, values)
    if flag("size"):
        _check_size(values, model_type, has_weights)
    if flag("z_loss") and (flag("label_smoothing_factor") or not flag("fast_training")):
        raise ValueError("--z_loss is part of the fast step. Pass --fast_training, and no --label_smoothing_factor.")
    _check_tokenizer(values, has_weights, bool(flag("tokenizer_name")) or "tokenizer" in objects)
    if flag("init") == "tuned" and has_weights:
        raise ValueError("--init tuned is for a new model, and this one has its weights. Drop it.")
    if flag("deepspeed") and (flag("embedding_rate") or takes_tuned_recipe(values, family_of(model_type))):
        raise ValueError(
            "DeepSpeed may build its own optimizer, without the embeddings' own rate. Drop --embedding_rate, and pass "
            "--init stock."
        )


def _check_budget(given: Flags, values: Flags) -> None:
    if "max_minutes" in given and (other := given.keys() & {"max_steps", "num_train_epochs"}):
        raise ValueError(f"--max_minutes sets the number of steps. Drop it, or --{min(other)}.")
    if values.get("dry_run") and values.get("prepare_only"):
        raise ValueError("--dry_run prepares the text too. Drop it, or --prepare_only.")
    for name in filter(values.get, ("max_minutes", "dry_run")):
        if not values["do_train"]:
            raise ValueError(f"--{name} is for training. Drop it, or add --do_train.")
        if values.get("deepspeed"):
            raise ValueError(f"--{name} cannot time the steps of DeepSpeed. Drop it, and pass --max_steps.")


def _check_size(values: Flags, model_type: str, has_weights: bool) -> None:
    if values["size"] not in (*SIZES, AUTO):
        raise ValueError(f"--size must be {', '.join(SIZES)} or {AUTO}, not {values['size']!r}.")
    if has_weights or values.get("config_name"):
        raise ValueError("--size makes a config, and this model has one. Drop it, or name only a --model_type.")
    if (model_type := values.get("model_type", model_type)) not in FAMILIES:
        raise ValueError(f"--size is for {', '.join(FAMILIES)}. For {model_type}, use --config_overrides.")
    if size_name(values) == AUTO and not values.get("max_minutes"):
        raise ValueError("--size auto picks a size for a time. Add --max_minutes, or name a size.")
    if size_name(values) == AUTO and values.get("prepare_only"):
        raise ValueError("--prepare_only does not know the machine that will train, so it needs a --size by name.")


def _check_tokenizer(values: Flags, has_weights: bool, is_named: bool) -> None:
    extends, replaces = values.get("extend_tokenizer"), values.get("replace_tokenizer")
    if replaces and (extends or is_named):
        raise ValueError("--replace_tokenizer trains a new tokenizer, so none can be named or extended. Drop one.")
    if (replaces and not has_weights) or (extends and not (has_weights or is_named)):
        raise ValueError(
            f"--{'extend' if extends else 'replace'}_tokenizer is for a pretrained model, in --model_name_or_path. A "
            "new model gets a new tokenizer anyway, of the size in --config_overrides vocab_size=N."
        )
    if (extends or replaces) and not values.get("do_train"):
        raise ValueError("A changed tokenizer needs training. Add --do_train.")
    for name in ("lossless_tokenizer", "special_tokens"):
        if values.get(name) and (has_weights or is_named) and not replaces:
            advice = "Drop it, or pass --replace_tokenizer" if has_weights and not is_named else "Drop one of them"
            raise ValueError(f"--{name} is for training a tokenizer, but this run has one already. {advice}.")
    if len(codes := values.get("src_lang") or ()) > 1:
        for name in ("train_file", *values.keys() & {"validation_file"}):
            if len(values.get(name) or ()) != len(codes):
                raise ValueError(f"--src_lang has {len(codes)} codes. Give --{name} one source for each, in order.")
        if values.get("streaming") and values["data_order"] == "trainer":
            raise ValueError("A stream's sources can have their own --src_lang only in the portable --data_order.")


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
