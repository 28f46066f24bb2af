"""
Tuned initial values for BART and mBART, whose labels are mostly a copy of their input.

Three slices of the width are kept for the token, its position and, in the encoder, the token before it. The decoder
looks for the place that follows its own token, and hands the token there to the head.
"""

from typing import Any

import torch
from torch import nn

from ...models.bart.modeling_bart import BartModel
from ...models.mbart.modeling_mbart import MBartModel
from .parts import draw, head_sharpness, head_sides, look_near, position_waves, projects_plainly, waves_at


# The embeddings' size, times the square root of the width.
_EMBEDDING = 1.0
# The score of the place that the sharpest heads look at. That of a distant one is near 0.
_ENCODER_PEAK, _DECODER_PEAK = 16.0, 4.8
# The standard deviations of cross-attention's scores for tokens that differ, and for positions that do.
_TOKEN_MATCH, _POSITION_MATCH = 1.5, 1.0
# How much of what the decoder's layers attend to is copied, by all of them together.
_COPY = 1.0


def _slice_width(model: Any) -> int:
    config = model.config
    return config.d_model // max(4, config.encoder_attention_heads, config.decoder_attention_heads) // 2 * 2


def has_bart_layers(model: Any) -> bool:
    """Whether they are laid out as BART's are, which a class of one's own need not keep, and have room for the slices."""
    if not isinstance(body := getattr(model, "model", None), (BartModel, MBartModel)):
        return False
    layers = [*body.encoder.layers, *body.decoder.layers]
    attentions = [getattr(layer, "self_attn", None) for layer in layers]
    attentions += [getattr(layer, "encoder_attn", None) for layer in body.decoder.layers]
    has_positions = all(isinstance(stack.embed_positions, nn.Embedding) for stack in (body.encoder, body.decoder))
    is_plain = has_positions and all(projects_plainly(each, "q", "k", "v", "out") for each in attentions)
    return is_plain and len(body.encoder.layers) > 0 and len(body.decoder.layers) > 0 and _slice_width(model) > 0


def _look_near(attention: Any, waves: torch.Tensor, position: slice, is_decoder: bool) -> None:
    """The decoder's heads look at their own place."""
    heads = attention.num_heads
    peaks = (_DECODER_PEAK if is_decoder else _ENCODER_PEAK) * head_sharpness(heads, is_decoder)
    look_near(attention.q_proj, attention.k_proj, waves, position, peaks, head_sides(heads) * (not is_decoder))


def tune_bart(model: Any, generator: torch.Generator) -> None:
    encoder, decoder, size = model.model.encoder, model.model.decoder, _slice_width(model)
    token, position, previous = (slice(index * size, (index + 1) * size) for index in range(3))
    waves = position_waves(size)

    table = draw(encoder.embed_tokens.weight, _EMBEDDING, generator)
    table[:, position] = table[:, previous] = 0
    if encoder.embed_tokens.padding_idx is not None:
        table[encoder.embed_tokens.padding_idx] = 0
    for module in (model.model.shared, encoder.embed_tokens, decoder.embed_tokens, model.get_output_embeddings()):
        module.weight.copy_(table)

    for stack, kept in ((encoder, previous.stop), (decoder, position.stop)):
        positions = stack.embed_positions.weight.zero_()
        height = getattr(stack.embed_tokens, "embed_scale", 1.0) * _EMBEDDING * (2 / table.shape[1]) ** 0.5
        positions[:, position].copy_(height * waves_at(len(positions), waves))
        for name, module in stack.layers.named_modules():
            if name.endswith(("out_proj", "fc2")) and isinstance(module, nn.Linear):
                module.weight[:kept] = 0
        for layer in stack.layers:
            _look_near(layer.self_attn, waves, position, stack is decoder)

    # The first head looks left, and notes the token there.
    attention = encoder.layers[0].self_attn
    attention.v_proj.weight[:size].zero_()[:, token].copy_(torch.eye(size))
    attention.out_proj.weight[previous, :size].copy_(torch.eye(size))

    # With these signs in the last norm, the head does not predict the token that it was given.
    signs = -head_sides(table.shape[1])
    getattr(decoder, "layer_norm", decoder.layers[-1].final_layer_norm).weight.copy_(signs)
    for layer in decoder.layers:
        attention = layer.encoder_attn
        queries, keys = attention.q_proj.weight.zero_(), attention.k_proj.weight.zero_()
        for asked, offered, match in ((token, previous, _TOKEN_MATCH), (position, position, _POSITION_MATCH)):
            keys[:, offered].copy_(draw(keys[:, offered], match**0.5, generator))
            queries[:, asked] = keys[:, offered]
        values = draw(attention.v_proj.weight, (_COPY / len(decoder.layers)) ** 0.5, generator)
        values[:, position] = 0
        attention.v_proj.weight.copy_(values)
        attention.out_proj.weight.copy_(signs[:, None] * values.T)[token] = 0
