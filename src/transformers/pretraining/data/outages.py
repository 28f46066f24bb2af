"""Reads a remote stream on through an outage of the network or the server."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from datasets import config

from ..console import warn


# In seconds. With huggingface_hub's own retries that is ten minutes, well within the other processes' --ddp_timeout.
_WAITS = (2, 4, 8, 15, 30, 60, 120, 120)
_HTTP_CLIENTS = ("aiohttp", "httpx", "httpx2")


class StreamDown(ConnectionError):
    """A stream has stayed out of reach."""


@contextmanager
def reading_once() -> Iterator[None]:
    """`datasets` would repeat a read that has failed, and so lose what a decompressor had already given it."""
    before = config.STREAMING_READ_MAX_RETRIES, config.STREAMING_OPEN_MAX_RETRIES
    config.STREAMING_READ_MAX_RETRIES = config.STREAMING_OPEN_MAX_RETRIES = 1
    try:
        yield
    finally:
        config.STREAMING_READ_MAX_RETRIES, config.STREAMING_OPEN_MAX_RETRIES = before


def _outage_behind(error: BaseException | None) -> str | None:
    """The cause of `error`, if it is one that may pass."""
    if error is None:
        return None
    status = getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "status", None)
    if isinstance(status, int):
        return f"the server answers {status}" if status >= 500 or status in (408, 429) else None
    is_own = isinstance(error, ConnectionError | TimeoutError) or type(error).__module__.split(".")[0] in _HTTP_CLIENTS
    return _outage_behind(error.__cause__ or error.__context__) or (repr(error) if is_own else None)


def through_outages(read_after: Callable[[Any], Iterator[Any]]) -> Iterator[Any]:
    """The items of `read_after(None)`. After an outage they come from `read_after` of the last one."""
    last, waits = None, iter(_WAITS)
    items = read_after(last)
    while True:
        try:
            with reading_once():
                last = next(items)
        except StopIteration:
            return
        except Exception as error:
            if not (cause := _outage_behind(error)):
                raise
            if (seconds := next(waits, None)) is None:
                raise StreamDown(f"The streamed dataset stays out of reach: {cause}.") from error
            warn(f"The streamed dataset is out of reach: {cause}. Trying again in {seconds} s.")
            time.sleep(seconds)
            items = read_after(last)
        else:
            waits = iter(_WAITS)
            yield last
