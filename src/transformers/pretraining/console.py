"""Prints from the first process alone, on any console."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

import torch.distributed
from tqdm.auto import tqdm

from ..utils import is_in_notebook, logging


logger = logging.get_logger(__name__)


_is_quiet = ContextVar("is_quiet", default=False)


def _speaks() -> bool:
    if _is_quiet.get():
        return False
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


@contextmanager
def quiet() -> Iterator[None]:
    """For work that is done again in earnest, which will then say all that there is to say."""
    token, verbosity = _is_quiet.set(True), logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        _is_quiet.reset(token)


def clock(seconds: float) -> timedelta:
    """It prints as hours, minutes and seconds."""
    return timedelta(seconds=round(seconds))


def say(text: str) -> None:
    """Prints from the first process, above any progress bar."""
    if _speaks():
        tqdm.write(text, file=sys.stdout)
        sys.stdout.flush()


def warn(text: str) -> None:
    if _speaks():
        logger.warning(text)


class NotebookSlot:
    """A place in a notebook's output, where each thing that is shown replaces the one before. Elsewhere it is nothing."""

    _handle: Any = None

    def show(self, content: Any) -> None:
        if self._handle is not None:
            self._handle.update(content)
        elif _speaks() and is_in_notebook() and "IPython" in sys.modules:
            self._handle = sys.modules["IPython"].display.display(content, display_id=True)

    def clear(self) -> None:
        if self._handle is not None:
            self._handle.update({"text/plain": ""}, raw=True)
