"""The lengths that `group_by_length` and `batch_rebalance` sort by, found with as few calls of a transform as can be."""

import os
import zipfile
from collections.abc import Mapping
from copy import copy
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ...trainer_utils import has_length
from ...training_args import TrainingArguments
from ...utils import is_datasets_available, logging


logger = logging.get_logger(__name__)

FORMAT_VERSION = 1
LENGTHS_NAME = "train_lengths.npz"


def read_length_column(dataset: Any, name: str) -> list[int] | None:
    """The column `name` of a `datasets.Dataset` as it is stored, without running the dataset's transform."""
    if not is_datasets_available():
        return None
    import datasets

    if not isinstance(dataset, datasets.Dataset) or name not in dataset.column_names:
        return None
    column = dataset.data.column(name)
    if not np.issubdtype(column.slice(0, 1).to_numpy().dtype, np.number):
        return None
    stored = copy(dataset)
    stored.set_format("arrow")
    return stored.select_columns([name])[:][name].to_pylist()


class TrainLengths:
    """
    The lengths of the training rows. Those that had to be measured are saved with each checkpoint.

    Args:
        args (`TrainingArguments`):
            The run's arguments.
        checkpoint (`str`, *optional*):
            The checkpoint that the run resumes from.
    """

    def __init__(self, args: TrainingArguments, checkpoint: str | None = None) -> None:
        self.args, self.checkpoint = args, checkpoint
        self._measured: np.ndarray | None = None

    def find(self, dataset: Any, original: Any, input_name: str | None) -> list[int] | None:
        """
        The lengths of `dataset`'s rows, or `None` if they have no `input_name` to measure. `dataset` may be `original`
        without its unused columns, such as the length.
        """
        is_view = has_length(original) and len(original) == len(dataset)
        for each in (dataset, original) if is_view else (dataset,):
            if (lengths := read_length_column(each, self.args.length_column_name)) is not None:
                return lengths
        self._measured = self._load(len(dataset))
        if self._measured is None:
            self._measured = self._measure(dataset, input_name or "input_ids")
        return None if self._measured is None else self._measured.tolist()

    def _load(self, rows: int) -> np.ndarray | None:
        if self.checkpoint is None:
            return None
        try:
            with np.load(os.path.join(self.checkpoint, LENGTHS_NAME), allow_pickle=False) as saved:
                version, lengths = saved["version"], saved["lengths"]
            if version == FORMAT_VERSION and len(lengths) == rows:
                return lengths
            reason = f"{LENGTHS_NAME} has {len(lengths):,} rows in format {version}"
        except (EOFError, KeyError, OSError, ValueError, zipfile.BadZipFile):
            reason = f"the checkpoint has no {LENGTHS_NAME} that can be read"
        if self.args.should_log:
            logger.warning(f"Measuring the lengths of all {rows:,} rows again, because {reason}.")
        return None

    def _measure(self, dataset: Any, input_name: str) -> np.ndarray | None:
        hidden = self.args.disable_tqdm or self.args.local_process_index > 0
        lengths = np.zeros(len(dataset), dtype=np.int32)
        for index in tqdm(range(len(dataset)), desc="Measuring row lengths", unit="row", disable=hidden, delay=1):
            row = dataset[index]
            if not isinstance(row, Mapping) or input_name not in row:
                return None
            lengths[index] = len(row[input_name])
        return lengths

    def save(self, folder: str) -> None:
        if self._measured is not None and self.args.should_save:
            np.savez(os.path.join(folder, LENGTHS_NAME), version=FORMAT_VERSION, lengths=self._measured)
