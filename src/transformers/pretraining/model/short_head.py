"""
The fast step of a masked or a causal model, in which the logits of a batch are never all held. A masked model's head
gets only the places that have a label, and a causal model's goes through the vocabulary in slices. The GELU of
GPT-2 and BigBird, which they spell out in eight operations, is taken in one.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from ...activations import NewGELUActivation
from ...loss.loss_chunked import IGNORE_INDEX, chunked_cross_entropy, z_loss_of_logits
from ...utils.cpu_memory import keep_freed_memory
from ..families import family_of_config, plain_outline


# So few are not worth computing twice, as the chunked loss does.
_MOST_KEPT_LOGITS = 2**23
_SCORED_AT_ONCE = 2**24
_FUSED_GELU = functools.partial(F.gelu, approximate="tanh")


@dataclass(frozen=True)
class ShortHead:
    """`modules` are the model's children that take its hidden states to its logits, in their order."""

    modules: tuple[str, ...]
    is_causal: bool
    z_loss: float
    compile: bool

    def _logits(self, model: Any, hidden: torch.Tensor) -> torch.Tensor:
        return functools.reduce(lambda states, name: getattr(model, name)(states), self.modules, hidden).float()

    def run(self, model: Any, input_ids: torch.Tensor, mask: Any, labels: torch.Tensor, by_token: bool) -> dict:
        """The mean `loss` or, `by_token`, the `nats` and the `guesses` at each place that predicts a label."""
        if self.is_causal:
            labels = F.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX)
        # This waits for a GPU, so it comes before the GPU has been given the model's work.
        places = slice(None) if self.is_causal else labels.flatten().ne(IGNORE_INDEX).nonzero()[:, 0]
        no_cache = {"use_cache": False} if self.is_causal else {}
        hidden = model.base_model(input_ids=input_ids, attention_mask=mask, **no_cache)[0].flatten(0, 1)[places]
        if not by_token:
            return {"loss": self._loss(model, hidden, labels.flatten()[places])}
        # Under FSDP, every process must call the head equally often.
        parts = labels.numel() * model.config.vocab_size // _SCORED_AT_ONCE + 1
        found = []
        for states, targets in zip(hidden.tensor_split(parts), labels.flatten()[places].tensor_split(parts)):
            logits = self._logits(model, states)
            found.append((F.cross_entropy(logits, targets, reduction="none"), logits.argmax(1)))
        scores = {}
        for name, values in zip(("nats", "guesses"), map(torch.cat, zip(*found))):
            scores[name] = values.new_zeros(labels.shape)
            scores[name].view(-1)[places] = values
        return scores

    def _loss(self, model: Any, hidden: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        if hidden.is_cpu and not torch.compiler.is_compiling():
            keep_freed_memory()
        weight = model.get_output_embeddings().weight
        # If a wrapping policy of the user's has sharded the head by itself, only a call gathers it.
        if self.is_causal and len(labels) * len(weight) > _MOST_KEPT_LOGITS and not hasattr(weight, "device_mesh"):
            compile = self.compile and not getattr(model, "_is_replica", False)
            return chunked_cross_entropy(hidden, weight, labels, self.z_loss, compile=compile)
        logits = self._logits(model, hidden)
        loss = F.cross_entropy(logits, labels, reduction="sum") / labels.ne(IGNORE_INDEX).sum().clamp(min=1)
        return loss + self.z_loss * z_loss_of_logits(logits, labels) if self.z_loss else loss


def _head_layout(model: nn.Module, names: tuple[str, ...]) -> list[Any]:
    return [
        (type(each), bool(each._forward_hooks or each._forward_pre_hooks), list(dict(each.named_parameters())))
        for name in names
        for each in getattr(model, name).modules()
    ]


def fits_short_head(model: Any) -> bool:
    """Whether its `forward`, its head and its loss are the library's. The layers below may be the user's own."""
    names = family_of_config(model.config).head
    if not names or (plain := plain_outline(model.config)) is None or "_loss_function" in vars(model):
        return False
    is_inherited = all(
        getattr(type(model), each) is getattr(type(plain), each) for each in ("forward", "loss_function")
    )
    is_own_forward = "forward" in vars(model) and "short_head" not in vars(model)
    return is_inherited and not is_own_forward and _head_layout(model, names) == _head_layout(plain, names)


def _with_short_head(ordinary: Callable[..., Any]) -> Callable[..., Any]:
    # `generate` and `Trainer` read the signature.
    @functools.wraps(ordinary)
    def forward(model: Any, *args: Any, by_token: bool = False, **inputs: Any) -> Any:
        inputs.pop("num_items_in_batch", None)
        is_plain = not args and inputs.keys() - {"attention_mask"} == {"input_ids", "labels"}
        if not (is_plain and (model.training or by_token)):
            return ordinary(model, *args, **inputs)
        return model.short_head.run(
            model, inputs["input_ids"], inputs.get("attention_mask"), inputs["labels"], by_token
        )

    return forward


def _replicate(model: Any) -> Any:
    """`DataParallel` would leave a replica's `forward` bound to the original."""
    replica = type(model)._replicate_for_data_parallel(model)
    replica.forward = MethodType(_with_short_head(type(model).forward), replica)
    return replica


def use_short_head(model: Any, z_loss: float = 0.0, compile: bool = False) -> None:
    """
    From now on, a training call of a model that `fits_short_head` returns only the mean loss. It is still a call of
    the model itself, which DDP and FSDP need.
    """
    family = family_of_config(model.config)
    model.short_head = ShortHead(family.head, family.architecture.predicts == "next", z_loss, compile)
    model.returns_mean_loss = model.reads_output_weight = True
    model.forward = MethodType(_with_short_head(type(model).forward), model)
    model._replicate_for_data_parallel = MethodType(_replicate, model)
    for module in model.modules():
        if type(module) is NewGELUActivation:
            vars(module).setdefault("forward", _FUSED_GELU)


def drop_short_head(model: Any) -> None:
    if "short_head" in vars(model):
        del model.short_head, model.returns_mean_loss, model.reads_output_weight
        del model.forward, model._replicate_for_data_parallel
    for module in model.modules():
        if vars(module).get("forward") is _FUSED_GELU:
            del module.forward
