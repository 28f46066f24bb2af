"""Says that `remove_unused_columns` is the cause when a data collator misses a column."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from .utils import logging


logger = logging.get_logger(__name__)

_FIX = (
    "Pass `remove_unused_columns=False` to `TrainingArguments`, and have the collator return only the model's inputs."
)


def _explain(error: Exception, data_collator: Callable, removed: Collection[str]) -> None:
    """Raises if `error` is for want of one of the `removed` columns, and warns if it may be."""
    if "remove_unused_columns" in str(error):
        return
    if isinstance(error, KeyError):
        for name in removed:
            # A worker's error arrives as the text of its traceback.
            if error.args == (name,) or str(error).rstrip().endswith(f"KeyError: {name!r}"):
                raise ValueError(
                    f"The data collator reads the column {name!r}, which Trainer removed because the model has no "
                    f"argument of that name. {_FIX}"
                ) from error
    # The library's padding and masking collators read nothing but the model's inputs.
    if removed and getattr(data_collator, "__module__", None) != "transformers.data.data_collator":
        names = ", ".join(sorted(map(repr, removed)))
        logger.warning(f"Making a batch failed. Does the data collator need {names}, which Trainer removed? {_FIX}")


def collate_explained(data_collator: Callable, rows: list, whole_rows: Iterable, used: Collection[str]) -> Any:
    """Collates `rows`, which are `whole_rows` without the columns that are not `used`."""
    try:
        return data_collator(rows)
    except (KeyError, AttributeError, TypeError, ValueError) as error:
        cut = (whole for whole, row in zip(whole_rows, rows) if whole is not row)
        _explain(error, data_collator, {name for row in cut for name in row if name not in used})
        raise


def batches_explained(batches: Iterator, data_collator: Callable, removed: Collection[str]) -> Iterator:
    """For a table, which loses its columns before the loader is made, so that its collator is not wrapped."""
    while True:
        try:
            batch = next(batches)
        except StopIteration:
            return
        except (KeyError, AttributeError, TypeError, ValueError) as error:
            _explain(error, data_collator, removed)
            raise
        yield batch
