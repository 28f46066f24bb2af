"""Watches a forward pass, without changing it, to see how its loss is reduced to one number."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary


# What a tensor may be computed from, beside the keys of the batch. `SHIFTED` marks integers cut to `[..., 1:]`.
COUNT, WEIGHTS, SHIFTED = "<count>", "<weights>", "<shifted>"

_DIVISIONS = {"div", "divide", "true_divide", "truediv", "itruediv"}
_PRODUCTS = {"mul", "multiply", "imul", "rmul"}
_READS = {"item", "int", "float", "index", "tolist", "numpy", "array", "data_ptr"}


@dataclass(frozen=True, eq=False)
class Term:
    """
    One addend of a loss.

    Args:
        kind (`str`):
            `"mean"` or `"sum"` over the batch; `"scaled"` by `num_items_in_batch`; `"constant"`, which does not depend
            on the batch; `"total"`, a bare `.sum()` whose addends may have been divided before; or `"ratio"`, a sum
            divided by a number of unknown origin.
        items (`torch.Tensor` or `float`):
            What a mean or ratio was divided by.
        sources (`frozenset[str]`):
            What decided which items count.
        ignore_index (`int`, *optional*):
            That of a cross-entropy.
        class_weights (`torch.Tensor`, *optional*):
            Those of a cross-entropy.
    """

    kind: Literal["mean", "sum", "scaled", "constant", "total", "ratio"]
    items: torch.Tensor | float = 0
    sources: frozenset[str] = frozenset()
    ignore_index: int | None = None
    class_weights: torch.Tensor | None = None


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)


def _drops_first(index: Any) -> bool:
    last = index[-1] if isinstance(index, tuple) and index else None
    return isinstance(last, slice) and isinstance(last.start, int) and last.start == 1


class LossTrace(TorchFunctionMode):
    """
    While active, notes what each tensor is computed from, and for each scalar the reductions that led to it.

    Args:
        inputs (`Mapping[str, Any]`):
            The batch.
        count (`torch.Tensor` or `int`, *optional*):
            The `num_items_in_batch` that the forward pass is given.
    """

    def __init__(self, inputs: Mapping[str, Any], count: torch.Tensor | int | None) -> None:
        super().__init__()
        self._sources, self._terms = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        for key, value in {**inputs, COUNT: count}.items():
            for tensor in _tensors(value):
                self._sources[tensor] = self.sources(tensor) | {str(key)}
        # A Python number cannot be followed, so from then on any factor may be the count.
        self._count_is_number = isinstance(count, (int, float))
        self.divisors: set[float] = set()
        self.has_gaps = False

    def sources(self, value: Any) -> frozenset[str]:
        """What the tensors in `value` were computed from."""
        found: set[str] = set()
        for tensor in _tensors(value):
            found.update(self._sources.get(tensor, ()))
            if tensor.requires_grad or isinstance(tensor, torch.nn.Parameter):
                found.add(WEIGHTS)
        return frozenset(found)

    def terms(self, value: Any) -> tuple[Term, ...]:
        """The reductions that the tensors in `value` are made of."""
        return tuple(dict.fromkeys(term for tensor in _tensors(value) for term in self._terms.get(tensor, ())))

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if torch.compiler.is_compiling():
            self.has_gaps = True
            return result
        try:
            self._note(getattr(func, "__name__", "").strip("_"), args, kwargs, result)
        except Exception:  # Tensors of any subclass pass through here, and watching must not stop the model.
            self.has_gaps = True
        return result

    def _note(self, name: str, args: tuple, kwargs: dict, result: Any) -> None:
        outputs = list(_tensors(args[0] if name == "setitem" else result))
        if not outputs:
            self._count_is_number |= name in _READS and COUNT in self.sources(args)
            return
        sources = self.sources((args, kwargs))
        if name == "getitem" and not args[0].is_floating_point() and _drops_first(args[1]):
            sources |= {SHIFTED}
        terms = self._reduce(name, args, kwargs, outputs[0], sources)
        if COUNT in sources and not terms and outputs[0].numel() == 1:
            terms = (Term("scaled"),)
        for tensor in outputs:
            self._sources[tensor], self._terms[tensor] = sources, terms

    def _reduce(
        self, name: str, args: tuple, kwargs: dict, output: torch.Tensor, sources: frozenset[str]
    ) -> tuple[Term, ...]:
        operands = list(_tensors((args, kwargs)))
        is_loss_function = isinstance(kwargs.get("reduction"), str)
        if output.ndim == 0 and (is_loss_function or (name in ("mean", "sum") and not self.terms(operands))):
            if COUNT in sources:
                return (Term("scaled"),)
            if sources <= {WEIGHTS}:
                return (Term("constant"),)
            if is_loss_function:
                return (self._loss_term(name, args, kwargs),)
            return (Term("mean", operands[0].numel(), sources) if name == "mean" else Term("total"),)
        if output.dtype == torch.bool or any(tensor.numel() != 1 and not self.terms(tensor) for tensor in operands):
            return ()
        if name in _DIVISIONS | _PRODUCTS and len(args) == 2:
            return self._rescale(*args, divides=name in _DIVISIONS)
        return self.terms(operands)

    def _loss_term(self, name: str, args: tuple, kwargs: dict) -> Term:
        """For the functions of `torch.nn.functional` that take a `reduction`."""
        if kwargs["reduction"] == "sum" or kwargs.get("size_average") is False:
            return Term("sum")
        scores, target = args[:2]
        if name == "ctc_loss":
            return Term("mean", scores.shape[1])
        if kwargs["reduction"] == "batchmean":
            return Term("mean", len(scores), self.sources(target))
        if "ignore_index" not in kwargs or target.is_floating_point():
            return Term("mean", target.numel(), self.sources(target))
        kept, weights = target[target != kwargs["ignore_index"]], kwargs.get("weight")
        items = kept.numel() if weights is None else weights[kept].double().sum()
        return Term("mean", items, self.sources(target), kwargs["ignore_index"], weights)

    def _rescale(self, left: Any, right: Any, divides: bool) -> tuple[Term, ...]:
        is_number = not isinstance(right, torch.Tensor)
        if is_number and right == 0:
            return ()
        if self._count_is_number or COUNT in self.sources(right):
            # Whatever `right` holds beside the count stays as it is, if `left` is only a coefficient.
            return (Term("scaled"),) if self._count_is_number or self.terms(left) else self.terms(right)
        if COUNT in self.sources(left) and self.terms(right):
            return (Term("scaled"),)
        if not divides:
            return self.terms((left, right))
        if is_number and any(term.kind == "mean" for term in self.terms(left)):
            self.divisors.add(right)
        # A divisor that was itself added up here is a count of something in this batch.
        quotient = Term(
            "mean" if self.terms(right) else "ratio",
            right if is_number else right.detach().clone(),
            self.sources(right),
        )
        if is_number:
            quotient = replace(quotient, sources=self.sources(left))
        return tuple(quotient if term.kind in ("sum", "total") else term for term in self.terms(left))
