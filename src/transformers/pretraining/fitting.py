"""Makes a model agree with its tokenizer and its objective, or says why it cannot be pretrained."""

from typing import Any

import torch
from torch import nn

from ..configuration_utils import PreTrainedConfig
from ..tokenization_utils_base import PreTrainedTokenizerBase
from .families import family_of, library_type
from .overrides import all_configs


# Of models for translation, whose two sides share one tokenizer here.
_OTHER_VOCABULARIES = ("decoder_vocab_size", "src_vocab_size", "tgt_vocab_size")


def vocabulary_size(config: PreTrainedConfig) -> int:
    """That of the decoder, where it has a config of its own."""
    decoder = getattr(config, "decoder", None)
    return (decoder if isinstance(decoder, PreTrainedConfig) else config).vocab_size


def _special_ids(config: PreTrainedConfig, tokenizer: Any) -> dict[str, int | None]:
    start, eos = family_of(library_type(type(config))).start, tokenizer.eos_token_id
    ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": eos}
    if start != "pad":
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
    if not config.is_encoder_decoder:
        raise ValueError(f"{type(model).__name__} is not an encoder-decoder, so it cannot be pretrained this way.")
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


def check_positions(config: PreTrainedConfig, longest: int) -> None:
    """A position beyond a learned table would fail as an index error, on a GPU with no message."""
    names = ("max_position_embeddings", "max_encoder_position_embeddings", "max_decoder_position_embeddings")
    for part in all_configs(config):
        for name in names:
            if (most := getattr(part, name, None)) and longest > most:
                raise ValueError(
                    f"The examples have up to {longest:,} tokens, and the model's {name} is {most:,}. Lower "
                    "--max_seq_length or, for a new model, raise that in --config_overrides."
                )


def try_out(model: Any, batch: dict[str, torch.Tensor]) -> None:
    """For a family that is not declared: it must predict each label of `batch` from its input and the labels before."""
    inputs, labels = (batch[name][:1].to(model.device) for name in ("input_ids", "labels"))
    place = (labels.shape[1] - 1) // 2
    changed = labels.clone()
    changed[0, place] = next(each for each in inputs[0].tolist()[1:] + [0, 1] if each != labels[0, place])
    was_training, fault = model.training, None
    try:
        with torch.no_grad():
            one, other = (model.eval()(input_ids=inputs, labels=each) for each in (labels, changed))
        moved = (one.logits - other.logits).abs().amax((0, 2))
        if not torch.isfinite(one.loss) or len(moved) != labels.shape[1]:
            fault = "it does not give a finite loss and a prediction for each label"
        elif not moved[place + 1 :].any():
            fault = "its decoder does not read the labels before the one that it predicts"
        elif moved[: place + 1].max() > 0.01 * moved[place + 1 :].max():
            fault = "its decoder sees the label that it is to predict"
    except Exception as error:
        fault = f"given `input_ids` and `labels`, it raises {error!r:.200}"
    finally:
        model.train(was_training)
    if fault:
        raise ValueError(
            f"{type(model).__name__} cannot be pretrained this way: {fault}. Choose another family, or mend that in a "
            "subclass and name it in --model_class."
        )
