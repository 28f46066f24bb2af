#!/usr/bin/env python
"""
Pretrain a T5, mT5, umT5 or ByT5 with span corruption.

With no arguments, this trains a tokenizer and a tiny T5 on Python's language reference, offline, in under two minutes.
Commands written for `run_t5_mlm_flax.py` work too. The manual is docs/source/en/t5_pretraining.md.
"""

import argparse
import json
import logging
import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import broadcast_object_list

from transformers import (
    AutoConfig,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    HfArgumentParser,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    T5Config,
    TrainingArguments,
    is_torch_xla_available,
    set_seed,
)


try:
    from transformers import (
        CorpusArguments,
        DataCollatorForT5MLM,
        NonFiniteLossCallback,
        T5MLMTrainer,
        compute_input_and_target_lengths,
        load_text_corpus,
        measure_tokenizer_fit,
        pack_corpus,
        token_byte_lengths,
        train_t5_tokenizer,
    )
    from transformers.pretraining.objectives.blanks import fill_blanks
    from transformers.pretraining.plot import plot_loss
    from transformers.trainer_run_folder import RunFolder
except ImportError as error:
    sys.exit(
        f"{error}\nThe installed transformers lacks the T5 pretraining code; an upgrade may have replaced it. "
        "Run `pip install -e .` in the checkout that this script came from."
    )

logger = logging.getLogger("run_t5_mlm")

MODEL_TYPES = ("t5", "mt5", "umt5")
TINY_MODEL = {"vocab_size": 1500, "d_model": 128, "d_kv": 32, "d_ff": 512, "num_layers": 2, "num_heads": 4}
# Config values that are worked out from another, and so must follow it when it is overridden.
DERIVED = {
    "num_layers": ["num_decoder_layers"],
    "feed_forward_proj": ["dense_act_fn", "is_gated_act"],
    "tie_word_embeddings": ["scale_decoder_outputs"],
}

# Defaults that differ from Trainer's. A flag always wins over them.
FLAX_RECIPE = {"optim": "adafactor", "optim_args": "scale_parameter=True", "max_grad_norm": 0.0}
# These rates are relative to each tensor's size. docs/source/en/t5_speed.md compares the recipes.
RECIPES: dict[str, dict[str, Any]] = {
    "muon": {"learning_rate": 0.04, "weight_decay": 0.01},
    "adamw_rms": {"learning_rate": 0.02},
    "adafactor": {"learning_rate": 0.02, "max_grad_norm": 0.0},
}
CONTINUED_RATE = 0.001
DEMONSTRATION = {"max_steps": 1000, "per_device_train_batch_size": 16, "per_device_eval_batch_size": 64}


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
    tokenizer_name: str | None = field(
        default=None, metadata={"help": "By default the pretrained model's, or a new one of the config's vocab_size."}
    )
    cache_dir: str | None = field(default=None, metadata={"help": "Where to keep downloads and prepared text."})
    token: str | None = field(default=None, metadata={"help": "A Hub token, for private models and datasets."})


@dataclass
class PretrainingArguments:
    max_seq_length: int = field(
        default=512, metadata={"help": "Input tokens per example, after corruption. The tiny T5's default is 64."}
    )
    mlm_probability: float = field(default=0.15, metadata={"help": "The share of tokens to mask."})
    mean_noise_span_length: float = field(default=3.0, metadata={"help": "The mean length of a masked span."})
    adafactor: bool = field(default=False, metadata={"help": "Use the Flax script's optimizer: scaled Adafactor."})
    z_loss: float = field(default=0.0, metadata={"help": "The weight of T5's z-loss. T5 itself used 1e-4."})
    fast_training: bool = field(
        default=True, metadata={"help": "Use the fast training step. On a GPU it compiles, and is off unless given."}
    )
    overwrite_output_dir: bool = field(
        default=False, metadata={"help": "Replace an earlier run in --output_dir, and delete its checkpoints."}
    )


def read_flags(parser: HfArgumentParser) -> dict[str, Any]:
    """The flags that the user gave, on the command line or in a JSON file, without any defaults."""
    if len(sys.argv) == 2 and sys.argv[1].endswith(".json"):
        return json.loads(Path(sys.argv[1]).read_text("utf-8"))
    parser.add_argument("--evaluation_strategy", choices=["no", "steps", "epoch"], help="Same as --eval_strategy.")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="The precision to compute in.")
    unset = argparse.Namespace(**dict.fromkeys(vars(parser.parse_args()), argparse.SUPPRESS))
    return {name: value for name, value in vars(parser.parse_args(None, unset)).items() if value != argparse.SUPPRESS}


def recipe(flags: dict[str, Any]) -> dict[str, Any]:
    """The optimizer and its settings. Pretrained weights go on with Adafactor, which T5's own were trained with."""
    is_continued = bool(flags.get("model_name_or_path"))
    optim = flags.get("optim") or ("adafactor" if is_continued else "muon")
    optim_args = (flags.get("optim_args") or "").replace(" ", "")
    if optim in ("muon", "adafactor") and "scale_parameter=" not in optim_args:
        optim_args = f"scale_parameter=True,{optim_args}".rstrip(",")
    chosen = {"optim": optim, "optim_args": optim_args or None}
    if optim not in RECIPES or re.search(r"scale_parameter=(f|n|0|off)", optim_args, re.IGNORECASE):
        return chosen
    return {
        **chosen,
        **RECIPES[optim],
        "warmup_steps": 0.05,
        **({"learning_rate": CONTINUED_RATE} if is_continued else {}),
    }


def with_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """Translates the Flax script's flags, and fills in the recipe."""
    flags = dict(given)
    if "evaluation_strategy" in flags:
        flags["eval_strategy"] = flags.pop("evaluation_strategy")
    if dtype := flags.pop("dtype", None):
        flags = {"bf16": dtype == "bfloat16", "fp16": dtype == "float16", **flags}

    # The filter would hide a NaN loss, and waits for the GPU at every step.
    defaults: dict[str, Any] = {"output_dir": "t5-mlm", "do_eval": True, "logging_nan_inf_filter": False}
    if flags.get("adafactor"):
        if "optim" in flags or "optim_args" in flags:
            raise ValueError(
                "--adafactor chooses the optimizer and its arguments. Drop it, or --optim and --optim_args."
            )
        if flags.pop("weight_decay", 0):
            logger.warning("As in the Flax script, --adafactor applies no --weight_decay. `--optim adafactor` does.")
        defaults |= FLAX_RECIPE
    else:
        defaults |= recipe(flags)
        flags.pop("optim_args", None)
    if not any(flags.get(name) for name in ("model_name_or_path", "config_name", "model_type")):
        defaults["max_seq_length"] = 64
    if not any(flags.get(name) for name in ("dataset_name", "train_file", "num_train_epochs")):
        defaults |= {**DEMONSTRATION, "logging_steps": 100}
    if "eval_steps" in flags:
        defaults["eval_strategy"] = "steps"
    # Asking only for a pretrained model's evaluation is the one way to get no training without saying so.
    defaults["do_train"] = not (flags.get("model_name_or_path") and (flags.get("do_eval") or flags.get("do_predict")))
    has_accelerator = torch.accelerator.is_available() or is_torch_xla_available()
    # Without this, accelerate would let each of torchrun's processes train alone, all into the same folder.
    defaults["use_cpu"] = "LOCAL_RANK" in os.environ and not has_accelerator
    defaults["fast_training"] = bool(flags.get("use_cpu")) or not has_accelerator
    defaults["dataloader_pin_memory"] = has_cuda = torch.cuda.is_available() and not flags.get("use_cpu")
    if has_cuda and not flags.get("fp16"):
        defaults["bf16"] = torch.cuda.is_bf16_supported(including_emulation=False)
    if (resumed := flags.get("resume_from_checkpoint")) and os.path.isdir(resumed):
        defaults["output_dir"] = str(Path(resumed).parent) if Path(resumed).name.startswith("checkpoint-") else resumed
    return defaults | flags


def load_config(args: ModelArguments) -> PreTrainedConfig:
    source = args.config_name or args.model_name_or_path
    if source:
        config = AutoConfig.from_pretrained(source, cache_dir=args.cache_dir, token=args.token)
        if args.model_type not in (None, config.model_type):
            logger.warning(f"--model_type {args.model_type} is not used: {source} is of type {config.model_type}.")
    elif args.model_type in MODEL_TYPES:
        config = AutoConfig.for_model(args.model_type)
    elif args.model_type:
        raise ValueError(f"--model_type must be one of {', '.join(MODEL_TYPES)}, not {args.model_type}.")
    else:
        logger.info("No model or config is named, so a tiny T5 is trained.")
        config = T5Config.from_dict({**TINY_MODEL, "dropout_rate": 0.0})
    if config.model_type not in MODEL_TYPES:
        raise ValueError(f"{source} is of type {config.model_type}. This script trains {', '.join(MODEL_TYPES)}.")
    if args.config_overrides:
        config.update_from_string(args.config_overrides)
        named = {change.partition("=")[0] for change in args.config_overrides.split(",")}
        stale = {name for origin in named for name in DERIVED.get(origin, ())} - named
        config = config.from_dict({name: value for name, value in config.to_dict().items() if name not in stale})
    return config


def load_model(args: ModelArguments, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> Any:
    if args.model_name_or_path:
        model = AutoModelForSeq2SeqLM.from_pretrained(
            args.model_name_or_path, config=config, dtype=torch.float32, cache_dir=args.cache_dir, token=args.token
        )
        if len(tokenizer) > config.vocab_size:
            model.resize_token_embeddings(len(tokenizer))
        return model
    config.vocab_size, config.eos_token_id = len(tokenizer), tokenizer.eos_token_id
    config.pad_token_id = config.decoder_start_token_id = tokenizer.pad_token_id
    return AutoModelForSeq2SeqLM.from_config(config, dtype=torch.float32)


def main() -> None:
    logging.basicConfig(format="%(message)s", stream=sys.stdout)
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    parser = HfArgumentParser([ModelArguments, CorpusArguments, PretrainingArguments, TrainingArguments])  # type: ignore[list-item]
    flags = read_flags(parser)
    model_args, data_args, run_args, args = parser.parse_dict(with_defaults(flags))
    if args.fp16:
        logger.warning("T5's activations overflow in fp16, and the loss turns to NaN. Use --bf16, or full precision.")
    if not args.do_train:
        logger.info("Only evaluating. Add --do_train to train as well.")
    elif data_args.streaming and args.max_steps <= 0:
        raise ValueError("A stream has no length, so --streaming needs --max_steps.")
    if run_args.z_loss and (args.label_smoothing_factor or not run_args.fast_training):
        raise ValueError("--z_loss is part of the fast step. Pass --fast_training, and no --label_smoothing_factor.")
    raw_length, label_length = compute_input_and_target_lengths(
        run_args.max_seq_length, run_args.mlm_probability, run_args.mean_noise_span_length
    )

    # All ranks take the first one's choice of folder, since that one changes the folder later.
    run = None
    if args.process_index == 0:
        overwrite = run_args.overwrite_output_dir or (not args.do_train and "output_dir" in flags)
        run = RunFolder.choose(args.output_dir, flags, args.resume_from_checkpoint, overwrite)
    [run] = broadcast_object_list([run])
    args.output_dir = str(run.path)

    config = load_config(model_args)
    with args.main_process_first(desc="preparing the corpus"):
        corpus = load_text_corpus(data_args, model_args.cache_dir, model_args.token)
        if source := model_args.tokenizer_name or model_args.model_name_or_path or run.checkpoint:
            tokenizer = AutoTokenizer.from_pretrained(source, cache_dir=model_args.cache_dir, token=model_args.token)
        else:
            logger.info(f"Training a tokenizer of {config.vocab_size:,} pieces on {corpus.name}.")
            tokenizer = train_t5_tokenizer(corpus.train, config.vocab_size)
        collator = DataCollatorForT5MLM(tokenizer, run_args.mlm_probability, run_args.mean_noise_span_length)
        collator.check_length(raw_length)
        vocab_size = config.vocab_size if model_args.model_name_or_path else None
        logger.info(measure_tokenizer_fit(tokenizer, corpus.train, vocab_size).summary())
        data = pack_corpus(corpus, tokenizer, raw_length, data_args, seed=args.data_seed or args.seed)
    logger.info(f"{data.summary()}\nEach becomes {run_args.max_seq_length} input and {label_length} label tokens.")
    if "dataloader_drop_last" not in flags:
        # As in the Flax script, an epoch has only full batches, if there is one.
        args.dataloader_drop_last = data_args.streaming or len(data.train) >= args.train_batch_size * args.world_size

    set_seed(args.seed)
    model = load_model(model_args, config, tokenizer)
    if run_args.fast_training:
        model.enable_fast_training(z_loss=run_args.z_loss, compile=args.device.type == "cuda")
    logger.info(f"The model has {model.num_parameters():,} parameters.")
    trainer = T5MLMTrainer(
        model=model,
        args=args,
        train_dataset=data.train if args.do_train else None,
        eval_dataset=data.validation,
        processing_class=tokenizer,
        data_collator=collator,
        callbacks=[NonFiniteLossCallback()],
        token_bytes=token_byte_lengths(tokenizer),
    )

    def report(split: str, metrics: dict[str, float]) -> None:
        trainer.log_metrics(split, metrics)
        trainer.save_metrics(split, metrics)

    if args.do_train:
        optimizer = f"--optim {args.optim.value}" + (f" --optim_args {args.optim_args}" if args.optim_args else "")
        logger.info(f"Training with {optimizer} --learning_rate {args.learning_rate}.")
        if args.should_save:
            run.claim()
        metrics = trainer.train(resume_from_checkpoint=run.checkpoint).metrics
        trainer.save_model()
        trainer.save_state()
        report("train", metrics if data_args.streaming else {**metrics, "train_samples": len(data.train)})
    if args.do_eval:
        report("eval", {**trainer.evaluate(), "eval_samples": len(data.validation)})
    if args.do_predict and data.test is not None:
        report("test", trainer.predict(data.test).metrics or {})
    elif args.do_predict:
        logger.warning(f"--do_predict has nothing to do, because {corpus.name} has no test split.")

    # A sharded model cannot generate on one rank alone.
    if args.process_index == 0 and not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled):
        examples = fill_blanks(model.eval(), collator, data.validation)
        logger.info("\n  ".join(["\nHeld-out text, with [the model's guess | the hidden text]:", *examples]))
    if args.do_train:
        if args.should_save:
            plot_loss(trainer.state, run.path / "loss.png")
        # The card would call any model that is not named after a folder a fine-tuned one.
        model.config.name_or_path = args.output_dir
        publish = trainer.push_to_hub if args.push_to_hub else trainer.create_model_card
        publish(
            finetuned_from=model_args.model_name_or_path, dataset=corpus.name, dataset_tags=[], tags="span-corruption"
        )
    logger.info(f"\nThe {'model, its tokenizer and the ' * args.do_train}results were saved in {run.path}")
    trainer.end()


if __name__ == "__main__":
    main()
