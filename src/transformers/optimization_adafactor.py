"""Adafactor with a step that makes few passes over memory, launches few kernels and never waits for the device."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from .optimization import Adafactor
from .optimization_adafactor_sharded import step_sharded
from .utils import logging


logger = logging.get_logger(__name__)

# The most elements that a temporary holds. A CPU wants it in its cache; an accelerator wants few, large kernels.
_CPU_BLOCK = 2**19
_ACCELERATOR_BLOCK = 2**26


class FusedAdafactor(Adafactor):
    """
    [`Adafactor`], several times faster. It has the same arguments and state, and the same result up to rounding.

    Tensors of one shape are updated together, large ones in blocks of rows, so that temporaries have a fixed size.
    Step sizes stay on the device. With `beta1`, or with 16-bit or sparse tensors, it takes the step of [`Adafactor`].
    Unlike that, it also steps tensors that FSDP2 has sharded.
    """

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient, after calling `closure` if given, whose result it returns."""
        with torch.enable_grad():
            loss = closure() if closure is not None else None

        work = [(group, [p for p in group["params"] if p.grad is not None]) for group in self.param_groups]
        sharded = [(group, [p for p in params if hasattr(p, "device_mesh")]) for group, params in work]
        for group, params in sharded:
            for mesh in dict.fromkeys(param.device_mesh for param in params):
                own = [param for param in params if param.device_mesh == mesh]
                step_sharded(own, [self.state[param] for param in own], group)
        work = [(group, [p for p in params if not hasattr(p, "device_mesh")]) for group, params in work]
        if not all(group["beta1"] is None and all(map(_is_plain, params)) for group, params in work):
            self._step_as_adafactor([param for _, params in sharded for param in params])
            return loss

        for group, params in work:
            alike = defaultdict(list)
            for param in params:
                alike[param.shape, param.device, param.dtype, self._advance(group, param)].append(param)
            for (shape, device, _, _), same in alike.items():
                block = _CPU_BLOCK if device.type == "cpu" else _ACCELERATOR_BLOCK
                count = max(block // max(shape.numel(), 1), 1)
                for start in range(0, len(same), count):
                    self._update(group, same[start : start + count], block)
        return loss

    def _step_as_adafactor(self, done: list[Any]) -> None:
        """Adafactor passes over a parameter that has no gradient, so those that are `done` go without meanwhile."""
        gradients = [param.grad for param in done]
        for param in done:
            param.grad = None
        # Without the wrapper that `Optimizer` adds, which would run the step hooks a second time.
        step: Any = Adafactor.step
        (step.__wrapped__ if getattr(step, "hooked", False) else step)(self)
        for param, gradient in zip(done, gradients):
            param.grad = gradient

    def _advance(self, group: dict[str, Any], param: torch.Tensor) -> int:
        """Counts a step for `param`, whose state is made on the first."""
        state = self.state[param]
        if not state:
            is_factored, _ = self._get_options(group, param.shape)
            if is_factored:
                state["exp_avg_sq_row"] = param.new_zeros(param.shape[:-1])
                state["exp_avg_sq_col"] = param.new_zeros(param.shape[:-2] + param.shape[-1:])
            else:
                state["exp_avg_sq"] = torch.zeros_like(param)
        state["step"] = state.get("step", 0) + 1
        return state["step"]

    def _update(self, group: dict[str, Any], params: list[Any], block: int) -> None:
        """Updates tensors that have the same shape and have taken the same number of steps."""
        states = [self.state[param] for param in params]
        grads = _stack([param.grad for param in params])
        new_share = states[0]["step"] ** group["decay_rate"]

        param_rms = torch.stack(torch._foreach_norm(params)).div_(params[0].numel() ** 0.5)
        for state, rms in zip(states, param_rms.unbind()):
            state["RMS"] = rms
        lr = self._get_lr({**group, "scale_parameter": False}, states[0])
        lrs = (
            param_rms.clamp(min=group["eps"][1]) * lr if group["scale_parameter"] else torch.ones_like(param_rms) * lr
        )
        if group["weight_decay"]:
            torch._foreach_mul_(params, (1 - group["weight_decay"] * lrs).unbind())

        def step_sizes(update_mean_square: torch.Tensor) -> torch.Tensor:
            sizes = lrs / update_mean_square.sqrt().div_(group["clip_threshold"]).clamp_(min=1.0)
            return sizes.view(-1, *[1] * params[0].ndim)

        if "exp_avg_sq" in states[0]:
            squares = _stack([state["exp_avg_sq"] for state in states])
            squares.lerp_(grads.square().add_(group["eps"][0]), new_share)
            _unstack(squares, [state["exp_avg_sq"] for state in states])
            updates = squares.rsqrt().mul_(grads)
            updates *= step_sizes(updates.square().reshape(len(params), -1).mean(1))
            torch._foreach_sub_(params, updates.unbind())
            return

        rows_per_block = max(block // max(grads[..., :1, :].numel(), 1), 1)
        row_scales, column_scales, update_mean_square = _factor(
            grads, states, new_share, group["eps"][0], rows_per_block
        )
        column_scales *= step_sizes(update_mean_square)
        if len(params) > 1:
            torch._foreach_sub_(params, grads.mul_(row_scales).mul_(column_scales).unbind())
            return
        blocks = (tensor.split(rows_per_block, dim=-2) for tensor in (params[0][None], grads, row_scales))
        for param, grad, row_scale in zip(*blocks):
            param.addcmul_(grad * row_scale, column_scales, value=-1)


@cache
def works_on(device: torch.device) -> bool:
    """Whether [`FusedAdafactor`] may stand in for [`Adafactor`]. On a GPU they are first compared on a few numbers."""
    if device.type != "cuda":
        return device.type == "cpu"
    try:
        torch.testing.assert_close(_trial(FusedAdafactor, device), _trial(Adafactor, device), rtol=1e-3, atol=1e-4)
    except (AssertionError, RuntimeError) as error:
        logger.warning(f"Falling back from FusedAdafactor to Adafactor, because a trial raised {error!r}.")
        return False
    return True


def _trial(optimizer_class: Any, device: torch.device) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    params = [torch.randn(shape, generator=generator).to(device) for shape in ((8, 6), (8, 6), (6,))]
    optimizer = optimizer_class(params, lr=0.1, relative_step=False)
    for _ in range(2):
        for param in params:
            param.grad = torch.randn(param.shape, generator=generator).to(device)
        optimizer.step()
    return params


def uses_fsdp2() -> bool:
    """Whether accelerate has been set up to shard the model with FSDP2, by arguments or by its launcher."""
    from accelerate.state import AcceleratorState

    return getattr(AcceleratorState._shared_state.get("fsdp_plugin"), "fsdp_version", None) == 2


def _factor(
    grads: torch.Tensor, states: list[dict[str, Any]], new_share: float, eps: float, rows_per_block: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """
    Advances the factored second moments in one pass over `grads`.

    Returns the scales of rows and of columns that turn each gradient into its update, and that update's mean square.
    """
    row_states, column_states = ([state[name] for state in states] for name in ("exp_avg_sq_row", "exp_avg_sq_col"))
    rows, columns = _stack(row_states), _stack(column_states)
    column_sums, weighted_sums = torch.zeros_like(columns), torch.zeros_like(columns)
    for grad, row in zip(grads.split(rows_per_block, dim=-2), rows.split(rows_per_block, dim=-1)):
        squares = grad * grad
        row.lerp_(squares.mean(-1).add_(eps), new_share)
        column_sums += squares.sum(-2)
        weighted_sums += squares.div_(row[..., None]).sum(-2)
    columns.lerp_(column_sums.div_(rows.shape[-1]).add_(eps), new_share)
    _unstack(rows, row_states)
    _unstack(columns, column_states)

    # update[i, j] ** 2 = grad[i, j] ** 2 * mean(rows) / rows[i] / columns[j]
    row_mean = rows.mean(-1, keepdim=True)
    update_mean_square = weighted_sums.mul_(row_mean).div_(columns).flatten(1).mean(1) / rows.shape[-1]
    return (rows / row_mean).rsqrt_()[..., None], columns.rsqrt()[..., None, :], update_mean_square


def _is_plain(param: Any) -> bool:
    return (
        type(param) in (torch.nn.Parameter, torch.Tensor)
        and param.dtype in (torch.float32, torch.float64)
        and not param.grad.is_sparse
    )


def _stack(tensors: list[torch.Tensor]) -> torch.Tensor:
    """A view of one tensor, or a copy of several."""
    return tensors[0][None] if len(tensors) == 1 else torch.stack(tensors)


def _unstack(stacked: torch.Tensor, tensors: list[torch.Tensor]) -> None:
    if len(tensors) > 1:
        torch._foreach_copy_(tensors, stacked.unbind())
