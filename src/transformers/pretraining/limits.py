"""Refuses absurd values before any work is done."""

import math
from collections.abc import Mapping
from typing import Any

import psutil

from ..configuration_utils import PreTrainedConfig


_MILLION = 2**20
# The least and the greatest value. They stop typing mistakes, and are far beyond any real run.
_FLAGS: dict[str, tuple[float, float]] = {
    "max_seq_length": (3, _MILLION),
    "mean_noise_span_length": (1, _MILLION),
    "max_steps": (1, 10**9),
    "num_train_epochs": (1e-9, 10**6),
    "per_device_train_batch_size": (1, _MILLION),
    "per_device_eval_batch_size": (1, _MILLION),
    "gradient_accumulation_steps": (1, _MILLION),
    "eval_accumulation_steps": (1, math.inf),
    "shuffle_buffer_size": (1, 10**8),
    "dataloader_num_workers": (0, 1024),
    "preprocessing_num_workers": (1, 1024),
    "label_smoothing_factor": (0, 1),
    **dict.fromkeys(("adam_beta1", "adam_beta2"), (0, 1)),
    **dict.fromkeys(("seed", "data_seed"), (0, 2**32 - 1)),
    **dict.fromkeys(("learning_rate", "weight_decay", "adam_epsilon", "z_loss"), (0, math.inf)),
    **dict.fromkeys(("warmup_steps", "logging_steps", "eval_steps", "save_steps"), (0, math.inf)),
}
_CONFIG: dict[str, tuple[float, float]] = {
    "vocab_size": (1, 2**24),
    "dropout_rate": (0, 0.99),
    "relative_attention_num_buckets": (4, _MILLION),
    **dict.fromkeys(("d_model", "d_ff", "d_kv"), (1, _MILLION)),
    **dict.fromkeys(("num_layers", "num_decoder_layers", "num_heads"), (1, 4096)),
}


def _check(name: str, value: float, least: float, greatest: float) -> None:
    if not least <= value <= greatest:
        limit = f"at least {least:,}" if greatest == math.inf else f"from {least:,} to {greatest:,}"
        raise ValueError(f"{name} must be {limit}, not {value:,}.")


def check_flags(flags: Mapping[str, Any]) -> None:
    for name, value in flags.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise ValueError(f"--{name} must be a finite number, not {value}.")
        # That is how Trainer spells "count epochs".
        if name in _FLAGS and (name, value) != ("max_steps", -1):
            _check(f"--{name}", value, *_FLAGS[name])


def check_config(config: PreTrainedConfig, is_sharded: bool) -> None:
    """Checks those of T5's sizes that `config` has. Unless it `is_sharded` from the start, the model must fit in memory."""
    sizes = {name: value for name in _CONFIG if (value := getattr(config, name, None)) is not None}
    for name, value in sizes.items():
        _check(f"The config's {name}", value, *_CONFIG[name])
    if is_sharded or sizes.keys() != _CONFIG.keys():
        return
    block = 4 * sizes["d_kv"] * sizes["num_heads"] + 2 * sizes["d_ff"]
    at_least = 4 * sizes["d_model"] * (sizes["num_layers"] + sizes["num_decoder_layers"]) * block
    if at_least > (memory := psutil.virtual_memory().total):
        raise ValueError(
            f"The model's weights alone take over {at_least / 2**30:,.0f} GiB, and this machine has "
            f"{memory / 2**30:,.0f} GiB of memory. Choose a smaller config, or check --config_overrides."
        )
