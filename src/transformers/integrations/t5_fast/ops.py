"""The operations of a T5 training step, as torch provides them on every device."""

import torch
from torch.nn import functional as F


class TrainingOps:
    """Hidden states are matrices with one row per token. An operation that takes `p` may overwrite its input."""

    @staticmethod
    def linear(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return F.linear(inputs, weight)

    @staticmethod
    def rms_norm(inputs: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
        return F.rms_norm(inputs.to(weight.dtype), weight.shape, weight, eps)

    @staticmethod
    def dropout(inputs: torch.Tensor, p: float) -> torch.Tensor:
        return F.dropout(inputs, p) if p else inputs

    @classmethod
    def relu_dropout(cls, inputs: torch.Tensor, p: float) -> torch.Tensor:
        return cls.dropout(F.relu(inputs), p)

    @staticmethod
    def attention(
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        bias: torch.Tensor | None,
        key_mask: torch.Tensor | None,
        p: float,
    ) -> torch.Tensor:
        """
        Unscaled attention over states of shape `(batch, heads, length, head_dim)`. `bias`, of shape
        `(1, heads, queries, keys)`, and `key_mask`, of shape `(batch, 1, 1, keys)`, are added to the scores.
        """
        terms = [term.to(query.dtype) for term in (bias, key_mask) if term is not None]
        # Without a mask, torch may choose its fastest kernels.
        mask = sum(terms[1:], terms[0]) if terms else None
        return F.scaled_dot_product_attention(query, key, value, attn_mask=mask, dropout_p=p, scale=1.0)
