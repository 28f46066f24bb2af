"""The flags of pretraining, beside those of [`CorpusArguments`] and [`TrainingArguments`]."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass
class ModelArguments:
    model_name_or_path: str | None = field(default=None, metadata={"help": "Continue pretraining these weights."})
    config_name: str | None = field(default=None, metadata={"help": "Start from random weights of this config."})
    model_type: str | None = field(
        default=None, metadata={"help": "Without a config, use the default one of t5, mt5 or umt5, not a tiny T5."}
    )
    config_overrides: str | None = field(
        default=None, metadata={"help": "Changes to the config, such as `d_model=256,dropout_rate=0.0`."}
    )
    model_class: str | None = field(
        default=None, metadata={"help": "Build a model class of your own, named as `module:Class`."}
    )
    trust_remote_code: bool = field(
        default=False, metadata={"help": "Run the code that the model's or the tokenizer's folder names."}
    )
    tokenizer_name: str | None = field(
        default=None, metadata={"help": "By default the pretrained model's, or a new one of the config's vocab_size."}
    )
    cache_dir: str | None = field(default=None, metadata={"help": "Where to keep downloads and prepared text."})
    token: str | None = field(default=None, metadata={"help": "A Hub token, for private models and datasets."})
    lossless_tokenizer: bool = field(
        default=False, metadata={"help": "Train a tokenizer that gives back any text exactly, as code needs."}
    )
    special_tokens: list[str] | None = field(
        default=None, metadata={"help": "Tokens that the new tokenizer never splits, such as `'<de>' '<hu>'`."}
    )


@dataclass
class ObjectiveArguments:
    max_seq_length: int = field(
        default=512,
        metadata={
            "help": "Input tokens per example, after corruption: 512, a saved run's own, or 64 for the tiny T5."
        },
    )
    mlm_probability: float = field(default=0.15, metadata={"help": "The share of tokens to mask."})
    mean_noise_span_length: float = field(default=3.0, metadata={"help": "The mean length of a masked span."})


@dataclass
class RunArguments:
    transform: str | None = field(
        default=None, metadata={"help": "Pass all text through a function of your own, named as `module:function`."}
    )
    adafactor: bool = field(default=False, metadata={"help": "Use the Flax script's optimizer: scaled Adafactor."})
    z_loss: float = field(default=0.0, metadata={"help": "The weight of T5's z-loss. T5 itself used 1e-4."})
    fast_training: bool = field(
        default=True, metadata={"help": "Use the fast training step. On a GPU it compiles, and is off unless given."}
    )
    overwrite_output_dir: bool = field(
        default=False, metadata={"help": "Replace an earlier run in --output_dir, and delete its checkpoints."}
    )


@dataclass
class FlaxArguments:
    """The Flax script's spellings of flags that [`TrainingArguments`] has too."""

    evaluation_strategy: Literal["no", "steps", "epoch"] | None = field(
        default=None, metadata={"help": "Same as --eval_strategy."}
    )
    dtype: Literal["float32", "bfloat16", "float16"] | None = field(
        default=None, metadata={"help": "The precision to compute in."}
    )
