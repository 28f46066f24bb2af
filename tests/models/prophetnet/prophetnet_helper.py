"""A tiny ProphetNet whose weights are the same in every release."""

import zlib

import numpy as np
import torch

from transformers import ProphetNetConfig, ProphetNetForConditionalGeneration


SOURCE = [[5, 9, 4, 11, 7, 3, 2]]
TARGET = [[6, 10, 3, 8, 8, 4, 11, 5, 2]]


def make_model(model_class=ProphetNetForConditionalGeneration, **changes):
    settings = {"vocab_size": 12, "hidden_size": 16, "max_position_embeddings": 32, "num_buckets": 8, "ngram": 2}
    for side in ("encoder", "decoder"):
        settings |= {f"num_{side}_layers": 2, f"num_{side}_attention_heads": 4, f"{side}_ffn_dim": 24}
    model = model_class(ProphetNetConfig(**(settings | changes))).eval()
    with torch.no_grad():
        for name, weight in model.state_dict().items():
            if "layer_norm" not in name:
                key = "tied" if "word_embeddings" in name or "lm_head" in name else name
                # Large enough for the relative positions to matter, which at the default of 0.02 they hardly do.
                values = np.random.RandomState(zlib.crc32(key.encode())).normal(0, 0.2, tuple(weight.shape))
                weight.copy_(torch.from_numpy(values))
    return model
