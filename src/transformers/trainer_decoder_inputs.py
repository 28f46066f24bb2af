"""Keeps the decoder's inputs when Trainer takes the labels out of a batch to smooth them."""

from typing import Any

from .trainer_utils import unwrap_peft_model


def with_decoder_inputs(model: Any, inputs: Any, labels: Any) -> Any:
    """`inputs`, with what an encoder-decoder `model` would have made of the `labels` to feed its decoder."""
    model = unwrap_peft_model(model)
    if not getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return inputs
    if any(inputs.get(name) is not None for name in ("decoder_input_ids", "decoder_inputs_embeds")):
        return inputs
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return {**inputs, "decoder_input_ids": model.prepare_decoder_input_ids_from_labels(labels=labels)}
    # Other models that generate shift the labels only in `forward`. Their own loss is then not used.
    return {**inputs, "labels": labels} if hasattr(model, "generate") else inputs
