"""Mixed precision under `DataParallel`, whose model accelerate does not prepare."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn


class AutocastDataParallel(nn.DataParallel):
    """Each replica computes under `autocast()`. The outputs are in float32, as those of a prepared model are."""

    autocast: Callable[[], Any]

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        from accelerate.utils import convert_to_fp32

        with self.autocast():
            return convert_to_fp32(super().forward(*inputs, **kwargs))

    def parallel_apply(self, replicas: Any, inputs: Any, kwargs: Any) -> list[Any]:
        # torch tells its threads that autocast is on, but not its type, so they would take float16.
        return super().parallel_apply([partial(self._call, each) for each in replicas], inputs, kwargs)  # type: ignore[misc]

    def _call(self, replica: nn.Module, /, *inputs: Any, **kwargs: Any) -> Any:
        with self.autocast():
            return replica(*inputs, **kwargs)


def with_mixed_precision(model: nn.DataParallel, accelerator: Any) -> nn.DataParallel:
    """`model` in the precision that `accelerator` was asked for."""
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(accelerator.mixed_precision)
    if dtype is None or not accelerator.native_amp:
        return model
    mixed = AutocastDataParallel(model.module)
    mixed.autocast = partial(torch.autocast, accelerator.device.type, dtype)
    return mixed
