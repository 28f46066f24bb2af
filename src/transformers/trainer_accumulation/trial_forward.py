"""An extra forward pass that leaves no mark, for models whose real one cannot be watched."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext

import numpy as np
import torch
from torch import nn

from .loss_trace import is_library


def hides_forward(model: nn.Module) -> bool:
    """Whether `model` runs compiled, or in threads of its own."""
    return any(
        isinstance(module, nn.DataParallel)
        or getattr(module, "_compiled_call_impl", None) is not None
        or hasattr(getattr(module, "forward", None), "_torchdynamo_orig_callable")
        or "_orig_mod" in module._modules
        for module in model.modules()
    )


def can_run_uncompiled(model: nn.Module) -> bool:
    """Whether a real pass can be watched. One that the backward pass repeats would be repeated compiled."""
    return not any(
        isinstance(module, nn.DataParallel) or getattr(module, "gradient_checkpointing", False)
        for module in model.modules()
    )


def has_users_hooks(model: nn.Module) -> bool:
    """Whether an extra pass would call a hook from outside the library."""
    hooks = [nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks]
    hooks += [each for module in model.modules() for each in (module._forward_pre_hooks, module._forward_hooks)]
    functions = [getattr(hook, "func", hook) for each in hooks for hook in each.values()]
    return not all(is_library(getattr(function, "__module__", None)) for function in functions)


@contextmanager
def trial(model: nn.Module, device: torch.device) -> Iterator[nn.Module]:
    """
    Gives `model` without its parallel wrappers, to be run uncompiled and without gradients. Afterwards the global
    generators are as before, and so are the buffers, numbers and generators that its modules hold.
    """
    autocast = getattr(model, "autocast", nullcontext) if isinstance(model, nn.DataParallel) else nullcontext
    while "_orig_mod" in model._modules or isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        model = next(model.children())
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if device.type != "cpu":
            backend = torch.get_device_module(device)
            stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        # Autocast would hand the real pass the weights that it cast without gradients.
        stack.callback(torch.clear_autocast_cache)
        for module in model.modules():
            _protect(module, stack)
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.no_grad())
        stack.enter_context(autocast())
        yield model


def _protect(module: nn.Module, stack: ExitStack) -> None:
    for name, buffer in module._buffers.items():
        # A matrix of integers is a quantized weight, which is large and does not change.
        if buffer is not None and (buffer.is_floating_point() or buffer.ndim < 2):
            stack.callback(module._buffers.__setitem__, name, buffer)
            module._buffers[name] = buffer.clone()
    for name, value in vars(module).items():
        if isinstance(value, torch.Generator):
            stack.callback(value.set_state, value.get_state())
        elif isinstance(value, np.random.Generator):
            stack.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
        elif type(value) in (int, float):
            stack.callback(vars(module).__setitem__, name, value)
