"""Tuned initial values for T5 and the models that have its blocks."""

from typing import Any

import torch
from torch import nn

from ...models.t5.modeling_t5 import T5Attention
from .parts import draw, head_sharpness, head_sides


# How fast the sharpest heads' attention falls with the logarithm of the distance.
_ENCODER_SLOPE, _DECODER_SLOPE = 2.0, 1.0
# In slopes, how much less an encoder's head attends to the token itself and to the side that is not its own.
_OTHER_SIDE = 2.0
# The standard deviation of cross-attention's scores for tokens that differ.
_MATCH = 3.5
# The share of the width that no layer writes to at first, so that it says which token a position holds at any depth.
_RESERVED = 0.25
# As multiples of T5's own. The outputs' are for two blocks, and fall with the square root of their number.
_QUERY, _ATTENTION_OUTPUT, _FEED_FORWARD_OUTPUT = 0.3, 1.5, 0.75


def _attentions(module: nn.Module) -> list[Any]:
    return [each for each in module.modules() if hasattr(each, "has_relative_attention_bias")]


def has_t5_blocks(model: Any) -> bool:
    """Whether the attention in both stacks is laid out as T5's is, which a class of one's own need not keep."""
    try:
        attentions = [_attentions(block)[0] for block in (*model.encoder.block, *model.decoder.block)]
        attentions += [block.layer[1].EncDecAttention for block in model.decoder.block]
        shape = (model.config.num_heads * model.config.d_kv, model.config.d_model)
        return all(each.q.weight.shape == each.k.weight.shape == each.o.weight.T.shape == shape for each in attentions)
    except (AttributeError, IndexError):
        return False


def _near(attention: Any, is_decoder: bool) -> torch.Tensor:
    """A bias for each bucket and head."""
    buckets, heads = attention.relative_attention_bias.weight.shape
    reach = attention.relative_attention_max_distance
    offsets = torch.arange(-reach, 1 if is_decoder else reach + 1)
    in_bucket = T5Attention._relative_position_bucket(offsets, not is_decoder, buckets, reach)
    distances = torch.ones(buckets).scatter_reduce(0, in_bucket, offsets.abs().float(), "amin", include_self=False)
    costs = distances.clamp(min=1).log()[:, None].repeat(1, heads)
    if is_decoder:
        slopes = _DECODER_SLOPE * 0.25 ** (torch.arange(heads) / heads)
    else:
        sides = torch.zeros(buckets).scatter(0, in_bucket, offsets.sign().float())
        costs += _OTHER_SIDE * (sides[:, None] != head_sides(heads))
        slopes = _ENCODER_SLOPE * head_sharpness(heads, is_decoder)
    return slopes * (costs.mean(0) - costs)


def tune_t5(model: Any, generator: torch.Generator) -> None:
    config = model.config
    factor, reserved = config.initializer_factor, int(_RESERVED * config.d_model)
    for stack in (model.encoder, model.decoder):
        depth = (2 / max(len(stack.block), 2)) ** 0.5
        for name, layer in stack.block.named_modules():
            gain = {"o": _ATTENTION_OUTPUT, "wo": _FEED_FORWARD_OUTPUT}.get(name.rpartition(".")[2])
            if gain and isinstance(layer, nn.Linear) and layer.out_features == config.d_model:
                layer.weight.copy_(draw(layer.weight, factor * depth * gain / (1 - _RESERVED) ** 0.5, generator))
                layer.weight[:reserved] = 0
        near = int(head_sharpness(config.num_heads, stack is model.decoder).count_nonzero())
        for block in stack.block:
            attention = _attentions(block)[0]
            queries = attention.q.weight.copy_(draw(attention.q.weight, factor * config.d_kv**-0.5, generator))
            queries[: near * config.d_kv] *= _QUERY
            if attention.has_relative_attention_bias:
                bias = attention.relative_attention_bias.weight
                bias.copy_(torch.randn(bias.shape, generator=generator) * factor * config.d_model**-0.5)
                bias[:, :near] = _near(attention, stack is model.decoder)[:, :near]

    # In half of the heads, queries are keys and read only what is reserved, so a token attends to its copies in the
    # input. The others are as T5's own, and take in all of it, as a classifier must.
    matching = (config.num_heads + 1) // 2 * config.d_kv
    for block in model.decoder.block:
        attention = block.layer[1].EncDecAttention
        queries, keys = attention.q.weight, attention.k.weight
        queries.copy_(draw(queries, factor * config.d_kv**-0.5, generator))
        read = keys.copy_(draw(keys, factor, generator))[:matching].zero_()[:, : max(reserved, 1)]
        read.copy_(draw(read, factor, generator))
        queries[:matching] = keys[:matching] * (_MATCH * config.d_kv**-0.5)

    if model.get_output_embeddings().weight is model.get_input_embeddings().weight:
        # A tied head would begin by predicting the token that it was given, which is nearly never right.
        norm = model.decoder.final_layer_norm.weight
        norm[1::2] = -norm[1::2].abs()
