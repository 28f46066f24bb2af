"""What is particular to each family of models. One that is not listed gets `OTHER`, if it passes a trial."""

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import nn

from ..configuration_utils import PreTrainedConfig
from ..models.auto.modeling_auto import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, AutoModelForSeq2SeqLM


@dataclass(frozen=True)
class Architecture:
    """A kind of model: its `name` in messages, the `auto_class` that builds it, and the library's `types` of it."""

    name: str
    auto_class: Any
    types: Mapping[str, str]
    is_encoder_decoder: bool


ENCODER_DECODER = Architecture(
    "an encoder-decoder for text", AutoModelForSeq2SeqLM, MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, True
)


@dataclass(frozen=True)
class Family:
    """
    Attributes:
        objective (`str`): The default `--objective`.
        start (`str`): The token that a new model's decoder starts from. EOS stands in for a BOS that is lacking.
        has_uneven_scales (`bool`): Whether its tensors start at very different sizes, so that a learning rate has to
            be relative to each.
        tiny (`dict`): The config of the model that is trained when none is named.
        initialize (`Callable`, *optional*): Mends the first values of a new model.
        training_inputs (`dict`): What its `forward` needs, to return the whole training loss.
        muon_modules (`str`, *optional*): A pattern for the linear layers that Muon takes, if not all hidden ones.
        offset_norms (`str`, *optional*): The class of norms that store their weight less 1, so that it starts at 0.
        has_experts (`bool`): Whether routers choose among some of its layers.
        has_tuned_init (`bool`): Whether a new model gets `--init tuned` by default.
        architecture (`Architecture`): The kind of model that it is.
    """

    objective: str
    start: Literal["pad", "bos", "eos"]
    has_uneven_scales: bool
    tiny: dict[str, Any] = field(default_factory=dict)
    initialize: Callable[[Any], None] | None = None
    training_inputs: dict[str, Any] = field(default_factory=dict)
    muon_modules: str | None = None
    offset_norms: str | None = None
    has_experts: bool = False
    has_tuned_init: bool = False
    architecture: Architecture = ENCODER_DECODER


def _initialize_switch(model: Any) -> None:
    """Routers and a separate head start with a variance of 1, which saturates their softmax."""
    layers = [module for name, module in model.named_modules() if name.endswith("router.classifier")]
    for layer in layers if model.config.tie_word_embeddings else [*layers, model.lm_head]:
        nn.init.normal_(layer.weight, std=model.config.initializer_factor * model.config.d_model**-0.5)


_TINY_T5 = {"vocab_size": 1500, "d_model": 128, "d_kv": 32, "d_ff": 512, "num_layers": 2, "num_heads": 4}
_TINY_BART = {
    "vocab_size": 1500,
    "d_model": 128,
    "dropout": 0.0,
    **dict.fromkeys(("encoder_layers", "decoder_layers"), 2),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 4),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 512),
}

# Whether the head is tied is the config's to say, in every family.
T5 = Family("span", "pad", has_uneven_scales=True, tiny={**_TINY_T5, "dropout_rate": 0.0}, has_tuned_init=True)
# Padding has no embedding to learn in these, so it cannot start the decoder.
BART = Family("bart", "eos", has_uneven_scales=False, tiny=_TINY_BART, has_tuned_init=True)
OTHER = replace(BART, tiny={}, has_tuned_init=False)
FAMILIES = {
    **dict.fromkeys(("t5", "mt5", "umt5", "longt5"), T5),
    "switch_transformers": replace(
        T5,
        tiny={**T5.tiny, "num_decoder_layers": 2, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
        initialize=_initialize_switch,
        training_inputs={"output_router_logits": True},
        muon_modules=r"(?!.*\.router\.).*",
        has_experts=True,
    ),
    "t5gemma": Family("span", "bos", has_uneven_scales=False, offset_norms="T5GemmaRMSNorm", has_tuned_init=True),
    **dict.fromkeys(("bart", "mbart"), BART),
}


def family_of(model_type: str) -> Family:
    return FAMILIES.get(model_type, OTHER)


def uses_every_weight(model: Any, model_type: str) -> bool:
    """Whether each weight is known to get a gradient from every batch."""
    return type(model).__module__.startswith("transformers.models.") and family_of(model_type) is T5


def library_type(config_class: type | None) -> str:
    """The library's model type that a config class is or derives from. One that is all the user's own counts as T5."""
    bases = [base for base in getattr(config_class, "__mro__", ()) if base.__module__.startswith("transformers.")]
    names = (getattr(base, "model_type", "") for base in bases)
    return next((name for name in names if name in family_of(name).architecture.types), "t5")


def built_anew(model_class: type, config: PreTrainedConfig, device: str = "meta") -> Any:
    """Another model of the class, or `None` if `config` is not enough to build one. The random state stays as it is."""
    with suppress(Exception), torch.random.fork_rng(devices=[]), torch.device(device):
        return model_class(deepcopy(config))


def plain_outline(config: PreTrainedConfig) -> Any:
    """The library's model of `config`, without memory for its weights, or `None` if there is none."""
    name = family_of_config(config).architecture.types[library_type(type(config))]
    return built_anew(getattr(sys.modules[__name__.partition(".")[0]], name), config)


def family_of_config(config: PreTrainedConfig) -> Family:
    return family_of(library_type(type(config)))
