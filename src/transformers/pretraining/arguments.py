"""The flags of pretraining, beside those of [`CorpusArguments`] and [`TrainingArguments`]."""

from dataclasses import dataclass, field, fields
from typing import Literal


@dataclass
class ModelArguments:
    model_name_or_path: str | None = field(default=None, metadata={"help": "Continue pretraining these weights."})
    config_name: str | None = field(default=None, metadata={"help": "Start from random weights of this config."})
    model_type: str | None = field(
        default=None, metadata={"help": "Without a config, use this type's default one, such as t5's or bart's."}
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
    src_lang: str | None = field(
        default=None, metadata={"help": "The text's language, for a tokenizer with codes such as mBART's de_DE."}
    )
    lossless_tokenizer: bool = field(
        default=False, metadata={"help": "Train a tokenizer that gives back any text exactly, as code needs."}
    )
    special_tokens: list[str] | None = field(
        default=None, metadata={"help": "Tokens that the new tokenizer never splits, such as `'<de>' '<hu>'`."}
    )
    init: Literal["tuned", "stock"] = field(
        default="tuned",
        metadata={
            "help": "A new model's first weights. tuned reads its input far sooner. --init stock keeps its own."
        },
    )


@dataclass
class ObjectiveArguments:
    objective: str | None = field(
        default=None,
        metadata={"help": "span, ul2, prefix_lm, bart, or your own as `module:Class`. By default the family's own."},
    )
    max_seq_length: int = field(
        default=512,
        metadata={
            "help": "Input tokens per example, after corruption: 512, a saved run's own, or 64 for a tiny model."
        },
    )
    mlm_probability: float | None = field(
        default=None, metadata={"help": "The share of tokens to mask: 0.15 for span, and 0.3 for bart."}
    )
    mean_noise_span_length: float | None = field(
        default=None, metadata={"help": "For span, the mean length of a masked span: 3."}
    )
    poisson_lambda: float | None = field(
        default=None, metadata={"help": "For bart, the mean length of a masked span: 3."}
    )
    permute_sentence_ratio: float | None = field(
        default=None, metadata={"help": "For bart, the share of a row's sentences to shuffle: 1."}
    )
    denoisers: list[str] | None = field(
        default=None,
        metadata={
            "help": "For ul2, each as PREFIX,SPAN,DENSITY,WEIGHT, such as '[NLU],3,0.15,4' '[S2S],tail,0.25,1'."
        },
    )


@dataclass
class RunArguments:
    transform: str | None = field(
        default=None, metadata={"help": "Pass all text through a function of your own, named as `module:function`."}
    )
    adafactor: bool = field(default=False, metadata={"help": "Use the Flax script's optimizer: scaled Adafactor."})
    z_loss: float = field(default=0.0, metadata={"help": "The weight of T5's z-loss. T5 itself used 1e-4."})
    fast_training: bool = field(
        default=True, metadata={"help": "Use the fast training step. On a GPU it compiles, after a check."}
    )
    total_batch_size: int | None = field(
        default=None, metadata={"help": "Rows per step on all devices together. The accumulation follows from it."}
    )
    data_order: Literal["portable", "trainer"] = field(
        default="portable",
        metadata={"help": "portable gives a step the same rows on any hardware. trainer uses Trainer's data loader."},
    )
    stream_lanes: int | None = field(
        default=None,
        metadata={
            "help": "The parts that a stream is read in. The processes should divide it. It follows from the batch."
        },
    )
    save_minutes: float = field(
        default=0.0, metadata={"help": "Save a checkpoint this often. With --save_steps, whichever comes first."}
    )
    prepare_only: bool = field(
        default=False, metadata={"help": "Train the tokenizer and prepare the text, on the CPU, and stop there."}
    )
    overwrite_output_dir: bool = field(
        default=False, metadata={"help": "Replace an earlier run in --output_dir, and delete its checkpoints."}
    )
    embedding_rate: float | None = field(
        default=None,
        metadata={
            "help": "An absolute learning rate for the token embeddings, as a multiple of --learning_rate. A T5's separate head follows it."
        },
    )
    peak_tflops: float | None = field(
        default=None, metadata={"help": "One device's peak, to log the share that is reached. Common GPUs' is known."}
    )


@dataclass
class FlaxArguments:
    """The Flax scripts' spellings of flags that [`TrainingArguments`] has too, and those that have no effect."""

    evaluation_strategy: Literal["no", "steps", "epoch"] | None = field(
        default=None, metadata={"help": "Same as --eval_strategy."}
    )
    dtype: Literal["float32", "bfloat16", "float16"] | None = field(
        default=None, metadata={"help": "The precision to compute in."}
    )
    use_fast_tokenizer: bool = field(default=True, metadata={"help": "No effect: there is one kind of tokenizer."})
    use_auth_token: bool = field(default=False, metadata={"help": "No effect: a saved login is always used."})
    train_ref_file: str | None = field(default=None, metadata={"help": "No effect: nor did the Flax scripts read it."})
    validation_ref_file: str | None = field(
        default=None, metadata={"help": "No effect: nor did the Flax scripts read it."}
    )


# The Flax scripts' flags that do nothing, with the reason.
IDLE_FLAGS = {
    each.name: each.metadata["help"].removeprefix("No effect: ")
    for each in fields(FlaxArguments)
    if each.metadata["help"].startswith("No effect")
}
