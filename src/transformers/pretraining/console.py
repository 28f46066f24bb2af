"""Prints from the first process alone, on any console."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch.distributed
from tqdm.auto import tqdm

from ..utils import logging


logger = logging.get_logger(__name__)


def _is_first_process() -> bool:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank() == 0
    return os.environ.get("RANK", "0") == "0"


@contextmanager
def tolerant_console() -> Iterator[None]:
    """Meanwhile, a character that the console's encoding lacks is printed as its escape, and raises no error."""
    with ExitStack() as restore:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                restore.callback(stream.reconfigure, errors=stream.errors)
                stream.reconfigure(errors="backslashreplace")
        yield


def say(text: str) -> None:
    """Prints from the first process, above any progress bar."""
    if _is_first_process():
        tqdm.write(text, file=sys.stdout)
        sys.stdout.flush()


def warn(text: str) -> None:
    if _is_first_process():
        logger.warning(text)
