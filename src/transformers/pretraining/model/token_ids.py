"""Makes a model's vocabulary and special ids agree with its tokenizer and its objective."""

from typing import Any

import torch
from torch import nn

from ...configuration_utils import PreTrainedConfig
from ...tokenization_utils_base import PreTrainedTokenizerBase
from ..families import family_of_config
from .config import all_configs


# Of models for translation, whose two sides share one tokenizer here.
_OTHER_VOCABULARIES = ("decoder_vocab_size", "src_vocab_size", "tgt_vocab_size")


def vocabulary_size(config: PreTrainedConfig) -> int:
    """That of the decoder, where it has a config of its own."""
    decoder = getattr(config, "decoder", None)
    return (decoder if isinstance(decoder, PreTrainedConfig) else config).vocab_size


def _special_ids(config: PreTrainedConfig, tokenizer: Any) -> dict[str, int | None]:
    start, eos = family_of_config(config).start, tokenizer.eos_token_id
    ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": eos}
    if start != "pad" or tokenizer.bos_token_id is not None:
        ids["bos_token_id"] = eos if start == "bos" and tokenizer.bos_token_id is None else tokenizer.bos_token_id
    if getattr(config, "forced_eos_token_id", None) is not None:
        ids["forced_eos_token_id"] = eos
    return ids | {"decoder_start_token_id": ids[f"{start}_token_id"]}


def configure_for(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> None:
    """Gives the config of a new model the tokenizer's size and special tokens."""
    values = {"vocab_size": len(tokenizer), **_special_ids(config, tokenizer)}
    for part in all_configs(config):
        part.update(values | {name: len(tokenizer) for name in vars(part).keys() & _OTHER_VOCABULARIES})


def fit_to_tokenizer(model: Any, tokenizer: PreTrainedTokenizerBase) -> None:
    """Gives the model a row for each token, and the tokenizer's special tokens if it was made for another's."""
    config = model.config
    if config.is_encoder_decoder != (kind := family_of_config(config).architecture).is_encoder_decoder:
        raise ValueError(f"{type(model).__name__} is not {kind.name}, so it cannot be pretrained this way.")
    configs = all_configs(config)
    if len(tokenizer) > vocabulary_size(config):
        model.resize_token_embeddings(len(tokenizer))
        for part in configs:
            part.vocab_size = len(tokenizer)

    ids, ends = _special_ids(config, tokenizer), getattr(config, "eos_token_id", None)
    if getattr(config, "pad_token_id", None) != ids["pad_token_id"] or ids["eos_token_id"] not in (
        ends if isinstance(ends, list) else [ends]
    ):
        for module in model.modules():
            configs += [module.config] if isinstance(getattr(module, "config", None), PreTrainedConfig) else []
            is_of_tokens = isinstance(module, nn.Embedding) and module.num_embeddings >= len(tokenizer)
            if is_of_tokens and module.padding_idx is not None:
                module.padding_idx = ids["pad_token_id"]
        for part in filter(None, [*configs, getattr(model, "generation_config", None)]):
            for name, value in ids.items():
                setattr(part, name, value)
    if getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = ids["decoder_start_token_id"]


def fit_generation(model: Any, labels: torch.Tensor) -> None:
    """Makes the model generate as it is trained on `labels`. mBART, for one, starts from their last token."""
    if (generation := getattr(model, "generation_config", None)) is None:
        return
    shift = getattr(model, "prepare_decoder_input_ids_from_labels", None)
    generation.decoder_start_token_id = int(shift(labels)[0, 0]) if shift else model.config.decoder_start_token_id
    if generation.forced_bos_token_id not in (None, labels[0, 0]):
        generation.forced_bos_token_id = None
    if generation.forced_eos_token_id is not None:
        generation.forced_eos_token_id = model.config.eos_token_id
