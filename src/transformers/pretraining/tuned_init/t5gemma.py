"""
Tuned initial values for T5Gemma.

It has no position bias, so all tokens get one constant feature. Queries and keys that read it give rotary attention
a score that depends on the distance alone.
"""

from typing import Any

import torch

from ...models.t5gemma.modeling_t5gemma import T5GemmaModel, T5GemmaRMSNorm
from .parts import draw, head_sharpness, head_sides, projects_plainly


# In radians a token. Slower waves would add nearly the same to every score.
_SLOWEST = 0.015
# The score of the place that the sharpest heads look at. That of a distant one is near 0.
_ENCODER_PEAK, _DECODER_PEAK = 24.0, 4.0
# The standard deviation of cross-attention's scores for tokens that differ.
_MATCH = 3.5
# The shares of the width that name the token and that are constant. No layer writes to them at first.
_TOKEN, _CONSTANT = 1 / 4, 1 / 16
# The size of a layer's output. It is for two layers, and falls with the square root of their number.
_OUTPUT = 0.5


def has_t5gemma_layers(model: Any) -> bool:
    """Whether they are laid out as T5Gemma's are, which a class of one's own need not keep."""
    if not isinstance(body := getattr(model, "model", None), T5GemmaModel):
        return False
    attentions = [getattr(layer, "self_attn", None) for layer in (*body.encoder.layers, *body.decoder.layers)]
    attentions += [getattr(layer, "cross_attn", None) for layer in body.decoder.layers]
    return all(projects_plainly(each, "q", "k") for each in attentions)


def _look_near(attention: Any, waves: torch.Tensor, constant: slice, is_decoder: bool) -> None:
    """A query is the key turned to the neighbour's place. The decoder's is not turned."""
    queries, keys = (each.weight[:, constant] for each in (attention.q_proj, attention.k_proj))
    heads, is_used = len(queries) // attention.head_dim, waves > _SLOWEST
    gain = ((_DECODER_PEAK if is_decoder else _ENCODER_PEAK) / (is_used.sum() * attention.scaling)) ** 0.5
    used = is_used * gain / keys.shape[1]
    angles = (head_sides(heads) * (not is_decoder))[:, None] * waves
    turned = torch.cat([used * angles.cos(), used * angles.sin()], 1) * head_sharpness(heads, is_decoder)[:, None]
    queries.copy_(turned.reshape(-1, 1))
    keys.copy_(torch.cat([used, 0 * used]).repeat(len(keys) // attention.head_dim)[:, None])


def tune_t5gemma(model: Any, generator: torch.Generator) -> None:
    encoder, decoder = stacks = model.model.encoder, model.model.decoder
    vocabulary, widths = zip(*(stack.embed_tokens.weight.shape for stack in stacks))
    token = slice(0, max(int(_TOKEN * min(widths)), 1))
    constant = slice(token.stop, token.stop + max(int(_CONSTANT * min(widths)), 1))
    table = torch.randn(max(vocabulary), max(widths), generator=generator)
    table[:, constant] = 1
    for stack, rows, width in zip(stacks, vocabulary, widths):
        # A stack multiplies its embeddings by the root of its width.
        stack.embed_tokens.weight.copy_(table[:rows, :width] * width**-0.5)
        for name, norm in stack.layers.named_modules():
            if ".post_" in name and isinstance(norm, T5GemmaRMSNorm):
                # A norm stores its weight less 1.
                norm.weight.fill_(_OUTPUT * (2 / max(len(stack.layers), 2)) ** 0.5 - 1)[: constant.stop] = -1
        for layer in stack.layers:
            _look_near(layer.self_attn, stack.rotary_emb.inv_freq.cpu(), constant, stack is decoder)

    # Queries are keys, and read only the token, so a token attends to its copies in the input.
    for layer in decoder.layers:
        attention = layer.cross_attn
        queries, keys = (each.weight.zero_()[:, token] for each in (attention.q_proj, attention.k_proj))
        keys.copy_(draw(keys, (_MATCH * attention.head_dim**-0.5 / attention.scaling) ** 0.5, generator))
        by_head = keys.unflatten(0, (-1, attention.head_dim))
        queries.copy_(by_head.repeat_interleave(attention.num_key_value_groups, 0).flatten(0, 1))

    if model.get_output_embeddings().weight is decoder.embed_tokens.weight:
        # A tied head would begin by predicting the token that it was given, which is nearly never right.
        decoder.norm.weight[1::2] = -2
