"""Shows the progress bars of preparing a text only where it takes long enough to need them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import datasets

from ...data.corpus.files import matching_paths
from ...utils import logging
from ..job import Job


_LARGE_BYTES = 50_000_000
_DELAY_SECONDS = 5


def _is_large(job: Job) -> bool:
    values, given = job.start.values, job.inputs.train_dataset
    tables = given.values() if isinstance(given, dict) else [given]
    size = sum(each.data.nbytes for each in tables if isinstance(each, datasets.Dataset))
    for path in (Path(path) for pattern in values.get("train_file") or () for path in matching_paths(pattern)):
        for file in filter(Path.is_file, path.rglob("*") if path.is_dir() else [path]):
            if (size := size + file.stat().st_size) > _LARGE_BYTES:
                return True
    # A download or a transform may be slow at any size.
    return size > _LARGE_BYTES or bool(values.get("dataset_name") or values.get("transform") or job.inputs.transform)


def _delayed(make: Any, args: Any, options: dict[str, Any]) -> Any:
    return make(*args, **{"delay": _DELAY_SECONDS} | options)


@contextmanager
def few_bars(job: Job) -> Iterator[None]:
    """Those of `datasets` can only be on or off. Those of loading and saving a model appear after a few seconds."""
    with ExitStack() as restore:
        if datasets.is_progress_bar_enabled() and (job.start.values.get("disable_tqdm") or not _is_large(job)):
            datasets.disable_progress_bars()
            restore.callback(datasets.enable_progress_bars)
        own = logging.set_tqdm_hook(None)
        restore.callback(logging.set_tqdm_hook, own)
        logging.set_tqdm_hook(own or _delayed)
        yield
