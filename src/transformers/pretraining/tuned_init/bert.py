"""
Tuned initial values for BERT, RoBERTa and BigBird. Their positions start as noise, so no head can look at a neighbour,
and for thousands of steps they learn only which tokens are common. Here a slice of the width holds the position as
waves, half of the heads look near, and what they see is passed on.
"""

from typing import Any

import torch
from torch import nn

from ...models.bert.modeling_bert import BertModel
from ...models.big_bird.modeling_big_bird import BigBirdModel
from ...models.roberta.modeling_roberta import RobertaModel
from .parts import draw, head_sharpness, head_sides, look_near, position_waves, waves_at


# The score of the place that the sharpest heads look at. That of a distant one is near 0.
_PEAK = 16.0
# The variance that the attention of all layers together adds to a token's. BERT's own leaves next to no gradient.
_PASSED_ON = 2.0


def _slice_width(model: Any) -> int:
    return model.config.hidden_size // max(4, model.config.num_attention_heads) // 2 * 2


def has_bert_layers(model: Any) -> bool:
    """Whether they are laid out as BERT's are, which a class of one's own need not keep, and have room for the slice."""
    if not isinstance(body := getattr(model, "base_model", None), (BertModel, RobertaModel, BigBirdModel)):
        return False
    kinds = {name.split(".", 3)[-1]: type(each) for name, each in body.named_modules()}
    names = ("self.query", "self.key", "self.value", "output.dense")
    is_plain = all(kinds.get(f"attention.{name}") is nn.Linear for name in names)
    return is_plain and kinds.get("position_embeddings") is nn.Embedding and _slice_width(model) > 0


def tune_bert(model: Any, generator: torch.Generator) -> None:
    body, config, size = model.base_model, model.config, _slice_width(model)
    position, waves, tokens = slice(size), position_waves(size), body.embeddings.word_embeddings
    table = draw(tokens.weight, 1.0, generator)
    table[:, position] = 0
    if tokens.padding_idx is not None:
        table[tokens.padding_idx] = 0
    tokens.weight.copy_(table)
    body.embeddings.token_type_embeddings.weight[:, position] = 0
    positions = body.embeddings.position_embeddings.weight.zero_()
    scale = config.hidden_size**0.5 if getattr(config, "rescale_embeddings", False) else 1.0
    positions[:, position].copy_(scale * (2 / config.hidden_size) ** 0.5 * waves_at(len(positions), waves))

    heads = config.num_attention_heads
    peaks = _PEAK * head_sharpness(heads, is_decoder=False)
    for layer in body.encoder.layer:
        attention = layer.attention.self
        look_near(attention.query, attention.key, waves, position, peaks, head_sides(heads))
        values, output = attention.value.weight, layer.attention.output.dense.weight
        values.copy_(draw(values, 1.0, generator))[:, position] = 0
        output.copy_(draw(output, min(_PASSED_ON / len(body.encoder.layer), 1.0) ** 0.5, generator))
        for name, module in layer.named_modules():
            if name.endswith("output.dense") and isinstance(module, nn.Linear):
                module.weight[position] = 0
