"""What is particular to each family of models. One that is not listed gets one of `OTHERS`, if it passes a trial."""

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import nn

from ..configuration_utils import PreTrainedConfig
from ..data.byte_level_tokenizer_training import TokenLayout
from ..models.auto import modeling_auto as auto


# In the config of a class of the user's own, the key for the library's type that it derives from or counts as.
LIBRARY_TYPE_KEY = "library_model_type"


@dataclass(frozen=True, eq=False)
class Architecture:
    """
    A kind of model: its `name` in messages, the `auto_class` that builds it, and the library's `types` of it. It
    `predicts` a target of its own, the masked tokens of its input, or each next one.
    """

    name: str
    auto_class: Any
    types: Mapping[str, str]
    predicts: Literal["target", "masked", "next"]

    def fits(self, config: PreTrainedConfig) -> bool:
        is_decoder = self.predicts == "masked" and getattr(config, "is_decoder", False)
        return config.is_encoder_decoder == (self.predicts == "target") and not is_decoder


ENCODER_DECODER = Architecture(
    "an encoder-decoder for text",
    auto.AutoModelForSeq2SeqLM,
    auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "target",
)
ENCODER = Architecture(
    "a masked language model", auto.AutoModelForMaskedLM, auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, "masked"
)
DECODER = Architecture(
    "a causal language model", auto.AutoModelForCausalLM, auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "next"
)


@dataclass(frozen=True)
class Family:
    """
    Attributes:
        objective (`str`): The default `--objective`.
        start (`str`): The token that a new encoder-decoder's decoder starts from. EOS stands in for a lacking BOS.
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
        tokens (`TokenLayout`, *optional*): Those of a tokenizer that is made for it. By default the objective's.
        head (`tuple`): The children that take its hidden states to its logits, if the fast step may call them.
        length (`int`): The default `--max_seq_length`.
        defaults (`dict`): What `--model_type` changes in the config class's own defaults.
        has_idle_weights (`bool`): Whether pretraining gives some of its weights no gradient.
        is_gated (`bool`): Whether its feed-forward layers have a gate, if its config does not say.
        rates (`dict`): A new model's absolute learning rate at a width of 128, by optimizer.
    """

    objective: str
    start: Literal["pad", "bos", "eos"] = "eos"
    has_uneven_scales: bool = False
    tiny: dict[str, Any] = field(default_factory=dict)
    initialize: Callable[[Any], None] | None = None
    training_inputs: dict[str, Any] = field(default_factory=dict)
    muon_modules: str | None = None
    offset_norms: str | None = None
    has_experts: bool = False
    has_tuned_init: bool = False
    architecture: Architecture = ENCODER_DECODER
    tokens: TokenLayout | None = None
    head: tuple[str, ...] = ()
    length: int = 512
    defaults: dict[str, Any] = field(default_factory=dict)
    has_idle_weights: bool = False
    is_gated: bool = False
    rates: dict[str, float] = field(default_factory=lambda: {"muon": 0.003, "adamw_torch_fused": 0.002})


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
_TINY_STACK = {"vocab_size": 1500, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
_TINY_BERT = {**_TINY_STACK, "intermediate_size": 512, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_TINY_GPT2 = {**_TINY_STACK, **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)}

_BERT_TOKENS = TokenLayout(
    {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"},
    "{cls} $A {sep}",
    "{cls} $A {sep} $B:1 {sep}:1",
    spaces_first_word=True,
)
_ROBERTA_TOKENS = TokenLayout(
    {"bos": "<s>", "pad": "<pad>", "eos": "</s>", "unk": "<unk>", "cls": "<s>", "sep": "</s>", "mask": "<mask>"},
    "{cls} $A {sep}",
    "{cls} $A {sep} {sep} $B {sep}",
    spaces_first_word=True,
)
_GPT2_TOKENS = TokenLayout({"eos": "<|endoftext|>", "bos": "<|endoftext|>", "pad": "<pad>"})
_LLAMA_TOKENS = TokenLayout({"pad": "<pad>", "bos": "<s>", "eos": "</s>"}, "{bos} $A", "{bos} $A {bos} $B")

# Whether the head is tied is the config's to say, in every family.
T5 = Family("span", "pad", has_uneven_scales=True, tiny={**_TINY_T5, "dropout_rate": 0.0}, has_tuned_init=True)
# Padding has no embedding to learn in these, so it cannot start the decoder.
BART = Family("bart", "eos", tiny=_TINY_BART, has_tuned_init=True)
MASKED = Family("mlm", architecture=ENCODER, tokens=_ROBERTA_TOKENS)
CAUSAL = Family(
    "causal_lm", architecture=DECODER, tokens=_LLAMA_TOKENS, rates={"muon": 0.006, "adamw_torch_fused": 0.001}
)
BERT = replace(MASKED, tokens=_BERT_TOKENS, head=("cls",), has_tuned_init=True)
# A type that can be several kinds of model, as BART and BERT can, is the first of them.
OTHERS = (Family("bart"), MASKED, CAUSAL)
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
    "t5gemma": Family("span", "bos", offset_norms="T5GemmaRMSNorm", has_tuned_init=True, is_gated=True),
    **dict.fromkeys(("bart", "mbart"), BART),
    "bert": replace(BERT, tiny=_TINY_BERT),
    # Two of its positions are never used.
    "roberta": replace(BERT, tokens=_ROBERTA_TOKENS, head=("lm_head",), defaults={"max_position_embeddings": 514}),
    "modernbert": replace(
        MASKED, tokens=replace(_BERT_TOKENS, pair="{cls} $A {sep} $B {sep}"), head=("head", "decoder"), is_gated=True
    ),
    "big_bird": replace(BERT, length=1024, has_idle_weights=True),
    "gpt2": replace(CAUSAL, tiny=_TINY_GPT2, tokens=_GPT2_TOKENS, head=("lm_head",)),
    "llama": replace(CAUSAL, head=("lm_head",), is_gated=True),
}


def family_of(model_type: str) -> Family:
    fitting = (each for each in OTHERS if model_type in each.architecture.types)
    return FAMILIES.get(model_type) or next(fitting, OTHERS[0])


def skips_for_short_batches(model: Any) -> bool:
    """LongT5's global position bias gets no gradient from a batch that is shorter than one global block."""
    return getattr(model.config, "encoder_attention_type", None) == "transient-global"


def finds_idle_weights(model: Any, model_type: str) -> bool | None:
    """Whether DDP has to search for weights that got no gradient, or `None` if that is not known."""
    family = family_of(model_type)
    is_known = type(model).__module__.startswith("transformers.models.") and (family is T5 or family.head)
    return family.has_idle_weights or skips_for_short_batches(model) or (False if is_known else None)


def library_type(config_class: type | None, default: str = "t5") -> str:
    """The library's model type that a config class is or derives from, or `default` if it is all the user's own."""
    bases = [base for base in getattr(config_class, "__mro__", ()) if base.__module__.startswith("transformers.")]
    names = (getattr(base, "model_type", "") for base in bases)
    return next((name for name in names if name in family_of(name).architecture.types), default)


def saved_type(config: dict) -> str:
    """The model type that the content of a `config.json` is of, or derives from."""
    return config.get(LIBRARY_TYPE_KEY) or config.get("model_type", "")


def type_of(config: PreTrainedConfig, default: str = "t5") -> str:
    """
    Its `library_type`, or the one that it has been told to count as. An encoder-decoder of the user's own counts as T5,
    even if its config derives from, say, BERT's.
    """
    name = library_type(type(config), getattr(config, LIBRARY_TYPE_KEY, default))
    return "t5" if config.is_encoder_decoder and family_of(name).architecture is not ENCODER_DECODER else name


def is_classifier(model_class: type) -> bool:
    return any(base.__name__.endswith("ForSequenceClassification") for base in model_class.__mro__)


def built_anew(model_class: type, config: PreTrainedConfig, device: str = "meta") -> Any:
    """Another model of the class, or `None` if `config` is not enough to build one. The random state stays as it is."""
    with suppress(Exception), torch.random.fork_rng(devices=[]), torch.device(device):
        return model_class(deepcopy(config))


def plain_outline(config: PreTrainedConfig) -> Any:
    """The library's model of `config`, without memory for its weights, or `None` if there is none."""
    name = family_of_config(config).architecture.types[type_of(config)]
    return built_anew(getattr(sys.modules[__name__.partition(".")[0]], name), config)


def family_of_config(config: PreTrainedConfig) -> Family:
    return family_of(type_of(config))
