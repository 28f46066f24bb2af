"""Adafactor's step for tensors whose rows are spread over several processes, as FSDP2 leaves them."""

from collections.abc import Sequence
from typing import Any

import torch

from .optimization import Adafactor


def _layout(param: Any) -> tuple[Any, slice]:
    """The processes that hold the rows of `param` between them, and the rows of this one."""
    mesh = param.device_mesh
    split = [dim for dim, placement in enumerate(param.placements) if not placement.is_replicate()]
    if len(split) != 1 or type(placement := param.placements[split[0]]).__name__ != "Shard" or placement.dim:
        raise ValueError("Adafactor can step only tensors that are sharded by rows alone. Use `optim='adamw_torch'`.")
    size = -(-param.shape[0] // mesh.size(split[0]))
    start = size * mesh.get_local_rank(split[0])
    return mesh.get_group(split[0]), slice(start, start + size)


def _add_up(parts: Sequence[torch.Tensor], like: Any) -> list[torch.Tensor]:
    """The sum of each of `parts` over the processes, in one exchange."""
    flat = torch.cat([part.flatten() for part in parts]).to(like.device_mesh.device_type)
    torch.distributed.all_reduce(flat, group=_layout(like)[0])
    sums = flat.to(parts[0].device).split([part.numel() for part in parts])
    return [total.view_as(part) for total, part in zip(sums, parts)]


def _wide(tensor: Any) -> torch.Tensor:
    return tensor.to_local().to(torch.promote_types(tensor.dtype, torch.float32))


def _own_sums(param: Any) -> list[torch.Tensor]:
    """This process's terms of the weights' sum of squares, and of the gradient's mean square by row and by column."""
    sums = [_wide(param).square().sum()]
    if param.ndim > 1:
        squares, own, shape = _wide(param.grad).square(), _layout(param)[1], param.shape
        rows, columns = squares.new_zeros(shape[:-1]), squares.new_zeros(shape[:-2] + shape[-1:])
        rows[own] = squares.sum(-1) / shape[-1]
        columns[own if param.ndim > 2 else ...] = squares.sum(-2) / shape[-2]
        sums += [rows, columns]
    return sums


def _direction(param: Any, state: dict[str, Any]) -> torch.Tensor:
    """This process's rows of the update, before it is clipped."""
    if param.ndim == 1:
        return _wide(param.grad) * _wide(state["exp_avg_sq"]).rsqrt()
    rows, columns, own = state["exp_avg_sq_row"], state["exp_avg_sq_col"], _layout(param)[1]
    row_scales = (rows / rows.mean(-1, keepdim=True))[own].rsqrt()
    column_scales = (columns[own] if param.ndim > 2 else columns).rsqrt()
    return _wide(param.grad) * row_scales[..., None] * column_scales[..., None, :]


def step_sharded(params: list[Any], states: list[dict[str, Any]], group: dict[str, Any]) -> None:
    """
    Updates `params`, which are DTensors of one mesh, with two exchanges in all. The factored moments are small, so each
    process keeps them whole, and they load on any number of processes.
    """
    sums = iter(_add_up([part for param in params for part in _own_sums(param)], params[0]))
    for param, state in zip(params, states):
        state["step"] = state.get("step", 0) + 1
        state["RMS"] = (next(sums) / param.numel()).sqrt()
        new_share = state["step"] ** group["decay_rate"]
        if param.ndim > 1:
            for name in ("exp_avg_sq_row", "exp_avg_sq_col"):
                means = next(sums) + group["eps"][0]
                state[name] = state.get(name, means).to(means).lerp(means, new_share)
        else:
            moments = _like(param, state, "exp_avg_sq")
            moments.lerp_(_wide(param.grad).square() + group["eps"][0], new_share)

    # Each direction is made twice, so that no more than one is held at a time.
    squares = _add_up([_direction(param, state).square().sum() for param, state in zip(params, states)], params[0])
    for param, state, square in zip(params, states, squares):
        rate = Adafactor._get_lr({**group, "scale_parameter": False}, state)
        rate = rate * state["RMS"].clamp(min=group["eps"][1]) if group["scale_parameter"] else rate
        excess = ((square / param.numel()).sqrt() / group["clip_threshold"]).clamp(min=1.0)
        update = _direction(param, state).mul_(rate / excess)
        if group["beta1"] is not None:
            update = _like(param, state, "exp_avg").lerp_(update, 1 - group["beta1"])
        param.to_local().copy_(_wide(param) * (1 - group["weight_decay"] * rate) - update)


def _like(param: Any, state: dict[str, Any], name: str) -> torch.Tensor:
    """This process's rows of a moment that has the shape of `param`, in at least float32."""
    dtype = torch.promote_types(param.dtype, torch.float32)
    state[name] = state[name].to(dtype) if name in state else torch.zeros_like(param, dtype=dtype)
    return state[name].to_local()
