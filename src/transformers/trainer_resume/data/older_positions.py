"""Brings a `data_state_<rank>.json` of an earlier format up to the present one."""

from typing import Any


# Up to format 3, each setting was stored under a phrase.
_FIELDS = {
    "the batch size": "batch_size",
    "`gradient_accumulation_steps`": "accumulation",
    "the number of processes": "processes",
    "the data seed": "data_seed",
    "the dataset's length": "length",
    "`dataloader_drop_last`": "drop_last",
    "`split_batches`": "split_batches",
    "`train_sampling_strategy`": "sampling_strategy",
    "the number of workers": "workers",
    "`dispatch_batches`": "is_dispatched",
    "the dataset": "dataset",
}


def upgrade(content: dict[str, Any], version: int) -> dict[str, Any]:
    """Formats 1 and 2 also lack fields of `loader["origin"]`. Those stay unset, so that such a run keeps its noise."""
    if version < 4:
        content["settings"] = {_FIELDS[key]: value for key, value in content["settings"].items()}
    # Earlier formats did not note how the generators began, or which were drawn from.
    if "generators" in (loader := content["loader"]):
        loader.setdefault("origin", {})
        loader.setdefault("drawn", {name: [] for name in loader["generators"]})
    return content
