"""How long a row a model can take."""

import math
from typing import Any

from ...configuration_utils import PreTrainedConfig
from ...data.block_padding import layout_of_config
from ..families import type_of
from .config import all_configs


# The first token of these has the position after the padding's id.
_COUNT_FROM_PADDING = (
    "camembert data2vec-text esm ibert longformer luke mpnet roberta roberta-prelayernorm xlm-roberta xlm-roberta-xl "
    "xmod"
).split()


def skipped_positions(config: PreTrainedConfig) -> int:
    """The first rows of its table of positions, which no token gets."""
    return (config.pad_token_id or 0) + 1 if type_of(config) in _COUNT_FROM_PADDING else 0


def most_positions(config: PreTrainedConfig, side: str = "encoder") -> float:
    """The tokens that the `"encoder"` or the `"decoder"` can take."""
    names = ("max_position_embeddings", f"max_{side}_position_embeddings")
    sizes = (getattr(part, name, None) or 0 for part in all_configs(config) for name in names)
    most = min((size for size in sizes if size > 0), default=math.inf)
    # ProphetNet counts from after its padding id, and its decoder looks one position ahead.
    is_offset = side == "decoder" and config.model_type == "prophetnet"
    return most - (config.pad_token_id or 0) - 2 if is_offset else most - skipped_positions(config)


def check_positions(config: PreTrainedConfig, inputs: int, labels: int) -> None:
    """A position beyond a learned table would fail as an index error, on a GPU with no message."""
    if type_of(config) == "big_bird":
        _require_sparse(config, inputs)
    for side, length in (("encoder", inputs), ("decoder", labels)):
        if length > (most := most_positions(config, side)):
            raise ValueError(
                f"The examples have up to {length:,} tokens, and the model has positions for {most:,}. Lower "
                "--max_seq_length or, for a new model, raise its max_position_embeddings in --config_overrides."
            )


def _require_sparse(config: Any, length: int) -> None:
    if (layout := layout_of_config(config)) is None:
        return
    size, least = layout.block_size, layout.least_sparse_length
    if length < least:
        raise ValueError(
            f"At {length:,} tokens, BigBird would fall back to full attention. The shortest --max_seq_length that is "
            f"sparse is {least}. For shorter rows, pass --config_overrides with a lower block_size than {size}, or "
            "with attention_type=original_full."
        )
    if length % size:
        raise ValueError(
            f"BigBird's rows are whole blocks of {size} tokens. Pass --max_seq_length {length // size * size} or "
            f"{layout.whole_blocks(length)}."
        )
