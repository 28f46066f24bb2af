"""Carries a pretrained model's embeddings, and its output layer, over to another tokenizer."""

from itertools import accumulate
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from ...integrations.deepspeed import is_deepspeed_zero3_enabled
from ..console import say
from .spelling import keeps_ids, moved_ids, old_spellings
from .token_ids import renumber_special_ids, resize_vocabulary, vocabulary_size


# Embeddings are often padded to a round number.
_MAX_SPARE_ROWS = 128
# A call that is interrupted leaves a model object with its old name, and embeddings for this tokenizer.
_CARRIED: WeakKeyDictionary[Any, tuple[str, Any]] = WeakKeyDictionary()


def _was_resized_for(rows: int, old: Any, new: Any) -> bool:
    """Whether the user has made its rows those of `new` already."""
    return rows == len(new) != len(old) and (keeps_ids(old, new) or not 0 <= rows - len(old) <= _MAX_SPARE_ROWS)


def _carried(table: torch.Tensor, spellings: list[list[int]]) -> torch.Tensor:
    """A row for each of `spellings`: the mean of its rows of `table`, or else a draw from the distribution of all."""
    rows = table.reshape(len(table), -1).float().cpu()
    ids = torch.tensor([index for each in spellings for index in each], dtype=torch.long)
    carried = nn.functional.embedding_bag(ids, rows, torch.tensor([0, *accumulate(map(len, spellings[:-1]))]))
    unspelled = [index for index, each in enumerate(spellings) if not each]
    noise = torch.randn(len(unspelled), rows.shape[1], generator=torch.Generator().manual_seed(0))
    carried[unspelled] = rows.mean(0) + rows.std(0) * noise
    return carried.reshape(len(spellings), *table.shape[1:])


def carry_embeddings(model: Any, old: Any, new: Any, is_made_here: bool) -> None:
    """From the tokenizer `old` to `new`. If that `is_made_here`, the user cannot have fitted the model to it."""
    source, carried_to = _CARRIED.get(model, (None, None))
    old, rows = carried_to if source == model.name_or_path else old, vocabulary_size(model.config)
    if old.get_vocab() == new.get_vocab():
        return
    if not is_made_here and _was_resized_for(rows, old, new):
        return say(f"The model has been resized to this tokenizer's {rows:,} ids, so its embeddings stay as they are.")
    if is_deepspeed_zero3_enabled():
        raise ValueError("Under ZeRO-3 the embeddings cannot be carried over. Train one step without it first.")
    spellings = [[index for index in each if index < rows] for each in old_spellings(old, new)]
    size = max(len(spellings), rows if keeps_ids(old, new) else 0)
    if not keeps_ids(old, new):
        renumber_special_ids(model, new, moved_ids(old, new))

    # Whatever has a place for each token shows itself by changing its shape.
    before = model.state_dict()
    resize_vocabulary(model, size + (size == rows))
    axes = {
        name: axis
        for name, tensor in model.state_dict().items()
        for axis, side in enumerate(tensor.shape)
        if side != before[name].shape[axis] and not tensor.is_meta
    }
    resize_vocabulary(model, size)
    after = model.state_dict()
    for name, axis in axes.items():
        after[name].movedim(axis, 0)[: len(spellings)] = _carried(before[name].movedim(axis, 0), spellings)
    _CARRIED[model] = model.name_or_path, new

    kept, drawn = (sum(len(each) == count for each in spellings) for count in (1, 0))
    say(
        f"The model is carried over to its new tokenizer: {kept:,} tokens keep an embedding, "
        f"{len(spellings) - kept - drawn:,} start from the mean of the old tokens that spelled them, and {drawn:,} at random."
    )
