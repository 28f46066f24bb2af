"""What is particular to the families of models that can be pretrained: their configs."""

from typing import Any

from ..configuration_utils import PreTrainedConfig


MODEL_TYPES = ("t5", "mt5", "umt5")
TINY_MODEL: dict[str, Any] = {
    "vocab_size": 1500,
    "d_model": 128,
    "d_kv": 32,
    "d_ff": 512,
    "num_layers": 2,
    "num_heads": 4,
    "dropout_rate": 0.0,
}
# Names that old checkpoints give to today's classes.
OLD_CLASS_NAMES = ("T5WithLMHeadModel",)
# What can be overridden in the middle of a run.
LIVE_OVERRIDES = ("dropout_rate",)
# Config values that are worked out from another, and so must follow it when it is overridden.
_DERIVED = {
    "num_layers": ["num_decoder_layers"],
    "feed_forward_proj": ["dense_act_fn", "is_gated_act"],
    "tie_word_embeddings": ["scale_decoder_outputs"],
}


def parse_overrides(text: str | None) -> dict[str, str]:
    items = [item.split("=") for item in (text or "").split(",") if item.strip()]
    if any(len(item) != 2 for item in items):
        raise ValueError(f"--config_overrides must look like `d_model=256,dropout_rate=0.0`, not {text!r}.")
    return {name.strip(): value.strip() for name, value in items}


def override(config: PreTrainedConfig, overrides: dict[str, str]) -> PreTrainedConfig:
    """`config` with the `overrides`, and with all that derives from them."""
    if not overrides:
        return config
    for name, value in overrides.items():
        try:
            config.update_from_string(f"{name}={value}")
        except (TypeError, ValueError) as error:
            raise ValueError(f"--config_overrides cannot set {name} to {value}: {error}") from None
    stale = {name for origin in overrides for name in _DERIVED.get(origin, ())} - overrides.keys()
    return config.from_dict({name: value for name, value in config.to_dict().items() if name not in stale})
