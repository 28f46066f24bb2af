"""The switch that gives a CPU a GPU's defaults."""

import functools
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch

from transformers.integrations.t5_fast.ops import TrainingOps
from transformers.pretraining.settings import hardware
from transformers.pretraining.training import fast_step
from transformers.utils.compile_or_eager import CompileOrEager, compile_or_eager


def _forget_graphs():
    CompileOrEager.failure = None
    compile_or_eager.cache_clear()
    torch.compiler.reset()


@contextmanager
def gpu_defaults(backend=None, workers=0):
    """bf16, loader workers, the check, and a GPU's operations in blocks that `backend` compiles, if there is one."""
    compiler = functools.partial(torch.compile, backend=backend) if backend else lambda function: function
    on_cpu = hardware.hardware_defaults
    with ExitStack() as stack:
        stack.enter_context(patch.object(hardware, "hardware_defaults", lambda flags: on_cpu(flags) | {"bf16": True}))
        stack.enter_context(patch("transformers.pretraining.settings.plan.default_workers", return_value=workers))
        stack.enter_context(patch.object(fast_step, "_is_tried", return_value=True))
        stack.enter_context(patch("transformers.integrations.t5_fast.step.CpuTrainingOps", TrainingOps))
        stack.enter_context(patch("torch.compile", compiler))
        stack.callback(_forget_graphs)
        _forget_graphs()
        yield
