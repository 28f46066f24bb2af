"""The model that each training starts from, and its tokenizer."""

from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch

from ..configuration_utils import PreTrainedConfig
from ..generation import GenerationConfig
from ..pretraining.console import warn
from ..pretraining.families import family_of_config
from ..pretraining.model.build import ModelBuilder
from ..pretraining.model.carried_code import code_of
from ..pretraining.model.config import check_config
from ..pretraining.model.saved import SavedModel
from ..pretraining.model.token_ids import fit_generation, fit_to_tokenizer
from ..pretraining.settings.flags import Flags
from .task import Task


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


def load_tokenizer(saved: SavedModel, flags: Flags) -> Any:
    tokenizer: Any = saved.tokenizer()
    if tokenizer.pad_token_id is None or tokenizer.eos_token_id is None:
        raise ValueError(f"The tokenizer of {saved.source} lacks an `eos_token` or a `pad_token`. Save it with both.")
    tokenizer.padding_side = "right"
    source = saved.flags.get("src_lang")
    if not hasattr(type(tokenizer), "src_lang"):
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
        setattr(tokenizer, name, code)
        tokenizer.init_kwargs[name] = code
    return tokenizer


def new_model(saved: SavedModel, flags: Flags, config: PreTrainedConfig, task: Task) -> Any:
    """It is loaded anew each time: in a copy, the hooks of a class of one's own would still belong to the original."""
    builder = _builder(saved, flags)
    if flags.get("untrained"):
        model = builder.rebuild(deepcopy(config), saved.source)
        if initialize := family_of_config(config).initialize:
            initialize(model)
    else:
        model = builder.build(deepcopy(config), task.tokenizer)
    fit_to_tokenizer(model, task.tokenizer)
    # Settings from another task, such as a least length or a ban on repeats, would keep it from writing the targets.
    model.generation_config = GenerationConfig(
        max_length=task.answer_limit + 1,
        num_beams=flags.get("generation_num_beams", 1),
        use_cache=True,
        bos_token_id=task.tokenizer.bos_token_id,
        pad_token_id=task.tokenizer.pad_token_id,
        eos_token_id=task.tokenizer.eos_token_id,
    )
    fit_generation(model, torch.tensor([task.examples["train"][0]["labels"]]))
    return model
