"""Turns a loss that was averaged over one micro-batch into its share of the loss of the whole optimizer step."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..trainer_utils import unwrap_peft_model
from ..training_args import ParallelMode
from .loss_watch import LossWatch, declared_mean_loss
from .reduction import Counting, Reduction


if TYPE_CHECKING:
    from ..trainer import Trainer


def weigh_mean_loss(
    loss: torch.Tensor,
    inputs: Mapping[str, Any],
    num_items_in_batch: torch.Tensor | int,
    shifts_labels: bool = False,
    n_gpu: int = 1,
) -> torch.Tensor:
    """
    Returns what the model would have returned had it divided its summed loss by `num_items_in_batch`.

    Args:
        loss (`torch.Tensor`):
            The mean loss over the labels in `inputs`. Under `DataParallel`, one such mean for each replica.
        inputs (`Mapping[str, Any]`):
            The micro-batch.
        num_items_in_batch (`torch.Tensor` or `int`):
            The number of labels in all the micro-batches of this step, on all processes.
        shifts_labels (`bool`, *optional*, defaults to `False`):
            Whether the model skips the first label of each row.
        n_gpu (`int`, *optional*, defaults to 1):
            The number of `DataParallel` replicas.
    """
    if "shift_labels" in inputs:
        labels = inputs["shift_labels"]
    elif "labels" in inputs:
        labels = inputs["labels"][..., 1:] if shifts_labels else inputs["labels"]
    else:
        return loss

    counted = labels.ne(-100)
    if n_gpu > 1 and loss.dim() == 1:
        count = torch.stack([part.sum() for part in counted.chunk(n_gpu)])
    else:
        count = counted.sum()
    count = count.to(loss.device)
    total = torch.as_tensor(num_items_in_batch, device=loss.device).flatten()[0]
    return scale_loss(loss, count / total)


def scale_loss(loss: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """The mean over no labels is NaN, and merely multiplying that by a weight of zero would not remove it."""
    weight = weight.to(loss.device)
    return torch.where(weight > 0, loss, 0.0) * weight


def overrides(trainer: "Trainer", method: str) -> bool:
    """Whether a subclass, or the instance, has a `method` of its own."""
    return sum(method in vars(holder) for holder in (trainer, *type(trainer).__mro__)) > 1


class StepBatches:
    """
    The micro-batches that this process has for one optimizer step, or its one batch in evaluation.

    Args:
        trainer (`Trainer`):
            Whose step it is.
        batches (`Sequence[Mapping[str, Any]]`):
            The micro-batches. `index` says which of them is running.
        count (`torch.Tensor` or `int`, *optional*):
            The step's `num_items_in_batch`.
    """

    def __init__(self, trainer: "Trainer", batches: Sequence[Mapping[str, Any]], count: Any) -> None:
        self.batches, self.count, self.index = batches, count, 0
        args = trainer.args
        self.is_spread = bool(args.average_tokens_across_devices) and args.world_size > 1
        self.is_whole = len(batches) == 1 and not self.is_spread and args.n_gpu <= 1
        # Elsewhere a process computes its loss on only a part of its batch, or cannot send objects to the others.
        self.can_count = trainer.get_cp_size() * trainer.get_sp_size() == 1 and (
            not self.is_spread or args.parallel_mode == ParallelMode.DISTRIBUTED
        )
        self._weights: dict[Counting, torch.Tensor] = {}

    def weight(self, trainer: "Trainer", counting: Counting) -> torch.Tensor:
        """
        The running micro-batch's count over the mean count of the step's micro-batches. It is 1 if they are of several
        layouts, which could not make one batch. If the step is spread, all processes must make this call.
        """
        if counting not in self._weights:
            device = trainer.args.device
            found = [counting(batch) for batch in self.batches]
            counts = torch.stack([torch.as_tensor(0 if n is None else n).to(device, torch.float32) for n in found])
            misfits = counts.new_full((), sum(n is None for n in found))
            total, parts = torch.stack([counts.sum(), misfits]), len(found)
            if self.is_spread:
                total, parts = trainer.accelerator.gather(total[None]).sum(0), parts * trainer.args.world_size
            self._weights[counting] = torch.where(total[1] > 0, 1.0, counts * parts / total[0].clamp(min=1e-12))
        return self._weights[counting][self.index]


class ModelLossWeigher:
    """
    Weighs the loss of a model that is given `num_items_in_batch` and takes a plain mean all the same.

    Args:
        model (`nn.Module`):
            The model, without wrappers.
    """

    def __init__(self, model: nn.Module) -> None:
        self.calls = 0  # Those in which the model was given the count.
        self.forget(model)

    def forget(self, model: nn.Module) -> None:
        """The next forward pass is watched again, since the model may have been changed or replaced."""
        self.step: StepBatches | None = None
        self.is_trainers_step = False  # Whether Trainer's own `training_step` is in use, also by way of `super()`.
        # Given the model's loss and the weighed one, returns one of them. It is set by a caller that knows what becomes
        # of the result of `compute_loss`.
        self.choose: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None
        model = unwrap_peft_model(getattr(model, "_orig_mod", model))
        self.declared = declared_mean_loss(model)
        if self.declared is None and getattr(model, "accepts_loss_kwargs", False):
            self.declared = False
        advice = "Set `returns_mean_loss` on the model: `True` for a mean over its labels, `False` to leave it alone."
        self.watch = LossWatch(type(model).__name__, advice)

    def forward(self, trainer: "Trainer", model: nn.Module, inputs: Any, count: Any) -> tuple[Any, Reduction | None]:
        """The model's outputs, and how their loss is reduced if that matters."""
        if count is None or not trainer.model_accepts_loss_kwargs:
            return model(**inputs), None
        self.calls += 1
        step = self._step_of(count)
        is_own_loss = trainer.compute_loss_func is None and trainer.label_smoother is None
        if not is_own_loss or trainer.loss_is_scaled_for_ga is False or (step is not None and step.is_whole):
            return model(**inputs), None
        if self.declared is not None:
            return model(**inputs), Reduction("mean" if self.declared else "scaled")
        together = step is not None and step.is_spread and self._can_count(trainer, step)
        return self.watch.run(_call, model, inputs, count, step.batches if step else (), trainer.args.device, together)

    def weigh(
        self, trainer: "Trainer", loss: torch.Tensor, reduction: Reduction | None, inputs: Any, count: Any
    ) -> torch.Tensor:
        """What the model would have returned had it divided a sum by the count of the whole step."""
        if reduction is None or reduction.kind != "mean":
            return loss
        step, counting, shifts = self._step_of(count), reduction.counting, trainer._loss_shifts_labels
        is_counted = counting is None or counting == Counting("labels", "labels", counting.ndim, shifted=shifts)
        if not is_counted and counting is not None and step is not None and self._can_count(trainer, step):
            parts = len(step.batches) * (trainer.args.world_size // trainer.get_tp_size() if step.is_spread else 1)
            return self.pass_on(trainer, loss, scale_loss(loss, step.weight(trainer, counting) / parts))
        # Trainer's count of labels has to do. It is also the number of targets of a regression.
        is_regression = (
            counting is not None and counting.unit == "elements" and inputs[counting.key].is_floating_point()
        )
        if reduction.is_users and not (is_counted or is_regression):
            return loss
        return self.pass_on(trainer, loss, weigh_mean_loss(loss, inputs, count, shifts, trainer.args.n_gpu))

    def pass_on(self, trainer: "Trainer", loss: torch.Tensor, weighed: torch.Tensor) -> torch.Tensor:
        """`weighed`, unless a subclass may go on to train on something else than the result of `compute_loss`."""
        if self.choose is not None:
            return self.choose(loss, weighed)
        has_own_step = overrides(trainer, "training_step") and not self.is_trainers_step
        return loss if loss.requires_grad and (has_own_step or overrides(trainer, "compute_loss")) else weighed

    def _step_of(self, count: Any) -> StepBatches | None:
        """`None` if `compute_loss` was called with a count of the caller's own."""
        return self.step if self.step is not None and self.step.count is count else None

    @staticmethod
    def _can_count(trainer: "Trainer", step: StepBatches) -> bool:
        # A subclass may call `compute_loss` on only some processes, which must then not wait for the others.
        return (
            step.can_count and trainer.args.n_gpu <= 1 and not (step.is_spread and overrides(trainer, "compute_loss"))
        )


def _call(model: nn.Module, inputs: Any) -> Any:
    return model(**inputs)
