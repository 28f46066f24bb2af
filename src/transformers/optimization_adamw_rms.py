"""AdamW with each tensor's step in proportion to that tensor's root mean square."""

from __future__ import annotations

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from .trainer_optim_args import boolean, parse_typed_optim_args, positive


if TYPE_CHECKING:
    from .trainer_optimizer import OptimizerContext


_WHAT_WORKS = "Use DDP or FSDP2, or `optim='adamw_torch'` with a rate that suits it."


def is_sharded(tensor: torch.Tensor) -> bool:
    # Nothing can be a DTensor before its module is imported, and importing it is slow.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_shards(tensors: Iterable[Any]) -> list[torch.Tensor]:
    """Return the part of each tensor that this rank holds, which is all of it unless it is a DTensor."""
    return [tensor.to_local() if is_sharded(tensor) else tensor for tensor in tensors]


def batch_alike(params: Iterable[Any], by_shape: bool = False) -> Iterator[list[torch.Tensor]]:
    """Yield the parameters that have a gradient, in lists that one multi-tensor operation can take."""
    batches = defaultdict(list)
    for param in params:
        if param.grad is None:
            continue
        if param.grad.is_sparse or param.is_complex():
            raise ValueError("This optimizer needs dense, real gradients. Use `sparse=False` in embeddings.")
        layout = (param.device_mesh, param.placements) if is_sharded(param) else None
        batches[param.device, param.dtype, layout, param.shape if by_shape else None].append(param)
    yield from batches.values()


def root_mean_squares(params: list[Any]) -> torch.Tensor:
    """Return the RMS of each whole tensor in one list of `batch_alike`, without waiting for the device."""
    first = params[0]
    norms = torch._foreach_norm(local_shards(params), 2, dtype=torch.promote_types(first.dtype, torch.float32))
    torch._foreach_div_(norms, [math.sqrt(max(param.numel(), 1)) for param in params])
    rms = torch.stack(norms)
    if not is_sharded(first):
        return rms

    from torch.distributed.tensor import DTensor, Partial

    placements = [placement if placement.is_replicate() else Partial() for placement in first.placements]
    return DTensor.from_local(rms.square(), first.device_mesh, placements).full_tensor().sqrt().to(rms.device)


class RMSScaledAdamW(Optimizer):
    """
    AdamW whose learning rate is relative: each tensor's step is multiplied by that tensor's root mean square, as in
    [`Adafactor`]. This suits models such as T5, whose tensors start at scales a hundred times apart. Learning rates
    are therefore larger than AdamW's, around 0.02.

    Args:
        params (`Iterable`):
            The parameters, or their groups. They may be sharded as DTensors, as by FSDP2.
        lr (`float`, *optional*, defaults to 0.02):
            The learning rate, as a share of each tensor's RMS.
        betas (`tuple[float, float]`, *optional*, defaults to `(0.9, 0.999)`):
            The decay rates of the averages of the gradient and of its square.
        eps (`float`, *optional*, defaults to 1e-08):
            Added to the denominator.
        weight_decay (`float`, *optional*, defaults to 0.0):
            Each step shrinks the weights by the share `lr * weight_decay`, whatever their RMS.
        min_scale (`float`, *optional*, defaults to 0.001):
            The least RMS to scale by, which lets a tensor move away from zero.
        scale_parameter (`bool`, *optional*, defaults to `True`):
            `False` gives plain AdamW.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 0.02,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        min_scale: float = 1e-3,
        scale_parameter: bool = True,
    ) -> None:
        if not (lr >= 0 and eps >= 0 and weight_decay >= 0):
            raise ValueError(f"`lr`, `eps` and `weight_decay` cannot be negative: got {lr}, {eps}, {weight_decay}.")
        if not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"Both `betas` must be at least 0 and less than 1: got {betas}.")
        if not min_scale > 0:
            raise ValueError(f"`min_scale` must be positive: got {min_scale}.")
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "min_scale": min_scale, "scale_parameter": scale_parameter})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # torch adds keys of its own to `defaults`, and schedulers add theirs to the groups.
        own = {"min_scale", "use_muon"}
        if any(own & group.keys() != own & self.param_groups[0].keys() for group in state_dict["param_groups"]):
            raise ValueError(
                f"This optimizer state was not saved by {type(self).__name__}. Resume with the `optim` that wrote the "
                "checkpoint, or load only its model to start a new run."
            )
        super().load_state_dict(state_dict)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters once, and return the result of `closure` if there is one."""
        loss = None if closure is None else torch.enable_grad()(closure)()
        for group in self.param_groups:
            self._step_group(group)
        return loss

    def _step_group(self, group: dict[str, Any]) -> None:
        for params in batch_alike(group["params"]):
            states = [self.state[param] for param in params]
            for param, state in zip(params, states):
                if not state:
                    state.update(step=0, exp_avg=torch.zeros_like(param), exp_avg_sq=torch.zeros_like(param))
                state["step"] += 1
            scales = root_mean_squares(params).clamp_(min=group["min_scale"]) if group["scale_parameter"] else None
            tensors = [
                local_shards(params),
                local_shards(param.grad for param in params),
                local_shards(state["exp_avg"] for state in states),
                local_shards(state["exp_avg_sq"] for state in states),
            ]
            fused = tensors[0][0].is_cpu and all(each.is_contiguous() for kind in tensors for each in kind)
            update = _update_fused if fused else _update_foreach
            update(tensors, [state["step"] for state in states], scales, group)


def _update_fused(
    tensors: list[list[torch.Tensor]], steps: list[int], scales: torch.Tensor | None, group: dict[str, Any]
) -> None:
    """One pass over each tensor, by torch's AdamW kernel. It needs each scale on the host, so it is for CPUs."""
    host_scales = [1.0] * len(steps) if scales is None else scales.tolist()
    counters = torch.tensor(steps, dtype=torch.float32, device="cpu")
    for param, grad, mean, square, step, scale in zip(*tensors, counters, host_scales):
        torch._fused_adamw_(
            [param],
            [grad],
            [mean],
            [square],
            [],
            [step],
            lr=float(group["lr"]) * scale,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"] / scale,
            eps=group["eps"],
            amsgrad=False,
            maximize=False,
        )


def _update_foreach(
    tensors: list[list[torch.Tensor]], steps: list[int], scales: torch.Tensor | None, group: dict[str, Any]
) -> None:
    """Multi-tensor operations that leave the scales on the device."""
    params, grads, means, squares = tensors
    lr, (beta1, beta2) = float(group["lr"]), group["betas"]
    torch._foreach_lerp_(means, grads, 1 - beta1)
    torch._foreach_mul_(squares, beta2)
    torch._foreach_addcmul_(squares, grads, grads, 1 - beta2)

    # The bias corrections are folded into scalars, which saves a pass over the tensors.
    corrections = [math.sqrt(1 - beta2**step) for step in steps]
    denominators = torch._foreach_sqrt(squares)
    torch._foreach_add_(denominators, [group["eps"] * correction for correction in corrections])
    if scales is not None:
        torch._foreach_div_(denominators, scales.unbind())
    if group["weight_decay"]:
        torch._foreach_mul_(params, 1 - lr * group["weight_decay"])
    rates = [-lr * correction / (1 - beta1**step) for correction, step in zip(corrections, steps)]
    torch._foreach_addcdiv_(params, means, denominators, rates)


def refuse_flattened_parameters(ctx: OptimizerContext, optim: str) -> None:
    """DeepSpeed and FSDP1 hand the optimizer slices of flat buffers, which have neither a tensor's shape nor its RMS."""
    modules = ctx.model.modules() if ctx.model is not None else ()
    is_fsdp1 = (ctx.args.fsdp_plugin_args or {}).get("fsdp_version") == 1
    is_fsdp1 = is_fsdp1 or any(type(module).__name__ == "FullyShardedDataParallel" for module in modules)
    if ctx.args.deepspeed_plugin is not None or is_fsdp1:
        raise ValueError(f"`optim={optim!r}` needs whole tensors, which DeepSpeed and FSDP1 flatten. {_WHAT_WORKS}")


def refuse_deepspeeds_optimizer(args: Any) -> None:
    """With an `"optimizer"` section, DeepSpeed passes over `optim`, and takes a rate that was meant for that."""
    optim = getattr(args.optim, "value", args.optim)
    scaling = dict(item.partition("=")[::2] for item in (args.optim_args or "").replace(" ", "").split(","))
    is_scaled = optim == "adafactor" and boolean(scaling.get("scale_parameter", "false"))
    if is_scaled or optim in ("muon", "adamw_rms"):
        raise ValueError(
            f"DeepSpeed would run `optim={optim!r}` on flat buffers, or give its learning rate to the optimizer in its "
            f"own config. {_WHAT_WORKS}"
        )


def get_adamw_rms(ctx: OptimizerContext) -> tuple[Any, dict[str, Any]]:
    """[`Trainer`]'s handler of `optim="adamw_rms"`."""
    refuse_flattened_parameters(ctx, "adamw_rms")
    optim_args = parse_typed_optim_args("adamw_rms", ctx.optim_args, {"min_scale": positive})
    return RMSScaledAdamW, {**ctx.optimizer_kwargs, **ctx.adam_kwargs, **optim_args}
