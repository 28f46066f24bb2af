"""What `--size` stands for: a model's shape in any family, and the rows that suit it."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Size(NamedTuple):
    """An encoder and a decoder each have so many `layers`. A batch is `rows` of `length` tokens."""

    width: int
    layers: int
    vocabulary: int
    length: int
    rows: int

    @property
    def head_width(self) -> int:
        return 32 if self.width < 256 else 64


# Each has about twice or three times the weights of the one before. Those between the named ones go by their width.
SIZES = {
    "64": Size(64, 2, 2000, 64, 16),
    "96": Size(96, 2, 3000, 64, 16),
    "tiny": Size(128, 2, 4000, 64, 16),
    "192": Size(192, 3, 6000, 64, 16),
    "mini": Size(256, 4, 8000, 128, 16),
    "384": Size(384, 5, 12000, 256, 8),
    "small": Size(512, 6, 16000, 512, 8),
    "base": Size(768, 12, 32000, 512, 8),
    "large": Size(1024, 24, 32000, 512, 8),
}
AUTO = "auto"


def size_name(flags: Mapping[str, Any]) -> str | None:
    """That of `--size` or, once it is made, the choice of `--size auto`."""
    return flags.get("auto_size") or flags.get("size")


def config_sizes(size: Size, is_gated: bool) -> dict[str, int]:
    """Under all the names that configs have for them. A gated feed-forward layer has three matrices in place of two."""
    inner = round(8 * size.width / 3 / 32) * 32 if is_gated else 4 * size.width
    names = {
        "vocab_size": size.vocabulary,
        "hidden_size": size.width,
        "intermediate_size d_ff encoder_ffn_dim decoder_ffn_dim": inner,
        "num_hidden_layers num_layers num_decoder_layers encoder_layers decoder_layers": size.layers,
        "num_sparse_encoder_layers num_sparse_decoder_layers": size.layers // 2,
        "num_attention_heads num_key_value_heads decoder_attention_heads": size.width // size.head_width,
        "head_dim d_kv query_pre_attn_scalar": size.head_width,
    }
    return {name: value for spellings, value in names.items() for name in spellings.split()}
