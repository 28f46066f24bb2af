"""The warning that every old spelling gives."""

import functools
import inspect
import warnings


def warn(*advice: str) -> None:
    """One `FutureWarning` with all of `advice`, at the line of the user's script that led here."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("transformers", "dataclasses"):
        frame, level = frame.f_back, level + 1
    warnings.warn(" ".join(["Written for an older release.", *advice]), FutureWarning, stacklevel=level)


# For what is called at every step or row. Python's own filter forgets a warning whenever any filter changes.
warn_once = functools.cache(warn)
