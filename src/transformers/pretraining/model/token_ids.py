"""Makes a model's vocabulary and special ids agree with its tokenizer and its objective."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ...configuration_utils import PreTrainedConfig
from ...tokenization_utils_base import PreTrainedTokenizerBase
from ..families import ENCODER_DECODER, family_of_config
from .config import all_configs
from .positions import skipped_positions


# Of models for translation, whose two sides share one tokenizer here.
_OTHER_VOCABULARIES = ("decoder_vocab_size", "src_vocab_size", "tgt_vocab_size")
# The ends of the names of settings that hold ids.
_ID_SETTINGS = ("_token_id", "suppress_tokens", "bad_words_ids")


def vocabulary_size(config: PreTrainedConfig) -> int:
    """That of the decoder, where it has a config of its own."""
    decoder = getattr(config, "decoder" if config.is_encoder_decoder else "text_config", None)
    return (decoder if isinstance(decoder, PreTrainedConfig) else config).vocab_size


def _single_stack_ids(config: PreTrainedConfig, tokenizer: Any) -> dict[str, int | None]:
    ids = {role: getattr(tokenizer, f"{role}_token_id") for role in ("pad", "bos", "eos", "cls", "sep")}
    ids |= {role: ids[other] for role, other in (("cls", "bos"), ("sep", "eos")) if ids[role] is None}
    # The embedding of the padding's id learns nothing.
    ids["pad"] = None if ids["pad"] == ids["eos"] else ids["pad"]
    return {f"{role}_token_id": each for role, each in ids.items() if hasattr(config, f"{role}_token_id")}


def _special_ids(config: PreTrainedConfig, tokenizer: Any) -> dict[str, int | None]:
    if family_of_config(config).architecture is not ENCODER_DECODER:
        return _single_stack_ids(config, tokenizer)
    start, eos = family_of_config(config).start, tokenizer.eos_token_id
    ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": eos}
    if start != "pad" or tokenizer.bos_token_id is not None:
        ids["bos_token_id"] = eos if start == "bos" and tokenizer.bos_token_id is None else tokenizer.bos_token_id
    if getattr(config, "forced_eos_token_id", None) is not None:
        ids["forced_eos_token_id"] = eos
    return ids | {"decoder_start_token_id": ids[f"{start}_token_id"]}


def configure_for(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> None:
    """Gives the config of a new model the tokenizer's size and special tokens."""
    values, skipped = {"vocab_size": len(tokenizer), **_special_ids(config, tokenizer)}, skipped_positions(config)
    for part in all_configs(config):
        part.update(values | {name: len(tokenizer) for name in vars(part).keys() & _OTHER_VOCABULARIES})

    if skipped:
        config.max_position_embeddings += skipped_positions(config) - skipped


def _is_made_for_another(config: PreTrainedConfig, tokenizer: Any) -> bool:
    pad, ends = (getattr(config, f"{role}_token_id", None) for role in ("pad", "eos"))
    has_its_end = tokenizer.eos_token_id in (ends if isinstance(ends, list) else [ends])
    if config.is_encoder_decoder:
        return pad != tokenizer.pad_token_id or not has_its_end
    # BERT's config names no EOS, and GPT-2's no padding.
    has_its_pad = None in (pad, tokenizer.pad_token_id) or pad == tokenizer.pad_token_id
    if skipped_positions(config) and not has_its_pad:
        raise ValueError(
            f"This model counts its positions from its padding's id, {pad}, and the tokenizer's is "
            f"{tokenizer.pad_token_id}. Use the model's own tokenizer, or build it with that `pad_token_id`."
        )
    return not (has_its_pad and (has_its_end or ends in (None, tokenizer.sep_token_id)))


def _configs_in(model: Any) -> list[Any]:
    """Each only once."""
    held = [getattr(module, "config", None) for module in model.modules()]
    configs = [*all_configs(model.config), *(each for each in held if isinstance(each, PreTrainedConfig))]
    return list({id(each): each for each in [*configs, getattr(model, "generation_config", None)] if each}.values())


def set_special_ids(model: Any, ids: Mapping[str, Any]) -> None:
    for part in _configs_in(model):
        for name, value in ids.items():
            setattr(part, name, value)
    for module in model.modules() if "pad_token_id" in ids else ():
        is_of_tokens = isinstance(module, nn.Embedding) and module.num_embeddings == vocabulary_size(model.config)
        if is_of_tokens and module.padding_idx is not None:
            module.padding_idx = ids["pad_token_id"]


def renumber_special_ids(model: Any, tokenizer: PreTrainedTokenizerBase, moved: Mapping[int, int]) -> None:
    """Gives the configs the ids of `tokenizer`, to which the old ones have `moved`. One that is gone is dropped."""

    def renumbered(value: Any) -> Any:
        if not isinstance(value, list):
            return moved.get(value)
        return [each for each in map(renumbered, value) if each is not None] or None

    is_another = _is_made_for_another(model.config, tokenizer)
    for part in _configs_in(model):
        for name in [name for name in vars(part) if name.endswith(_ID_SETTINGS)]:
            setattr(part, name, renumbered(getattr(part, name)))
    # The embeddings have to learn of the padding's new id in any case.
    padding = {"pad_token_id": getattr(model.config, "pad_token_id", None)}
    set_special_ids(model, _special_ids(model.config, tokenizer) if is_another else padding)


def resize_vocabulary(model: Any, size: int, mean_resizing: bool = False) -> None:
    """An untied BART or Switch has embeddings in each stack, which the library would replace with the shared ones."""
    shared = model.get_input_embeddings().weight
    tables = {name: each for name, each in model.named_modules() if isinstance(each, nn.Embedding)}
    own = {name: each for name, each in tables.items() if each.weight is not shared}
    model.resize_token_embeddings(size, mean_resizing=mean_resizing)
    for name, table in own.items():
        if model.get_submodule(name) is model.get_input_embeddings():
            model.set_submodule(name, model._get_resized_embeddings(table, size, mean_resizing=mean_resizing))
    for part in all_configs(model.config):
        part.vocab_size = size


def take_vocabulary(model: Any, folder: str) -> None:
    """Gives a model object the size and the special ids that its run has saved it with, before it gets those weights."""
    saved, own = PreTrainedConfig.get_config_dict(folder)[0], vars(model.config)
    ids = {name: value for name, value in saved.items() if name.endswith("_token_id") and own.get(name) != value}
    set_special_ids(model, ids)
    if saved.get("vocab_size") not in (None, own.get("vocab_size")):
        resize_vocabulary(model, saved["vocab_size"])


def fit_to_tokenizer(model: Any, tokenizer: PreTrainedTokenizerBase) -> None:
    """Gives the model a row for each token, and the tokenizer's special tokens if it was made for another's."""
    config = model.config
    if not (kind := family_of_config(config).architecture).fits(config):
        advice = " For a masked or a causal model, name its --objective." if kind is ENCODER_DECODER else ""
        raise ValueError(f"{type(model).__name__} is not {kind.name}, so it cannot be pretrained this way.{advice}")
    if len(tokenizer) > vocabulary_size(config):
        resize_vocabulary(model, len(tokenizer), mean_resizing=True)
    ids = _special_ids(config, tokenizer)
    if _is_made_for_another(config, tokenizer):
        set_special_ids(model, ids)
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = ids["decoder_start_token_id"]


def fit_generation(model: Any, labels: torch.Tensor) -> None:
    """Makes the model generate as it is trained on `labels`. mBART, for one, starts from their last token."""
    if (generation := getattr(model, "generation_config", None)) is None or not model.config.is_encoder_decoder:
        return
    shift = getattr(model, "prepare_decoder_input_ids_from_labels", None)
    generation.decoder_start_token_id = int(shift(labels)[0, 0]) if shift else model.config.decoder_start_token_id
    if generation.forced_bos_token_id not in (None, labels[0, 0]):
        generation.forced_bos_token_id = None
    if generation.forced_eos_token_id is not None:
        generation.forced_eos_token_id = model.config.eos_token_id
