"""Reads a checkpoint's shards together, since the parts of one converted tensor may lie in several of them."""

import json
import os
from typing import TYPE_CHECKING, Any

from ..modeling_utils import load_state_dict
from ..utils import (
    SAFE_WEIGHTS_INDEX_NAME,
    SAFE_WEIGHTS_NAME,
    WEIGHTS_INDEX_NAME,
    WEIGHTS_NAME,
    is_sagemaker_mp_enabled,
)


if TYPE_CHECKING:
    from ..trainer import Trainer


WEIGHT_FILES = (SAFE_WEIGHTS_NAME, WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_INDEX_NAME)


def holds_whole_weights(trainer: "Trainer") -> bool:
    """Whether each process has all of the model. Whatever shards a model also saves and loads it."""
    is_sharded = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or trainer.is_fsdp_xla_enabled
    return not (is_sharded or trainer.is_distributed_loading_by_transformers or is_sagemaker_mp_enabled())


def read_saved_weights(checkpoint: str) -> dict[str, Any]:
    """The tensors of all shards, mapped from the disk. Empty if `checkpoint` has no file of weights."""
    path = next(filter(os.path.isfile, (os.path.join(checkpoint, name) for name in WEIGHT_FILES)), None)
    if path is None:
        return {}
    if not path.endswith(".json"):
        return load_state_dict(path)
    with open(path, encoding="utf-8") as index:
        shards = sorted(set(json.load(index)["weight_map"].values()))
    return {name: each for shard in shards for name, each in load_state_dict(os.path.join(checkpoint, shard)).items()}
