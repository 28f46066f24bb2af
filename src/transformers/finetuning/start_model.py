"""The model that each training starts from, and its tokenizer."""

import re
from collections.abc import Collection
from copy import deepcopy
from dataclasses import replace
from typing import Any

from torch import nn

from ..configuration_utils import PreTrainedConfig
from ..pretraining.console import warn
from ..pretraining.families import ENCODER, family_of_config
from ..pretraining.model.build import ModelBuilder
from ..pretraining.model.carried_code import code_of
from ..pretraining.model.config import check_config
from ..pretraining.model.saved import SavedModel
from ..pretraining.model.token_ids import fit_to_tokenizer
from ..pretraining.objectives.languages import has_codes, set_language
from ..pretraining.settings.flags import Flags
from ..utils import logging
from .tasks.base import Task


# The layers that the library's classifiers have beyond a language model's.
_HEAD = re.compile(r"(^|\.)(pooler|(pre_)?classifier|score)(\.|$)")


def _builder(saved: SavedModel, flags: Flags) -> ModelBuilder:
    own: Flags = {"model_name_or_path": saved.source, "config_overrides": flags.get("config_overrides")}
    return replace(builder := saved.builder, args=replace(builder.args, **own, config_name=None, model_type=None))


def load_config(saved: SavedModel, flags: Flags) -> PreTrainedConfig:
    builder = _builder(saved, flags)
    check_config(config := builder.config("t5"))
    # This reads the class's file, which may be edited while it trains.
    if builder.own_class and (obstacle := code_of(builder.own_class, type(config)).obstacle):  # type: ignore[arg-type]
        warn(f"The model's code is not saved with it: {obstacle}. The Auto classes will not load it.")
    return config


def source_language(saved: SavedModel) -> str | None:
    """The one that is given, or else the only one that the model was pretrained on."""
    codes = saved.flags.get("src_lang")
    return (codes[0] if len(codes) == 1 else None) if isinstance(codes, list) else codes


def load_tokenizer(saved: SavedModel, flags: Flags, config: PreTrainedConfig) -> Any:
    tokenizer: Any = saved.tokenizer()
    if tokenizer.pad_token_id is None and not config.is_encoder_decoder:
        tokenizer.pad_token = tokenizer.eos_token
    writes = family_of_config(config).architecture is not ENCODER
    if tokenizer.pad_token_id is None or (writes and tokenizer.eos_token_id is None):
        raise ValueError(f"The tokenizer of {saved.source} lacks an `eos_token` or a `pad_token`. Save it with both.")
    tokenizer.padding_side = "right"
    source = source_language(saved)
    if not has_codes(tokenizer):
        if named := flags.keys() & {"src_lang", "tgt_lang"}:
            raise ValueError(f"--{named.pop()} is for a tokenizer that has language codes. Drop it.")
        return tokenizer
    if not source:
        raise ValueError(f"This tokenizer marks each text's language. Name it in --src_lang, as {tokenizer.src_lang}.")
    for name, code in (("src_lang", source), ("tgt_lang", saved.flags.get("tgt_lang", source))):
        if code not in {*getattr(tokenizer, "lang_code_to_id", ()), *tokenizer.get_vocab()}:
            raise ValueError(
                f"--{name} {code} is none of the tokenizer's codes, which look like {tokenizer.src_lang}."
            )
        set_language(tokenizer, name, code)
    return tokenizer


def _start_head(model: Any, new: Collection[str]) -> None:
    """
    The library draws a `new` pooler and classifier so small that a narrow model underfits a short training. Here the
    first passes its input on, and the second keeps its size.
    """
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and f"{name}.weight" in new and _HEAD.search(name):
            if layer.out_features == layer.in_features:
                nn.init.eye_(layer.weight)
            else:
                nn.init.normal_(layer.weight, std=layer.in_features**-0.5)


def _pretrained_classifier(builder: ModelBuilder, config: PreTrainedConfig, source: str) -> Any:
    """That its head is new, or has other classes than a saved one, needs no report. Of the rest, the user is told."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        model, new = builder.pretrained(config, source, ignore_mismatched_sizes=True)
    finally:
        logging.set_verbosity(verbosity)
    if others := sorted(name for name in new if not _HEAD.search(name)):
        warn(f"These weights are not in the pretrained model, and start anew: {', '.join(others)}")
    _start_head(model, new)
    return model


def new_model(saved: SavedModel, task: Task) -> Any:
    """It is loaded anew each time: in a copy, the hooks of a class of one's own would still belong to the original."""
    builder, config = replace(_builder(saved, task.flags), classifies=task.classifies), deepcopy(task.config)
    config.update(task.model_settings())
    if task.flags.get("untrained"):
        model = builder.rebuild(config, saved.source)
        if initialize := family_of_config(config).initialize:
            initialize(model)
        _start_head(model, model.state_dict() if task.classifies else ())
    elif task.classifies:
        model = _pretrained_classifier(builder, config, saved.source)
    else:
        model = builder.build(config, task.tokenizer)
    fit_to_tokenizer(model, task.tokenizer)
    task.fit(model)
    return model
