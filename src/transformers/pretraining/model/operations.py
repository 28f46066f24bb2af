"""Counts the floating-point operations of a training step, and knows how many a device can do."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ...data.block_padding import BlockLayout, layout_of_config
from ...pytorch_utils import Conv1D
from ..families import family_of, type_of
from ..tuned_init.t5 import has_t5_blocks


# Their attention is over all pairs of tokens, and each token passes through all weights of its stack.
COUNTED_TYPES = ("t5", "mt5", "umt5")
# The makers' figures for dense bfloat16 products, in TFLOP/s. The first that is a word of the device's name holds.
_PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "GH200": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "A10": 125,
    "RTX 4090": 165,
    "MI300X": 1307,
}


@dataclass(frozen=True)
class Operations:
    """
    The multiplications of a T5's forward pass: for each input token, each label, and each pair of tokens that attend.

    Only matrix products count, and nothing that is computed twice to save memory. Causal attention counts in full.
    """

    per_input: float
    per_label: float
    per_encoder_pair: int
    per_decoder_pair: int

    @classmethod
    def of(cls, model: Any) -> "Operations":
        """It is exact for `COUNTED_TYPES`, and an estimate for the rest of T5's family."""
        per_input = per_label = 0.0
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Linear):
                count = layer.in_features * layer.out_features
                share = 1 / model.config.num_experts if ".experts.expert_" in name else 1
                if name.startswith("encoder.") or name.endswith(("EncDecAttention.k", "EncDecAttention.v")):
                    per_input += share * count
                else:
                    per_label += share * count
        config = model.config
        # A score, and a weighted value.
        pair = 2 * config.num_heads * config.d_kv
        return cls(per_input, per_label, pair * config.num_layers, pair * config.num_decoder_layers)

    def of_batch(self, rows: int, inputs: int, labels: int) -> int:
        """A multiplication comes with an addition, and the backward pass has two products for each of the forward's."""
        attention = self.per_encoder_pair * inputs**2 + self.per_decoder_pair * labels * (labels + inputs)
        return round(6 * rows * (self.per_input * inputs + self.per_label * labels + attention))


@dataclass(frozen=True)
class StackOperations:
    """The same for a masked or a causal model: for each token, with its share of the head, and for each pair."""

    per_token: float
    per_pair: int
    blocks: BlockLayout | None

    @classmethod
    def of(cls, model: Any, head_share: float) -> "StackOperations":
        """`head_share` of the tokens have a label."""
        config, body, per_token = model.config, set(model.base_model.modules()), 0.0
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Linear | Conv1D) and "pooler" not in name:
                per_token += layer.weight.numel() * (1 if layer in body else head_share)
        width = config.num_attention_heads * size if (size := getattr(config, "head_dim", 0)) else config.hidden_size
        blocks = layout_of_config(config) if type_of(config) == "big_bird" else None
        return cls(per_token, 2 * width * config.num_hidden_layers, blocks)

    def of_batch(self, rows: int, inputs: int, labels: int) -> int:
        pairs = inputs**2
        if self.blocks and inputs >= self.blocks.least_sparse_length:
            # The outer two blocks see all. The others see those, a window of three, and their random ones.
            size, seen = self.blocks.block_size, 5 + self.blocks.num_random_blocks
            pairs = 2 * size * inputs + size**2 * ((inputs // size - 2) * seen - 2)
        return round(6 * rows * (self.per_token * inputs + self.per_pair * pairs))


def operations_of(model: Any, model_type: str, masked_share: float | None) -> Operations | StackOperations | None:
    """The count for `model`, if its layers are known. `masked_share` is the run's `--mlm_probability`."""
    if family_of(model_type).head and type(model.base_model).__module__.startswith("transformers.models."):
        return StackOperations.of(model, masked_share or 1.0)
    return Operations.of(model) if has_t5_blocks(model) else None


def peak_of(device_name: str) -> float | None:
    """The operations a second that a GPU of this name can do in bfloat16 or float16, if that is known."""
    words = f" {device_name.replace('-', ' ')} "
    if " Laptop " in words:
        return None
    return next((1e12 * peak for name, peak in _PEAKS.items() if f" {name} " in words), None)


def peak_of_run(args: Any, tflops: float | None) -> float | None:
    """That of all the run's devices together. `tflops` is one device's, if the user has given it."""
    peak = tflops and 1e12 * tflops
    if not peak and args.device.type == "cuda" and (args.bf16 or args.fp16):
        peak = peak_of(torch.cuda.get_device_name(args.device))
    return peak and peak * args.world_size * max(args.n_gpu, 1)
