"""Changes a config as `--config_overrides` says, and refuses one that cannot be trained."""

from typing import Any

import psutil
from huggingface_hub.errors import StrictDataclassError

from ...configuration_utils import PreTrainedConfig
from ..settings.arguments import MILLION, require_within
from ..settings.flags import LIVE_OVERRIDES
from ..settings.sizes import Size, config_sizes


# Config values that are worked out from another, and so must follow it when it is overridden.
_DERIVED = {
    "num_layers": ["num_decoder_layers", "encoder_sparse_step", "decoder_sparse_step"],
    "num_decoder_layers": ["decoder_sparse_step"],
    "num_sparse_encoder_layers": ["encoder_sparse_step"],
    "num_sparse_decoder_layers": ["decoder_sparse_step"],
    "num_hidden_layers": ["layer_types"],
    "feed_forward_proj": ["dense_act_fn", "is_gated_act"],
    "tie_word_embeddings": ["scale_decoder_outputs"],
}
# The least and the greatest of the usual sizes. They stop typing mistakes.
_RANGES: dict[str, tuple[float, float]] = {
    "vocab_size": (1, 2**24),
    **dict.fromkeys(("dropout_rate", "dropout"), (0, 0.99)),
    "relative_attention_num_buckets": (4, MILLION),
    **dict.fromkeys(("d_model", "d_ff", "d_kv", "hidden_size", "encoder_ffn_dim", "decoder_ffn_dim"), (1, MILLION)),
    **dict.fromkeys(("intermediate_size", "block_size"), (1, MILLION)),
    **dict.fromkeys(("num_layers", "num_decoder_layers", "num_heads", "num_experts"), (1, 4096)),
    **dict.fromkeys(("encoder_layers", "decoder_layers", "num_hidden_layers"), (1, 4096)),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads", "num_attention_heads"), (1, 4096)),
}


def _parts(config: PreTrainedConfig) -> dict[str, PreTrainedConfig]:
    return {name: part for name, part in vars(config).items() if isinstance(part, PreTrainedConfig)}


def all_configs(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    """`config` and all that it holds, such as T5Gemma's `encoder` and `decoder`."""
    return [config, *(each for part in _parts(config).values() for each in all_configs(part))]


def _overridden(config: PreTrainedConfig, overrides: dict[str, str]) -> dict[str, Any]:
    parts, own = {}, dict(overrides)
    for label, part in _parts(config).items():
        its = {
            name: value for name, value in overrides.items() if any(hasattr(each, name) for each in all_configs(part))
        }
        named = {name: value for name, value in overrides.items() if name.startswith(f"{label}.")}
        own = {name: value for name, value in own.items() if hasattr(config, name) or name not in its | named}
        parts[label] = _overridden(part, its | {name.partition(".")[2]: value for name, value in named.items()})
    for name, value in own.items():
        try:
            if getattr(config, name, "") is None and value.isdecimal():
                setattr(config, name, int(value))
            else:
                config.update_from_string(f"{name}={value}")
        except (TypeError, ValueError) as error:
            raise ValueError(f"--config_overrides cannot set {name} to {value}: {error}") from None
    stale = {name for origin in own for name in _DERIVED.get(origin, ())} - own.keys()
    # Left out, Switch would take its default depth.
    unset = dict.fromkeys(stale & {"num_decoder_layers"} & vars(config).keys())
    return {name: value for name, value in config.to_dict().items() if name not in stale} | unset | parts


def _usual_head_sizes(config: Any) -> dict[str, int]:
    """What Llama and its kin work out, unless they are told otherwise."""
    width, heads = (getattr(config, name, 0) for name in ("hidden_size", "num_attention_heads"))
    is_known = not config.is_encoder_decoder and isinstance(width, int) and isinstance(heads, int) and heads > 0
    return {"head_dim": width // heads, "num_key_value_heads": heads} if is_known else {}


def override(config: PreTrainedConfig, overrides: dict[str, str]) -> PreTrainedConfig:
    """
    `config` with the `overrides`, and with all that derives from them. A name holds for each part that has it, and
    one such as `decoder.num_hidden_layers` for that part alone.
    """
    if not overrides:
        return config
    usual = {name for name, size in _usual_head_sizes(config).items() if vars(config).get(name) == size}
    try:
        values = _overridden(config, overrides)
        derived = {name: size for name, size in _usual_head_sizes(config).items() if name in usual - overrides.keys()}
        # The tokenizer's will take their place, so they need no warning.
        ids = (name for name, each in values.items() if name.endswith("_token_id") and isinstance(each, int))
        beyond = {
            name: 0 for name in ids if "vocab_size" in overrides and values[name] >= int(overrides["vocab_size"])
        }
        return config.from_dict(values | derived | beyond)
    except StrictDataclassError as error:
        raise ValueError(f"--config_overrides makes a config that is not valid. {error}") from None


def sized(config: PreTrainedConfig, size: Size, is_gated: bool) -> PreTrainedConfig:
    """`config` in that `size`, and without dropout, which only slows a model that sees most of its text once."""
    values = config_sizes(size, getattr(config, "is_gated_act", is_gated)) | dict.fromkeys(LIVE_OVERRIDES, 0.0)
    known = [name for name in values if any(hasattr(part, name) for part in all_configs(config))]
    return override(config, {name: str(values[name]) for name in known})


def check_config(config: PreTrainedConfig) -> None:
    """Checks those of the usual sizes that `config` has."""
    for part in all_configs(config):
        for name, limits in _RANGES.items():
            if isinstance(value := getattr(part, name, None), int | float):
                require_within(f"The config's {name}", value, *limits)


def check_memory(parameters: int) -> None:
    if 4 * parameters > (memory := psutil.virtual_memory().total):
        raise ValueError(
            f"The model's weights alone take {4 * parameters / 2**30:,.0f} GiB, and this machine has "
            f"{memory / 2**30:,.0f} GiB of memory. Choose a smaller config, or check --config_overrides."
        )


def refuse_layer_drop(config: Any) -> None:
    for part in all_configs(config):
        if name := next((name for name, value in vars(part).items() if name.endswith("layerdrop") and value), None):
            raise ValueError(f"Under FSDP every process must run every layer. Pass --config_overrides {name}=0.")
