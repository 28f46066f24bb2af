"""Decides when `remove_unused_columns` has to yield to the data collator."""

from collections.abc import Callable, Iterable


def collator_builds_inputs(data_collator: Callable, columns: Iterable[str], model_arguments: Iterable[str]) -> bool:
    """
    Whether the model's inputs can only come from `data_collator`, which then needs all of `columns`.

    That is so when no column is an argument of the model, as with raw text that the collator tokenizes. The padding
    and masking collators of `data_collator.py` build nothing from such columns, so with them the dataset is at fault.
    """
    only_pads = getattr(data_collator, "__module__", None) == "transformers.data.data_collator"
    return not only_pads and set(columns).isdisjoint(model_arguments)
