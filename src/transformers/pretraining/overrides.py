"""`--config_overrides`."""

from typing import Any

from huggingface_hub.errors import StrictDataclassError

from ..configuration_utils import PreTrainedConfig


# What can be overridden in the middle of a run.
LIVE_OVERRIDES = ("dropout_rate", "dropout", "attention_dropout", "activation_dropout")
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


def parse_overrides(text: str | None) -> dict[str, str]:
    items = [item.split("=") for item in (text or "").split(",") if item.strip()]
    if any(len(item) != 2 for item in items):
        raise ValueError(f"--config_overrides must look like `d_model=256,dropout_rate=0.0`, not {text!r}.")
    return {name.strip(): value.strip() for name, value in items}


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
            config.update_from_string(f"{name}={value}")
        except (TypeError, ValueError) as error:
            raise ValueError(f"--config_overrides cannot set {name} to {value}: {error}") from None
    stale = {name for origin in own for name in _DERIVED.get(origin, ())} - own.keys()
    # Left out, Switch would take its default depth.
    unset = dict.fromkeys(stale & {"num_decoder_layers"} & vars(config).keys())
    return {name: value for name, value in config.to_dict().items() if name not in stale} | unset | parts


def override(config: PreTrainedConfig, overrides: dict[str, str]) -> PreTrainedConfig:
    """
    `config` with the `overrides`, and with all that derives from them. A name holds for each part that has it, and
    one such as `decoder.num_hidden_layers` for that part alone.
    """
    try:
        return config.from_dict(_overridden(config, overrides)) if overrides else config
    except StrictDataclassError as error:
        raise ValueError(f"--config_overrides makes a config that is not valid. {error}") from None
