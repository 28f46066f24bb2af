"""`torch.compile` for a function that must keep working if the compiler does not."""

from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar

import torch

from . import logging


logger = logging.get_logger(__name__)


class CompileOrEager:
    """
    Calls `function` compiled. A new shape may be compiled hours into a run, so a failure only ends the compiling.

    Attributes:
        failure (`str`, *optional*): What the compiler has raised. While it is set, all such functions are eager.
    """

    failure: ClassVar[str | None] = None

    def __init__(self, function: Callable) -> None:
        self.function, self.compiled = function, torch.compile(function)

    def __call__(self, *args: Any) -> Any:
        # Importing the compiler takes seconds, so it waits until it is used.
        from torch._dynamo.exc import TorchDynamoException

        if CompileOrEager.failure is None:
            try:
                # Otherwise the backward pass is compiled only when it runs, which is too late to fall back.
                with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):  # type: ignore[attr-defined]
                    return self.compiled(*args)
            except TorchDynamoException as error:
                CompileOrEager.failure = str(error).strip().partition("\n")[0]
                logger.warning(f"Going on without `torch.compile`, which has failed: {CompileOrEager.failure}")
        return self.function(*args)


compile_or_eager = cache(CompileOrEager)
