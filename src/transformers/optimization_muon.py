"""Muon for a model's hidden matrices and AdamW for the rest, as one optimizer."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from .optimization_adamw_rms import (
    RMSScaledAdamW,
    batch_alike,
    is_sharded,
    local_shards,
    refuse_flattened_parameters,
    root_mean_squares,
)
from .optimization_spread import can_spread, over_mesh, over_replicas
from .pytorch_utils import Conv1D
from .trainer_optim_args import boolean, fraction, number, parse_typed_optim_args, positive
from .trainer_utils import check_target_module_exists


if TYPE_CHECKING:
    from .trainer_optimizer import OptimizerContext


# The odd quintic that Newton-Schulz applies to each singular value. These are `torch.optim.Muon`'s coefficients.
_QUINTIC = (3.4445, -4.7750, 2.0315)
# The weights that are best for singular values from 0.01 to 1, scaled so that those land between 0.64 and 1.26.
_HALLEY = (1.174, 67.39, 764.2)
# The RMS of a typical AdamW update, which Muon's is made to match (https://arxiv.org/abs/2502.16982).
_UPDATE_RMS = 0.2
# A matrix that starts at zero, as LoRA's second does, counts as having the library's usual `initializer_range`.
_SCALE_OF_ZEROS = 0.02
# How many elements to orthogonalize at once: about a CPU's cache, and a bound on a GPU's temporaries.
_CPU_BATCH, _DEVICE_BATCH = 2**20, 2**26
_MOST_LAPACK_ROWS = 40


@functools.cache
def _working_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 is precise enough and several times faster, except where it is emulated."""
    if device.type == "cpu":
        probes = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")
        is_usable = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
        native = is_usable and any(getattr(torch.cpu, name, bool)() for name in probes)
    else:
        native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float32


def orthogonalize(matrices: torch.Tensor, steps: int) -> torch.Tensor:
    """Bring the singular values of a stack of matrices close to 1, and keep their singular vectors."""
    linear, cubic, quintic = _QUINTIC
    x = matrices.to(_working_dtype(matrices.device))
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True, dtype=torch.float32).clamp_(min=1e-12).to(x.dtype)
    wide = x.shape[1] <= x.shape[2]
    for _ in range(steps):
        gram = torch.bmm(x, x.mT) if wide else torch.bmm(x.mT, x)
        factor = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        x = torch.baddbmm(x, factor, x, beta=linear) if wide else torch.baddbmm(x, x, factor, beta=linear)
    return x.to(matrices.dtype)


def _inverse(matrices: torch.Tensor) -> torch.Tensor:
    """Of positive definite matrices, half by half. LAPACK takes them in turn, and is slower than products of them all."""
    half = matrices.shape[1] // 2
    if matrices.shape[1] <= _MOST_LAPACK_ROWS:
        return torch.cholesky_inverse(torch.linalg.cholesky_ex(matrices.mT).L).mT
    first, side = _inverse(matrices[:, :half, :half]), matrices[:, :half, half:]
    solved = torch.bmm(first, side)
    last = _inverse(torch.baddbmm(matrices[:, half:, half:], side.mT, solved, alpha=-1))
    corner = torch.bmm(solved, last).neg_()
    inverse = matrices.new_empty(matrices.shape)
    inverse[:, :half, :half], inverse[:, :half, half:] = torch.baddbmm(first, corner, solved.mT, alpha=-1), corner
    inverse[:, half:, :half], inverse[:, half:, half:] = corner.mT, last
    return inverse


def orthogonalize_in_one_step(matrices: torch.Tensor) -> torch.Tensor:
    """
    Like `orthogonalize`, by one step of the weighted Halley iteration (Nakatsukasa, Bai and Gygi, 2010).

    A singular value `s` becomes `linear * s + rational * s / (1 + shift * s**2)`. That takes two products and the
    inverse of a well-conditioned matrix, where five Newton-Schulz iterations take fifteen products.
    """
    linear, rational, shift = _HALLEY
    x = matrices.float()
    wide = x.shape[1] <= x.shape[2]
    gram = torch.bmm(x, x.mT) if wide else torch.bmm(x.mT, x)
    trace = gram.diagonal(dim1=1, dim2=2).sum(1).clamp_(min=1e-24)[:, None, None]
    # A bound on the largest eigenvalue that is far tighter than the trace. Unless `x` is 0, the floor is not reached.
    bound = torch.linalg.matrix_norm(gram.div_(trace), keepdim=True).clamp_(min=1e-3)
    gram.mul_(shift / bound).diagonal(dim1=1, dim2=2).add_(1)
    factor = _inverse(gram).mul_(rational)
    factor.diagonal(dim1=1, dim2=2).add_(linear)
    factor.mul_((trace * bound).rsqrt_())
    return (torch.bmm(factor, x) if wide else torch.bmm(x, factor)).to(matrices.dtype)


class Muon(RMSScaledAdamW):
    """
    Muon, which orthogonalizes each matrix's momentum, for `matrices`, and AdamW for the other parameters. Muon's update
    is sized like AdamW's, so that one learning rate serves both.

    The update of `matrices` is that of `torch.optim.Muon(adjust_lr_fn="match_rms_adamw")`. Unlike it, this takes a whole
    model, works on all matrices of one shape at once, and avoids bfloat16 where that is slow.

    Args:
        params (`Iterable`):
            All the parameters, or their groups. They may be sharded as DTensors, as by FSDP2.
        matrices (`Iterable[torch.Tensor]`):
            Those of `params` that Muon updates, usually [`~Muon.hidden_matrices`].
        lr (`float`, *optional*, defaults to 0.001):
            The learning rate.
        momentum (`float`, *optional*, defaults to 0.95):
            The decay rate of the average gradient of `matrices`.
        nesterov (`bool`, *optional*, defaults to `True`):
            Whether to look ahead along that average.
        ns_steps (`int`, *optional*, defaults to 5):
            The number of Newton-Schulz iterations.
        scale_parameter (`bool`, *optional*, defaults to `False`):
            Whether `lr` is relative to each tensor's RMS, which T5 needs. `matrices` keep the RMS that they had at the
            first step, so their steps do not grow with them. The others are updated as by [`RMSScaledAdamW`].
        replicas (`torch.distributed.ProcessGroup`, *optional*):
            Processes that hold the same parameters and gradients, as under DDP. Each matrix is then orthogonalized by
            one of them, as it is by one of the processes that a DTensor is sharded over.
        halley (`bool`, *optional*, defaults to `False`):
            Whether to replace the Newton-Schulz iterations by one step of Halley's. It is for a CPU, where it takes a
            quarter of their time in float32.
        kwargs:
            `betas`, `eps`, `weight_decay` and `min_scale`, as for [`RMSScaledAdamW`].
    """

    # Neither is state, so a copy of the optimizer has these values.
    replicas: Any = None
    _turn = 0

    def __init__(
        self,
        params: Iterable[Any],
        matrices: Iterable[torch.Tensor],
        lr: float = 1e-3,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_steps: int = 5,
        scale_parameter: bool = False,
        replicas: Any = None,
        halley: bool = False,
        **kwargs: Any,
    ) -> None:
        if not 0 <= momentum < 1 or ns_steps < 1:
            raise ValueError(f"Muon needs 0 <= `momentum` < 1 and `ns_steps` >= 1: got {momentum} and {ns_steps}.")
        matrices = set(matrices)
        if any(matrix.ndim != 2 for matrix in matrices):
            raise ValueError("Each of Muon's `matrices` must have two dimensions. Leave the others to AdamW.")
        super().__init__(params, lr=lr, scale_parameter=scale_parameter, **kwargs)
        self.defaults.update(use_muon=False, momentum=momentum, nesterov=nesterov, ns_steps=ns_steps, halley=halley)
        self.replicas = replicas

        given, self.param_groups = self.param_groups, []
        for group in given:
            for use_muon in (True, False):
                chosen = [i for i, param in enumerate(group["params"]) if (param in matrices) == use_muon]
                lists = {key: [group[key][i] for i in chosen] for key in group.keys() & {"params", "param_names"}}
                if chosen:
                    self.param_groups.append({**self.defaults, **group, **lists, "use_muon": use_muon})

    @staticmethod
    def hidden_matrices(model: Any, target_modules: str | list[str] | None = None) -> list[torch.Tensor]:
        """
        Return the trainable weights of `model`'s linear layers, except its heads and any tied to an embedding.

        Args:
            model (`nn.Module`):
                The model. Its heads are its output embeddings and all that lies outside its `base_model`.
            target_modules (`str` or `list[str]`, *optional*):
                Keeps only the layers whose names match, in the manner of `optim_target_modules`.
        """
        tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
        head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
        excluded = {param for module in (*tables, head) if module is not None for param in module.parameters()}
        body = set(getattr(model, "base_model", model).modules())
        every = target_modules in (None, "all-linear", "all_linear")
        weights = (
            module.weight
            for name, module in model.named_modules()
            if isinstance(module, (nn.Linear, Conv1D))
            and module in body
            and (every or check_target_module_exists(target_modules, name))
        )
        return [weight for weight in dict.fromkeys(weights) if weight.requires_grad and weight not in excluded]

    def _step_group(self, group: dict[str, Any]) -> None:
        if not group["use_muon"]:
            return super()._step_group(group)
        self._turn = 0
        for params in batch_alike(group["params"], by_shape=True):
            if new := [param for param in params if not self.state[param]]:
                # The only wait for the device, and only at the first step.
                for param, rms in zip(new, root_mean_squares(new).tolist()):
                    self.state[param].update(momentum_buffer=torch.zeros_like(param), scale=rms or _SCALE_OF_ZEROS)
            size = max(1, (_CPU_BATCH if params[0].is_cpu else _DEVICE_BATCH) // params[0].numel())
            if is_sharded(params[0]):
                size *= params[0].device_mesh.size()  # type: ignore[attr-defined]
            elif self.replicas is not None:
                size *= self.replicas.size()
            for start in range(0, len(params), size):
                self._step_matrices(params[start : start + size], group)

    def _step_matrices(self, params: list[torch.Tensor], group: dict[str, Any]) -> None:
        states = [self.state[param] for param in params]
        grads = local_shards(param.grad for param in params)
        averages = local_shards(state["momentum_buffer"] for state in states)
        torch._foreach_lerp_(averages, grads, 1 - group["momentum"])
        directions = torch._foreach_lerp(grads, averages, group["momentum"]) if group["nesterov"] else averages

        def work(matrices: list[torch.Tensor]) -> list[torch.Tensor]:
            stack = torch.stack(matrices)
            # A state that was saved before there was a choice has no such key.
            return list(
                orthogonalize_in_one_step(stack) if group.get("halley") else orthogonalize(stack, group["ns_steps"])
            )

        if is_sharded(params[0]):
            updates = over_mesh(work, directions, params[0], self._turn)
        elif self.replicas is not None and can_spread(self.replicas, params[0].device):
            updates = over_replicas(work, directions, self.replicas, self._turn)
        else:
            updates = work(list(directions))
        self._turn += len(params)

        lr, weights = float(group["lr"]), local_shards(params)
        if group["scale_parameter"]:
            torch._foreach_mul_(updates, [max(state["scale"], group["min_scale"]) for state in states])
        if group["weight_decay"]:
            torch._foreach_mul_(weights, 1 - lr * group["weight_decay"])
        # An orthogonal matrix has an RMS of 1 / sqrt(its longer side).
        torch._foreach_add_(weights, updates, alpha=-lr * _UPDATE_RMS * math.sqrt(max(params[0].shape)))


_whole_number = number("a whole number, at least 1", lambda value: value >= 1 and value.is_integer())
_PARSERS = {
    "scale_parameter": boolean,
    "momentum": fraction,
    "nesterov": boolean,
    "ns_steps": lambda text: int(_whole_number(text)),
    "halley": boolean,
    "min_scale": positive,
}


def _is_replicated(ctx: Any) -> bool:
    """Whether Trainer will use plain DDP."""
    args, is_split = ctx.args, any(map(is_sharded, ctx.model.parameters()))
    is_plain = args.parallelism_config is None and not args.fsdp and not is_split
    return is_plain and args.parallel_mode.value == "distributed" and args.world_size > 1


def get_muon(ctx: OptimizerContext) -> tuple[Any, dict[str, Any]]:
    """[`Trainer`]'s handler of `optim="muon"`."""
    refuse_flattened_parameters(ctx, "muon")
    optim_args = parse_typed_optim_args("muon", ctx.optim_args, _PARSERS)
    if "min_scale" in optim_args and not optim_args.get("scale_parameter"):
        raise ValueError("`min_scale` has an effect only with `scale_parameter=True`. Add that, or remove it.")
    if "ns_steps" in optim_args and optim_args.get("halley"):
        raise ValueError("`halley=True` takes the place of the Newton-Schulz iterations. Remove it, or `ns_steps`.")
    if ctx.model is None:
        raise ValueError("`optim='muon'` needs the model, to find its hidden matrices.")
    matrices = Muon.hidden_matrices(ctx.model, ctx.args.optim_target_modules)
    if not matrices:
        raise ValueError(
            "`optim='muon'` found no trainable hidden linear layer with "
            f"`optim_target_modules={ctx.args.optim_target_modules!r}`. Change that, or use `optim='adamw_torch'`."
        )
    if _is_replicated(ctx):
        optim_args["replicas"] = torch.distributed.group.WORLD
    return Muon, {**ctx.optimizer_kwargs, **ctx.adam_kwargs, **optim_args, "matrices": matrices}
