"""Refuses absurd values before any work is done."""

import math
from collections.abc import Mapping
from typing import Any

import psutil

from ..configuration_utils import PreTrainedConfig
from .overrides import all_configs


_MILLION = 2**20
# The least and the greatest value. They stop typing mistakes, and are far beyond any real run.
_FLAGS: dict[str, tuple[float, float]] = {
    "max_seq_length": (3, _MILLION),
    "mean_noise_span_length": (1, _MILLION),
    "poisson_lambda": (1e-3, _MILLION),
    **dict.fromkeys(("mlm_probability", "permute_sentence_ratio"), (0, 1)),
    "max_steps": (1, 10**9),
    "num_train_epochs": (1e-9, 10**6),
    "per_device_train_batch_size": (1, _MILLION),
    "per_device_eval_batch_size": (1, _MILLION),
    **dict.fromkeys(("gradient_accumulation_steps", "total_batch_size", "stream_lanes"), (1, _MILLION)),
    "eval_accumulation_steps": (1, math.inf),
    "shuffle_buffer_size": (1, 10**8),
    "dataloader_num_workers": (0, 1024),
    "preprocessing_num_workers": (1, 1024),
    **dict.fromkeys(("embedding_rate", "peak_tflops"), (1e-3, _MILLION)),
    "label_smoothing_factor": (0, 1),
    **dict.fromkeys(("adam_beta1", "adam_beta2"), (0, 1)),
    **dict.fromkeys(("seed", "data_seed"), (0, 2**32 - 1)),
    **dict.fromkeys(("learning_rate", "weight_decay", "adam_epsilon", "z_loss"), (0, math.inf)),
    **dict.fromkeys(("warmup_steps", "logging_steps", "eval_steps", "save_steps", "save_minutes"), (0, math.inf)),
}
_CONFIG: dict[str, tuple[float, float]] = {
    "vocab_size": (1, 2**24),
    **dict.fromkeys(("dropout_rate", "dropout"), (0, 0.99)),
    "relative_attention_num_buckets": (4, _MILLION),
    **dict.fromkeys(("d_model", "d_ff", "d_kv", "hidden_size", "encoder_ffn_dim", "decoder_ffn_dim"), (1, _MILLION)),
    **dict.fromkeys(("num_layers", "num_decoder_layers", "num_heads", "num_experts"), (1, 4096)),
    **dict.fromkeys(("encoder_layers", "decoder_layers", "num_hidden_layers"), (1, 4096)),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads", "num_attention_heads"), (1, 4096)),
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
        if name in _FLAGS and value is not None and (name, value) != ("max_steps", -1):
            _check(f"--{name}", value, *_FLAGS[name])


def check_config(config: PreTrainedConfig) -> None:
    """Checks those of the usual sizes that `config` has."""
    for part in all_configs(config):
        for name, limits in _CONFIG.items():
            if isinstance(value := getattr(part, name, None), int | float):
                _check(f"The config's {name}", value, *limits)


def check_memory(parameters: int) -> None:
    if 4 * parameters > (memory := psutil.virtual_memory().total):
        raise ValueError(
            f"The model's weights alone take {4 * parameters / 2**30:,.0f} GiB, and this machine has "
            f"{memory / 2**30:,.0f} GiB of memory. Choose a smaller config, or check --config_overrides."
        )
