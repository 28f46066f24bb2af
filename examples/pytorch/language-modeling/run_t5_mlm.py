#!/usr/bin/env python

# /// script
# dependencies = [
#     "transformers @ git+https://github.com/huggingface/transformers.git",
#     "accelerate",
#     "datasets >= 2.14.0",
#     "protobuf",
#     "sentencepiece",
#     "torch",
# ]
# ///

"""
Pretrain T5, T5 v1.1, mT5, umT5 or ByT5 with span corruption, from scratch or from a checkpoint.

    text:    The cat sat on the mat all day
    input:   The cat <extra_id_0> the mat all <extra_id_1> </s>
    labels:  <extra_id_0> sat on <extra_id_1> day </s>

The objective is that of https://huggingface.co/papers/1910.10683, section 3.1.4.
"""

import ast
import json
import logging
import sys
import zlib
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import count, islice, takewhile
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch

import transformers
from transformers import (
    AutoConfig,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    ByT5Tokenizer,
    EvalPrediction,
    HfArgumentParser,
    PreTrainedTokenizerBase,
    Trainer,
    TrainingArguments,
    set_seed,
)
from transformers.optimization import Adafactor
from transformers.utils import check_min_version


check_min_version("5.27.0")

logger = logging.getLogger(__name__)

MODEL_TYPES = ("t5", "mt5", "umt5")
FILE_LOADERS = {".txt": "text", ".csv": "csv", ".json": "json", ".jsonl": "json"}
ADAFACTOR_OPTIONS = ("scale_parameter", "clip_threshold", "decay_rate", "beta1")
ADAM_OPTIONS = ("adam_beta1", "adam_beta2", "adam_epsilon")
TORCH_ADAMW = ("adamw_torch", "adamw_torch_fused")
SHUFFLE_BUFFER_SIZE = 10_000
STREAMED_EVAL_TEXTS = 50_000
STREAMED_EVAL_SAMPLES = 1024


def flag(default: Any, description: str, **options: Any) -> Any:
    return field(default=default, metadata={"help": description, **options})


@dataclass
class ModelArguments:
    """Where the weights, the config and the tokenizer come from."""

    model_name_or_path: str | None = flag(None, "Weights to go on from. Without it, the model is new.")
    model_type: str | None = flag(None, "Start from this type's default config.", choices=MODEL_TYPES)
    config_name: str | None = flag(None, "A Hub id or folder to take the config from.")
    config_overrides: str | None = flag(None, "Changes to the config, as in `d_ff=512,dropout_rate=0`.")
    tokenizer_name: str | None = flag(None, "A Hub id or folder to take the tokenizer from.")
    cache_dir: str | None = flag(None, "The folder for downloads and for tokenized text.")
    model_revision: str = flag("main", "The git revision of the weights, config and tokenizer.")
    token: str | None = flag(None, "A Hub access token, in place of the one you logged in with.")
    trust_remote_code: bool = flag(False, "Let the model's or tokenizer's repository run its own code.")
    dtype: str = flag(
        "float32",
        "The type of the weights; `auto` is the checkpoint's. For mixed precision, leave this and pass --bf16.",
        choices=("auto", "bfloat16", "float16", "float32"),
    )

    def __post_init__(self) -> None:
        if not (self.model_name_or_path or self.config_name or self.model_type):
            raise ValueError("Name the model with --model_name_or_path, --config_name or --model_type.")
        if not (self.model_name_or_path or self.tokenizer_name):
            raise ValueError("A new model needs a --tokenizer_name, such as google-t5/t5-small.")


@dataclass
class DataTrainingArguments:
    """Where the text comes from, and how it is cut and masked."""

    dataset_name: str | None = flag(None, "A Hub id or folder for `datasets.load_dataset`.")
    dataset_config_name: str | None = flag(None, "Which subset of --dataset_name to read.")
    train_file: str | None = flag(None, "A txt, csv, json or jsonl file to train on, or a glob of them.")
    validation_file: str | None = flag(None, "The same, to evaluate on.")
    text_column_name: str | None = flag(None, "By default `text`, or else the only column of strings.")
    validation_split_percentage: int = flag(5, "Without validation data, hold out this share of the texts.")
    max_seq_length: int = flag(512, "Tokens in the encoder's input, once its spans are masked.")
    mlm_probability: float = flag(0.15, "The share of each sequence that is masked.")
    mean_noise_span_length: float = flag(3.0, "Tokens in a masked span, on average.")
    line_by_line: bool = flag(False, "Make one sequence of each text, truncated, instead of packing.")
    pad_to_max_length: bool = flag(False, "Give all batches one shape, as packed ones have anyway.")
    max_train_samples: int | None = flag(None, "Train on only the first so many sequences.")
    max_eval_samples: int | None = flag(
        None, f"Evaluate on only the first so many sequences; of a stream, {STREAMED_EVAL_SAMPLES}."
    )
    streaming: bool = flag(False, "Read and tokenize the text while training. Needs --max_steps.")
    preprocessing_num_workers: int | None = flag(None, "How many processes tokenize the text.")
    overwrite_cache: bool = flag(False, "Tokenize again, even if an earlier run left the result.")

    def __post_init__(self) -> None:
        files = [file for file in (self.train_file, self.validation_file) if file]
        if bool(files) == bool(self.dataset_name):
            raise ValueError("Pass either --dataset_name, or files as --train_file and --validation_file.")
        if any(Path(file).suffix not in FILE_LOADERS for file in files):
            raise ValueError(f"The names of data files must end in one of {', '.join(FILE_LOADERS)}.")
        if self.dataset_config_name and not self.dataset_name:
            raise ValueError("--dataset_config_name needs --dataset_name.")
        if not 0 <= self.validation_split_percentage < 100:
            raise ValueError("--validation_split_percentage must be from 0 to 99.")
        if any(limit is not None and limit < 1 for limit in (self.max_train_samples, self.max_eval_samples)):
            raise ValueError("--max_train_samples and --max_eval_samples must be at least 1.")
        if self.streaming and (self.preprocessing_num_workers or self.overwrite_cache):
            raise ValueError(
                "--streaming prepares nothing ahead, so drop --preprocessing_num_workers and --overwrite_cache. "
                "It tokenizes in the processes of --dataloader_num_workers."
            )


def find_sentinel_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The ids that stand for the first masked span, the second and so on. They need not end the vocabulary."""
    # ByT5's checkpoints count down from the last byte. Only the last eleven never occur in UTF-8.
    first = list(range(258, 247, -1)) if isinstance(tokenizer, ByT5Tokenizer) else []
    vocab = tokenizer.get_vocab()
    # mT5 was trained on the first spelling, though its tokenizer may have both.
    spelling = "▁<extra_id_{}>" if "▁<extra_id_0>" in vocab else "<extra_id_{}>"
    return first + [vocab[name] for name in takewhile(vocab.__contains__, map(spelling.format, count()))]


def random_partition(total: int, parts: int, uniforms: np.ndarray) -> np.ndarray:
    """`parts` positive sizes that add up to `total`, all such being equally likely. The cuts are Floyd's sample."""
    cuts: set[int] = set()
    for last, uniform in zip(range(total - parts + 1, total), uniforms):
        cut = last - int(uniform * last)
        cuts.add(last if cut in cuts else cut)
    return np.diff([0, *sorted(cuts), total])


@dataclass
class SpanCorruptionCollator:
    """
    Turns rows of at most `raw_length` token ids into a batch whose inputs have at most `max_length`.

    Kept and masked runs alternate, so a row always ends masked, and a short one would only ever lose its tail.
    `random_roll` rotates each mask to prevent that. `rank` gives each process masks of its own.
    """

    tokenizer: Any
    max_length: int = 512
    noise_density: float = 0.15
    mean_noise_span_length: float = 3.0
    random_roll: bool = False
    pad_to_max_length: bool = False
    decoder_start_token_id: int = 0
    rank: int = 0

    def __post_init__(self) -> None:
        if not (0 < self.noise_density < 1 and self.mean_noise_span_length >= 1):
            raise ValueError("--mlm_probability must be between 0 and 1, and --mean_noise_span_length at least 1.")
        if self.tokenizer.eos_token_id is None or self.tokenizer.pad_token_id is None:
            raise ValueError("The tokenizer needs an `eos_token` and a `pad_token`.")
        too_long = int((self.max_length + 1) / (1 - self.noise_density)) + 1
        self.raw_length = bisect_right(range(too_long), self.max_length, key=lambda raw: self.lengths(raw)[0]) - 1
        if self.raw_length < 2:
            raise ValueError(f"--max_seq_length {self.max_length} leaves no room for text. Raise it.")
        self.sentinel_ids = np.array(find_sentinel_ids(self.tokenizer))
        needed = self.count_noise(self.raw_length)[1] + self.random_roll
        if needed > len(self.sentinel_ids):
            raise ValueError(
                f"Each sequence needs {needed} sentinels (<extra_id_0>, <extra_id_1>, ...), but the tokenizer has "
                f"{len(self.sentinel_ids)}. Add some, lower --max_seq_length or raise --mean_noise_span_length."
            )

    def count_noise(self, length: int) -> tuple[int, int]:
        """How many tokens of a row are masked, and in how many spans."""
        if length < 2:
            return 0, 0
        masked = min(max(round(length * self.noise_density), 1), length - 1)
        return masked, min(max(round(masked / self.mean_noise_span_length), 1), length - masked)

    def lengths(self, length: int) -> tuple[int, int]:
        """The most tokens that a row's input and labels can have. Rolling may cut one span in two."""
        masked, spans = self.count_noise(length)
        added = spans + self.random_roll + 1
        return length - masked + added, masked + added

    def draw_masks(self, lengths: list[int], generator: np.random.Generator) -> list[np.ndarray]:
        counts = [self.count_noise(length) for length in lengths]
        most_spans = max(1, *(spans for _, spans in counts))
        uniforms = generator.random((most_spans - 1, 2, len(lengths))).T
        masks = []
        for length, (masked, spans), (for_kept, for_masked) in zip(lengths, counts, uniforms):
            runs = [random_partition(length - masked, spans, for_kept), random_partition(masked, spans, for_masked)]
            sizes = np.column_stack(runs).ravel()
            masks.append(np.repeat(np.arange(len(sizes)) % 2 == 1, sizes))
        if self.random_roll:
            masks = [np.roll(mask, shift) for mask, shift in zip(masks, generator.integers(np.maximum(lengths, 1)))]
        return masks

    def corrupt(self, rows: list[list[int]], generator: np.random.Generator) -> list[dict[str, np.ndarray]]:
        examples, eos = [], self.tokenizer.eos_token_id
        for row, mask in zip(rows, self.draw_masks([len(row) for row in rows], generator)):
            tokens = np.array(row, dtype=np.int64)
            is_start = np.diff(mask, prepend=False) & mask
            sentinels = self.sentinel_ids[: is_start.sum()]
            labels = np.insert(tokens[mask], np.flatnonzero(is_start[mask]), sentinels)
            tokens[is_start] = sentinels
            examples.append({"input_ids": np.append(tokens[is_start | ~mask], eos), "labels": np.append(labels, eos)})
        return examples

    def __call__(self, examples: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
        # Evaluation examples come with their labels, since they are masked once and for all.
        if "labels" not in examples[0]:
            # NumPy's global state differs between data loader workers and between epochs, but not between ranks.
            generator = np.random.default_rng([self.rank, *np.random.randint(2**31, size=4)])
            examples = self.corrupt([example["input_ids"] for example in examples], generator)

        def pad(rows: list[Any], value: int, width: int) -> torch.Tensor:
            batch = np.full((len(rows), max(width, *map(len, rows))), value, dtype=np.int64)
            for padded, row in zip(batch, rows):
                padded[: len(row)] = row
            return torch.from_numpy(batch)

        input_width, label_width = self.lengths(self.raw_length) if self.pad_to_max_length else (0, 0)
        inputs, labels = ([example[name] for example in examples] for name in ("input_ids", "labels"))
        shifted = [np.append(self.decoder_start_token_id, row[:-1]) for row in labels]
        return {
            "input_ids": pad(inputs, self.tokenizer.pad_token_id, input_width),
            "attention_mask": pad([np.ones(len(row)) for row in inputs], 0, input_width),
            "decoder_input_ids": pad(shifted, self.tokenizer.pad_token_id, label_width),
            "labels": pad(labels, -100, label_width),
        }


@dataclass
class SequenceMaker:
    """Tokenizes batches of texts. Unless `line_by_line`, it joins them with EOS and cuts them into rows of `length`."""

    tokenizer: Any
    length: int
    line_by_line: bool
    left_over: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        # Text that spells out `</s>` or a sentinel must not pass for one. It becomes `<unk>`.
        self.reserved = {index for name, index in self.tokenizer.get_vocab().items() if "<extra_id_" in name}
        self.reserved |= {self.tokenizer.eos_token_id, self.tokenizer.pad_token_id}

    def __call__(self, batch: dict[str, list[str | None]]) -> dict[str, list[list[int]]]:
        texts = [text.strip() for text in batch["text"] if text and text.strip()]
        rows = self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"] if texts else []
        unknown = [] if self.tokenizer.unk_token_id is None else [self.tokenizer.unk_token_id]
        for index, row in enumerate(rows):
            if not self.reserved.isdisjoint(row):
                rows[index] = [new for token in row for new in (unknown if token in self.reserved else [token])]
        if self.line_by_line:
            return {"input_ids": [row[: self.length] for row in rows if len(row) > 1]}
        tokens = self.left_over
        for row in rows:
            tokens += [*row, self.tokenizer.eos_token_id]
        end = len(tokens) - len(tokens) % self.length
        self.left_over = tokens[end:]
        return {"input_ids": [tokens[start : start + self.length] for start in range(0, end, self.length)]}


class EndlessStream(torch.utils.data.IterableDataset):
    """Shuffles and repeats a stream. Trainer resumes by skipping batches, and would give up at the first pass's end."""

    def __init__(self, rows: datasets.IterableDataset, seed: int) -> None:
        self.rows = rows.shuffle(seed=seed, buffer_size=SHUFFLE_BUFFER_SIZE)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for epoch in count():
            self.rows.set_epoch(epoch)
            row = None
            for row in self.rows:
                yield row
            if row is None:  # There are more data loader workers than files.
                return


def select_text(rows: Any, column: str | None) -> Any:
    """Keeps only the column that holds the text, under the name `text`."""
    first = next(iter(rows), None)
    if first is None:
        raise ValueError("The training or validation data is empty. Check the file or dataset that you named.")
    textual = [name for name, value in first.items() if value is None or isinstance(value, str)]
    column = column or (textual[0] if len(textual) == 1 else "text")
    if column not in textual:
        raise ValueError(f"Set --text_column_name to a column of strings. The data has {list(first)}.")
    rows = rows.select_columns([column])
    return rows if column == "text" else rows.rename_column(column, "text")


def is_in_split(example: dict[str, Any], percentage: int, held_out: bool) -> bool:
    return (zlib.crc32((example["text"] or "").encode()) % 100 < percentage) == held_out


def is_unscored(example: dict[str, Any], scored: set[str]) -> bool:
    return (example["text"] or "").strip() not in scored


def load_texts(args: DataTrainingArguments, model_args: ModelArguments) -> dict[str, Any]:
    """The `train` and `validation` splits, as far as there are any."""
    load = partial(
        datasets.load_dataset, streaming=args.streaming, cache_dir=model_args.cache_dir, token=model_args.token
    )
    if args.dataset_name:
        found = load(args.dataset_name, args.dataset_config_name)
    else:
        files = {"train": args.train_file, "validation": args.validation_file}
        found = {
            split: load(FILE_LOADERS[Path(file).suffix], data_files=file, split="train")
            for split, file in files.items()
            if file
        }
    texts = {
        name: select_text(found[name], args.text_column_name) for name in ("train", "validation") if name in found
    }
    if list(texts) == ["train"] and args.validation_split_percentage:
        rows, percentage = texts["train"], args.validation_split_percentage
        if args.streaming:
            # A stream has no known length, and its order depends on the workers, so each text decides for itself.
            texts["validation"] = rows.filter(partial(is_in_split, percentage=percentage, held_out=True))
            return texts | {"train": rows.filter(partial(is_in_split, percentage=percentage, held_out=False))}
        cut = len(rows) * percentage // 100
        texts = {"validation": rows.select(range(cut)), "train": rows.select(range(cut, len(rows)))}
    return without_repeats(texts, args.streaming) if len(texts) == 2 else texts


def without_repeats(texts: dict[str, Any], is_streamed: bool) -> dict[str, Any]:
    """Leaves the validation texts out of training, so that the score is not of text that was trained on."""
    validation = texts["validation"].take(STREAMED_EVAL_TEXTS) if is_streamed else texts["validation"]
    scored = {(row["text"] or "").strip() for row in validation} - {""}
    train = texts["train"].filter(partial(is_unscored, scored=scored))
    if not is_streamed and (count := len(texts["train"]) - len(train)):
        logger.warning(f"{count} training texts are left out, because the validation data has them too.")
    return {"train": train, "validation": validation}


def make_dataset(
    texts: dict[str, Any], split: str, collator: SpanCorruptionCollator, args: DataTrainingArguments, run: Any
) -> Any:
    """Raw sequences for `train`, which the collator masks anew each time, or masked ones for `validation`."""
    if split not in texts:
        raise ValueError(f"There is no {split} data. Pass --{split}_file, or a dataset that has this split.")
    limit = args.max_train_samples if split == "train" else args.max_eval_samples
    options = {"num_proc": args.preprocessing_num_workers, "load_from_cache_file": not args.overwrite_cache}
    maker = SequenceMaker(collator.tokenizer, collator.raw_length, args.line_by_line)
    rows = texts[split].map(maker, batched=True, remove_columns=["text"], **({} if args.streaming else options))
    if args.streaming and split == "validation":
        rows = datasets.Dataset.from_list(list(rows.take(limit or STREAMED_EVAL_SAMPLES)))
    elif limit:
        rows = rows.take(limit if args.streaming else min(limit, len(rows)))
    batch_size = run.train_batch_size if split == "train" else run.eval_batch_size
    needed = batch_size * run.world_size if run.dataloader_drop_last else 1
    if (found := len(list(islice(rows, needed)))) < needed:
        raise ValueError(
            f"The {split} data makes {found} sequences of {collator.raw_length} tokens, and a batch needs {needed}. "
            "Add text, lower --max_seq_length or change --validation_split_percentage."
        )
    if split == "train":
        return EndlessStream(rows, run.seed if run.data_seed is None else run.data_seed) if args.streaming else rows
    # A mask that depends on the row's index alone makes scores comparable between steps, seeds and batch sizes.
    return rows.map(
        lambda row, index: collator.corrupt([row["input_ids"]], np.random.default_rng(index))[0],
        with_indices=True,
        **options,
    )


def parse_settings(text: str | None) -> dict[str, Any]:
    """Reads `a=1,b=false,c=gated-gelu`."""
    settings = {}
    for setting in text.split(",") if text else []:
        name, _, value = (part.strip() for part in setting.partition("="))
        if not value:
            raise ValueError(f"Expected settings such as `a=1,b=2`, but got `{text}`.")
        try:
            settings[name] = ast.literal_eval(value.capitalize())
        except (SyntaxError, ValueError):
            settings[name] = value
    return settings


def load_config(args: ModelArguments, tokenizer: Any, hub_options: dict[str, Any]) -> Any:
    overrides, source = parse_settings(args.config_overrides), args.config_name or args.model_name_or_path
    config = AutoConfig.from_pretrained(source, **hub_options) if source else AutoConfig.for_model(args.model_type)
    expected = [args.model_type] if args.model_type else MODEL_TYPES
    if config.model_type not in expected:
        raise ValueError(f"{source} is a {config.model_type} model. Name one of type {' or '.join(expected)}.")
    if unknown := [name for name in overrides if not hasattr(config, name)]:
        raise ValueError(f"--config_overrides names {unknown}, which {type(config).__name__} does not have.")
    if config.model_type == "mt5" and "tie_word_embeddings" in overrides:
        raise ValueError("A new mT5 always has a separate output head. Do not override `tie_word_embeddings`.")

    # A config derives further settings from some of these, and does so only as it is constructed.
    if not source:
        config = AutoConfig.for_model(args.model_type, **{"vocab_size": len(tokenizer), **overrides})
    elif fixed := overrides.keys() & {"feed_forward_proj", "tie_word_embeddings"}:
        raise ValueError(f"To override {fixed}, start from --model_type instead of a saved config.")
    else:
        config.update(overrides)

    if not args.model_name_or_path:
        config.vocab_size = max(config.vocab_size, len(tokenizer))
        ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
        config.update({**ids, "decoder_start_token_id": tokenizer.pad_token_id, **overrides})
    if getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = tokenizer.pad_token_id
    return config


def load_model(args: ModelArguments, config: Any, vocab_size: int, hub_options: dict[str, Any]) -> Any:
    if args.model_name_or_path:
        model = AutoModelForSeq2SeqLM.from_pretrained(
            args.model_name_or_path, config=config, dtype=args.dtype, **hub_options
        )
    else:
        dtype = config.dtype if args.dtype == "auto" else getattr(torch, args.dtype)
        model = AutoModelForSeq2SeqLM.from_config(config, dtype=dtype, trust_remote_code=args.trust_remote_code)
        if not getattr(config, "scale_decoder_outputs", False):
            # T5 v1.1 and its descendants do not scale the decoder's output down, and have a head of their own. With
            # the embedding as its head, such a model would start at a loss in the hundreds. This gives logits of size 1.
            model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.shared.weight) * config.d_model**-0.5)
            torch.nn.init.ones_(model.decoder.final_layer_norm.weight)

    if model.lm_head.weight is not model.shared.weight:
        # The config says "tied" regardless, so `tie_weights`, which a resize calls, would overwrite the head.
        model._tied_weights_keys = {key: to for key, to in model._tied_weights_keys.items() if key != "lm_head.weight"}
        model.all_tied_weights_keys.pop("lm_head.weight", None)
    if model.generation_config.decoder_start_token_id is None:
        model.generation_config.decoder_start_token_id = config.decoder_start_token_id
    if vocab_size > config.vocab_size:
        logger.warning(f"Growing the model's vocabulary from {config.vocab_size} to the tokenizer's {vocab_size}.")
        model.resize_token_embeddings(vocab_size)
    return model


def choose_optimizer(args: Any) -> tuple[Any, dict[str, Any]] | None:
    """
    Adafactor as T5 was trained with it, or `None` to leave any other --optim to Trainer.

    T5's tensors start at very different sizes: embeddings near 1, query matrices near 0.005. `scale_parameter` makes
    each step a share of its tensor's size. Trainer's own Adafactor turns that off, and then a rate that suits the
    embeddings saturates the attention: the loss still falls, but the model learns to ignore its input.
    """
    if args.optim_args and args.optim in TORCH_ADAMW:
        raise ValueError("AdamW reads no --optim_args. Use --adam_beta1, --adam_beta2 and --adam_epsilon.")
    sets_adam = any(getattr(args, name) != getattr(TrainingArguments, name) for name in ADAM_OPTIONS)
    if sets_adam and args.optim in ("adafactor", "adagrad", "rmsprop", "sgd"):
        raise ValueError(f"The --adam flags do not apply to {args.optim.value}. Pass --optim adamw_torch.")
    if args.optim != "adafactor" or not args.do_train:
        return None
    if args.fsdp or args.deepspeed:
        raise ValueError("Adafactor needs whole tensors. With FSDP or DeepSpeed, pass --optim adamw_torch.")
    options = parse_settings(args.optim_args)
    if any(name not in ADAFACTOR_OPTIONS or isinstance(value, str) for name, value in options.items()):
        raise ValueError(f"Adafactor's --optim_args are numbers or booleans for {', '.join(ADAFACTOR_OPTIONS)}.")
    return Adafactor, {"lr": args.learning_rate, "relative_step": False, "scale_parameter": True, **options}


def compute_loss(outputs: Any, labels: torch.Tensor, num_items_in_batch: Any, smoothing: float) -> torch.Tensor:
    """
    This batch's share of the mean over all labels of the step. T5's own loss is a mean over the batch alone, which
    Trainer would add up over accumulation steps and processes.
    """
    logits = outputs["logits"].flatten(0, 1).float()
    total = torch.nn.functional.cross_entropy(logits, labels.flatten(), reduction="sum", label_smoothing=smoothing)
    # Under DataParallel the count comes once for each GPU, and Trainer multiplies the loss by as many.
    return total / num_items_in_batch.sum()


def score_rows(outputs: Any, labels: torch.Tensor) -> torch.Tensor:
    """Each row's loss, correct guesses and number of labels, so that evaluation does not pile up logits."""
    logits = outputs[0] if isinstance(outputs, tuple) else outputs
    losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="none")
    return torch.stack([losses.view_as(labels), logits.argmax(-1) == labels, labels != -100], dim=-1).sum(1)


def compute_metrics(prediction: EvalPrediction) -> dict[str, float]:
    """Means over all labels. This `loss` replaces Trainer's, which is a mean of batch means."""
    loss, correct, labels = np.vstack(list(prediction.predictions)).sum(0, dtype=np.float64)
    return {"loss": loss / labels, "accuracy": correct / labels}


def find_checkpoint(args: Any) -> str | None:
    """Resolves `--resume_from_checkpoint latest`, and keeps a new run from overwriting the checkpoints of another."""
    if args.resume_from_checkpoint not in (None, "latest"):
        return args.resume_from_checkpoint
    # The state is written last, so a checkpoint without it was interrupted.
    states = Path(args.output_dir).glob("checkpoint-*/trainer_state.json")
    steps = [state.parent.name.removeprefix("checkpoint-") for state in states if state.stat().st_size]
    last = max((int(step) for step in steps if step.isdigit()), default=None)
    if last is not None and args.resume_from_checkpoint is None:
        raise ValueError(
            f"{args.output_dir} holds checkpoints. Pass `--resume_from_checkpoint latest`, or another --output_dir."
        )
    return None if last is None else str(Path(args.output_dir, f"checkpoint-{last}"))


def check_arguments(args: Any, data_args: DataTrainingArguments) -> None:
    """Refuses flags that would have no effect, or would fail only after the text is prepared."""
    if not (args.do_train or args.do_eval) or args.do_predict:
        raise ValueError("Pass --do_train, --do_eval or both. There is no --do_predict.")
    if args.eval_steps and args.eval_strategy != "steps":
        raise ValueError("--eval_steps needs `--eval_strategy steps`.")
    if data_args.streaming and data_args.line_by_line and args.world_size > 1 and not data_args.pad_to_max_length:
        raise ValueError("Processes can share a stream only if its batches have one shape. Add --pad_to_max_length.")
    if args.resume_from_checkpoint and not args.do_train:
        raise ValueError("--resume_from_checkpoint needs --do_train. To evaluate one, use --model_name_or_path.")
    if args.do_train and args.max_steps <= 0 and (data_args.streaming or args.num_train_epochs <= 0):
        raise ValueError("Pass a positive --max_steps or, unless you are --streaming, a positive --num_train_epochs.")


def check_resumed_optimizer(args: Any, adafactor: tuple[Any, dict[str, Any]] | None) -> None:
    """A checkpoint's optimizer settings replace those of the flags, so the two must agree."""
    if not (file := Path(args.resume_from_checkpoint, "optimizer.pt")).exists():
        return
    saved = torch.load(file, map_location="cpu", mmap=True, weights_only=True).get("param_groups", [{}])[0]
    asked = {"initial_lr": args.learning_rate}
    if adafactor:
        asked |= {name: value for name, value in adafactor[1].items() if name != "lr"}
    elif args.optim in TORCH_ADAMW:
        asked |= {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    if adafactor or args.optim in TORCH_ADAMW:
        asked["weight_decay"] = args.weight_decay
    if kept := {name: saved[name] for name, value in asked.items() if saved.get(name, value) != value}:
        raise ValueError(
            f"A resumed optimizer keeps its settings, here {kept}. Pass the run's own --optim, --learning_rate and so "
            "on, or start a new run from the checkpoint with --model_name_or_path."
        )


def parse_arguments() -> tuple[Any, ...]:
    """Reads the flags, or a JSON file of them, with defaults that suit Adafactor unless --optim names another."""
    classes: Any = (ModelArguments, DataTrainingArguments, TrainingArguments)
    parser = HfArgumentParser(classes)
    parser.set_defaults(optim="adafactor")
    is_file = len(sys.argv) == 2 and sys.argv[1].endswith(".json")
    given = json.loads(Path(sys.argv[1]).read_bytes()) if is_file else vars(parser.parse_args())
    defaults = {}
    if given.get("optim", "adafactor") == "adafactor":
        # Adafactor clips its own updates, so the gradients are left alone.
        rate = 0.001 if given.get("model_name_or_path") else 0.005
        defaults = {"optim": "adafactor", "learning_rate": rate, "max_grad_norm": 0.0}
    parser.set_defaults(**defaults)
    return parser.parse_dict({**defaults, **given}) if is_file else parser.parse_args_into_dataclasses()


def main() -> None:
    model_args, data_args, args = parse_arguments()
    check_arguments(args, data_args)
    if args.do_train:
        args.resume_from_checkpoint = find_checkpoint(args)
    optimizer = choose_optimizer(args)
    if args.resume_from_checkpoint:
        check_resumed_optimizer(args, optimizer)

    logger.handlers = [logging.StreamHandler()]
    if args.should_log:
        transformers.logging.set_verbosity_info()
    level = args.get_process_log_level()
    for set_level in (logger.setLevel, transformers.logging.set_verbosity, datasets.logging.set_verbosity):
        set_level(level)
    if args.fp16 or model_args.dtype == "float16":
        logger.warning("T5's activations tend to overflow in float16. Prefer --bf16.")

    set_seed(args.seed)
    hub_options = {name: getattr(model_args, name) for name in ("cache_dir", "token", "trust_remote_code")}
    hub_options["revision"] = model_args.model_revision
    tokenizer = AutoTokenizer.from_pretrained(
        model_args.tokenizer_name or model_args.model_name_or_path, **hub_options
    )
    config = load_config(model_args, tokenizer, hub_options)
    collator = SpanCorruptionCollator(
        tokenizer,
        max_length=data_args.max_seq_length,
        noise_density=data_args.mlm_probability,
        mean_noise_span_length=data_args.mean_noise_span_length,
        random_roll=data_args.line_by_line,
        pad_to_max_length=data_args.pad_to_max_length,
        decoder_start_token_id=config.decoder_start_token_id,
        rank=args.process_index,
    )

    with args.main_process_first(desc="preparing the text"):
        texts = load_texts(data_args, model_args)
        train_dataset = make_dataset(texts, "train", collator, data_args, args) if args.do_train else None
        eval_dataset = make_dataset(texts, "validation", collator, data_args, args) if args.do_eval else None

    # The model's initial weights should not depend on whether the text was cached.
    set_seed(args.seed)
    model = load_model(model_args, config, len(tokenizer), hub_options)
    if args.do_train and model.dtype != torch.float32:
        logger.warning(f"Small updates are rounded away in {model.dtype} weights. Prefer --dtype float32 with --bf16.")
    trainer = Trainer(
        model,
        args,
        data_collator=collator,
        train_dataset=train_dataset,
        eval_dataset=eval_dataset,
        processing_class=tokenizer,
        compute_loss_func=partial(compute_loss, smoothing=args.label_smoothing_factor),
        compute_metrics=compute_metrics,
        preprocess_logits_for_metrics=score_rows,
        optimizer_cls_and_kwargs=optimizer,
    )

    if train_dataset is not None:
        logger.info(f"Optimizer {args.optim.value}, rate {args.learning_rate}, max_grad_norm {args.max_grad_norm}")
        metrics = trainer.train(resume_from_checkpoint=args.resume_from_checkpoint).metrics
        if trainer.state.global_step < trainer.state.max_steps:
            # As after a SIGTERM under --enable_jit_checkpoint. This model must not be published as the final one.
            sys.exit(f"Stopped at step {trainer.state.global_step}. Go on with `--resume_from_checkpoint latest`.")
        if not data_args.streaming:
            metrics["train_samples"] = len(train_dataset)
        trainer.save_model()
        trainer.save_state()
        trainer.log_metrics("train", metrics)
        trainer.save_metrics("train", metrics)

    if eval_dataset is not None:
        metrics = trainer.evaluate()
        metrics.update(eval_samples=len(eval_dataset), perplexity=float(np.exp(metrics["eval_loss"])))
        trainer.log_metrics("eval", metrics)
        trainer.save_metrics("eval", metrics)

    # The Hub refuses a card that gives a local folder as the base model or the dataset.
    card = {"finetuned_from": model_args.model_name_or_path, "dataset_tags": data_args.dataset_name}
    card = {key: name for key, name in card.items() if name and not Path(name).exists()}
    if "dataset_tags" in card:
        card.update(dataset=data_args.dataset_name, dataset_args=data_args.dataset_config_name)
    if args.push_to_hub:
        trainer.push_to_hub(**card)
    else:
        trainer.create_model_card(**card)


def _mp_fn(index: int) -> None:
    """The entry point that xla_spawn.py looks for."""
    main()


if __name__ == "__main__":
    main()
