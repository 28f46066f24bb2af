"""Swaps the loader inside one of accelerate's, which goes on sharding the batches and moving them to the device."""

from typing import Any

from accelerate.data_loader import DataLoaderDispatcher


def is_dispatched(loader: Any) -> bool:
    """Whether the first process reads `loader` for others."""
    return type(loader) is DataLoaderDispatcher and loader.state.num_processes > 1


def rewrapped(wrapper: Any, inner: Any) -> Any:
    """A copy of accelerate's `wrapper` that reads from `inner`."""
    copy = object.__new__(type(wrapper))
    vars(copy).update(vars(wrapper), base_dataloader=inner)
    return copy
