"""The flags of pretraining, beside those of [`CorpusArguments`] and [`TrainingArguments`], and their ranges."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ...data.tokenizer_fit import MAX_LOST_SHARE


def flag(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True)
class ModelArguments:
    model_name_or_path: str | None = flag(None, "Continue pretraining these weights.")
    config_name: str | None = flag(None, "Start from random weights of this config.")
    model_type: str | None = flag(
        None, "Without a config, use this type's default one, such as t5's, bert's or gpt2's."
    )
    size: str | None = flag(
        None, "tiny, mini, small, base or large, in any family. `auto` picks one for the corpus and --max_minutes."
    )
    config_overrides: str | None = flag(None, "Changes to the config, such as `d_model=256,dropout_rate=0.0`.")
    model_class: str | None = flag(None, "Build a model class of your own, named as `module:Class`.")
    trust_remote_code: bool = flag(False, "Run the code that the model's or the tokenizer's folder names.")
    tokenizer_name: str | None = flag(
        None,
        "A tokenizer's name or folder, its tokenizer.json, or a SentencePiece .model file. By default the pretrained model's, or one that is trained on the corpus.",
    )
    extend_tokenizer: int | None = flag(None, "Add up to so many pieces for the corpus, its missing characters first.")
    replace_tokenizer: int | None = flag(
        None, "Train a new tokenizer of so many pieces, and carry the pretrained embeddings over to it."
    )
    max_lost_share: float = flag(MAX_LOST_SHARE, "Stop if the tokenizer loses a greater share of the characters.")
    cache_dir: str | None = flag(None, "Where to keep downloads and prepared text.")
    token: str | None = flag(None, "A Hub token, for private models and datasets.")
    src_lang: list[str] | None = flag(
        None, "For a tokenizer with codes such as mBART's de_DE, the text's language or that of each source."
    )
    lossless_tokenizer: bool = flag(False, "Train a tokenizer that gives back any text exactly, as code needs.")
    special_tokens: list[str] | None = flag(
        None, "Tokens that the new tokenizer never splits, such as `'<de>' '<hu>'`."
    )
    init: Literal["tuned", "stock"] = flag(
        "tuned",
        "How a new model is initialized. `tuned` learns to use its input sooner; --init stock is the class's own way.",
    )

    @property
    def hub(self) -> dict[str, Any]:
        """What every `from_pretrained` is told."""
        return {"cache_dir": self.cache_dir, "token": self.token}


@dataclass(frozen=True)
class ObjectiveArguments:
    objective: str | None = flag(
        None,
        "span, ul2, prefix_lm, bart, mlm, causal_lm, or your own as `module:Class`. By default the model's own.",
    )
    max_seq_length: int = flag(
        512,
        "Input tokens per sequence, after masking. BigBird uses 1,024, the tiny model 64, a small --size fewer, and a local run keeps its own.",
    )
    mlm_probability: float | None = flag(None, "The share of tokens to mask: 0.15, or 0.3 for bart.")
    whole_word_mask: bool = flag(False, "For mlm, mask all of a word's tokens or none.")
    mean_noise_span_length: float | None = flag(None, "For span, the mean length of a masked span: 3.")
    poisson_lambda: float | None = flag(None, "For bart, the mean length of a masked span: 3.")
    permute_sentence_ratio: float | None = flag(None, "For bart, the share of a row's sentences to shuffle: 1.")
    denoisers: list[str] | None = flag(
        None, "For ul2, each as PREFIX,SPAN,DENSITY,WEIGHT, such as '[NLU],3,0.15,4' '[S2S],tail,0.25,1'."
    )


@dataclass(frozen=True)
class RunArguments:
    recipe: Literal["small"] | None = flag(
        None, "`small` is a tiny T5 under BART's noise, which does best on tasks after minutes on a CPU."
    )
    max_minutes: float | None = flag(
        None, "Take as many steps as fit into this time. With no model named, it chooses one too."
    )
    dry_run: bool = flag(False, "Time a few steps, print the run's size, memory and duration, and stop there.")
    transform: str | None = flag(None, "Pass all text through a function of your own, named as `module:function`.")
    adafactor: bool = flag(False, "Use the Flax script's optimizer: scaled Adafactor.")
    z_loss: float = flag(0.0, "The weight of T5's z-loss. T5 itself used 1e-4.")
    fast_training: bool = flag(True, "Use the fast training step. On a GPU it compiles, after a check.")
    total_batch_size: int | None = flag(
        None, "Sequences per optimizer step on all devices together. It sets gradient accumulation."
    )
    data_order: Literal["portable", "trainer"] = flag(
        "portable", "`portable` gives the same batches on any hardware; `trainer` uses Trainer's data loader."
    )
    stream_lanes: int | None = flag(
        None,
        "Into how many parts a stream is divided, best a multiple of the number of processes. By default it follows from the batch size.",
    )
    save_minutes: float = flag(0.0, "The minutes between checkpoints. With --save_steps, whichever comes first.")
    prepare_only: bool = flag(False, "Train the tokenizer and prepare the text, on the CPU, and stop there.")
    overwrite_output_dir: bool = flag(
        False, "Replace a finished run in --output_dir. An unfinished one is continued or moved to `_earlier/`."
    )
    embedding_rate: float | None = flag(
        None,
        "The token embeddings' absolute learning rate, as a multiple of --learning_rate. An untied T5 output layer's follows it.",
    )
    peak_tflops: float | None = flag(
        None, "One device's peak TFLOP/s, to log utilization. Not needed for common GPUs."
    )


# The Flax scripts' flags that do nothing, with the reason.
IDLE_FLAGS = {
    "use_fast_tokenizer": "there is one kind of tokenizer.",
    "use_auth_token": "a saved login is always used.",
    **dict.fromkeys(("train_ref_file", "validation_ref_file"), "the Flax scripts did not read it either."),
}


@dataclass(frozen=True)
class FlaxArguments:
    """The Flax scripts' spellings of flags that [`TrainingArguments`] has too, and those that have no effect."""

    evaluation_strategy: Literal["no", "steps", "epoch"] | None = flag(None, "Same as --eval_strategy.")
    dtype: Literal["float32", "bfloat16", "float16"] | None = flag(None, "The precision to compute in.")
    use_fast_tokenizer: bool = flag(True, f"No effect: {IDLE_FLAGS['use_fast_tokenizer']}")
    use_auth_token: bool = flag(False, f"No effect: {IDLE_FLAGS['use_auth_token']}")
    train_ref_file: str | None = flag(None, f"No effect: {IDLE_FLAGS['train_ref_file']}")
    validation_ref_file: str | None = flag(None, f"No effect: {IDLE_FLAGS['validation_ref_file']}")


MILLION = 2**20
# The least and the greatest value. They stop typing mistakes, and are far beyond any real run.
_RANGES: dict[str, tuple[float, float]] = {
    "max_seq_length": (3, MILLION),
    "mean_noise_span_length": (1, MILLION),
    "poisson_lambda": (1e-3, MILLION),
    **dict.fromkeys(("mlm_probability", "permute_sentence_ratio", "max_lost_share"), (0, 1)),
    **dict.fromkeys(("extend_tokenizer", "replace_tokenizer"), (1, MILLION)),
    "max_steps": (1, 10**9),
    "num_train_epochs": (1e-9, 10**6),
    "max_minutes": (1e-3, 10**6),
    "per_device_train_batch_size": (1, MILLION),
    "per_device_eval_batch_size": (1, MILLION),
    **dict.fromkeys(("gradient_accumulation_steps", "total_batch_size", "stream_lanes"), (1, MILLION)),
    "eval_accumulation_steps": (1, math.inf),
    "shuffle_buffer_size": (1, 10**8),
    "dataloader_num_workers": (0, 1024),
    "preprocessing_num_workers": (1, 1024),
    **dict.fromkeys(("embedding_rate", "peak_tflops"), (1e-3, MILLION)),
    "label_smoothing_factor": (0, 1),
    **dict.fromkeys(("adam_beta1", "adam_beta2"), (0, 1)),
    **dict.fromkeys(("seed", "data_seed"), (0, 2**32 - 1)),
    **dict.fromkeys(("learning_rate", "weight_decay", "adam_epsilon", "z_loss"), (0, math.inf)),
    **dict.fromkeys(("warmup_steps", "logging_steps", "eval_steps", "save_steps", "save_minutes"), (0, math.inf)),
}


def require_within(name: str, value: float, least: float, greatest: float) -> None:
    if not least <= value <= greatest:
        limit = f"at least {least:,}" if greatest == math.inf else f"from {least:,} to {greatest:,}"
        raise ValueError(f"{name} must be {limit}, not {value:,}.")


def check_ranges(flags: Mapping[str, Any]) -> None:
    for name, value in flags.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise ValueError(f"--{name} must be a finite number, not {value}.")
        # That is how Trainer spells "count epochs".
        if name in _RANGES and value is not None and (name, value) != ("max_steps", -1):
            require_within(f"--{name}", value, *_RANGES[name])
