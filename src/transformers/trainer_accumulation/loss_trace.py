"""Watches a forward pass, without changing it, to see how its loss is reduced to one number."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any, Literal

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary


# What a tensor may be computed from, beside the keys of the batch. `UNSEEN` is compiled code or another thread.
COUNT, WEIGHTS, UNSEEN = "<count>", "<weights>", "<unseen>"
# Integers were cut to `[..., 1:]`, or in another way; a mask picked items; rows were dropped, pooled or rescaled.
SHIFTED, CUT, PICKED, MIXED = "<shifted>", "<cut>", "<picked>", "<mixed>"

# Between a reduction and the loss, only these are known. Whatever else is done there makes the loss unknown.
_COPIES = {"to", "cuda", "float", "type_as", "clone", "contiguous", "view", "reshape", "squeeze", "unsqueeze"}
_ADDITIONS = {"add", "iadd", "radd", "sub", "isub", "rsub", "neg", "stack", "sum"}
_PRODUCTS = {"mul", "multiply", "imul", "rmul"}
_DIVISIONS = {"div", "divide", "true_divide", "truediv", "itruediv"}

_SIZES = {"len", "size", "numel", "nelement"}
_READS = {"item", "int", "float", "index", "tolist", "numpy", "array", "data_ptr"}
_ALONG_A_DIMENSION = {"sum", "mean", "amax", "amin", "max", "min", "std", "var", "prod", "logsumexp", "cumsum"}
_ROUTER_LOSSES = {"load_balancing_loss_func", "router_z_loss_func"}


@dataclass(frozen=True, eq=False)
class Term:
    """
    One addend of a loss.

    Args:
        kind (`str`):
            `"mean"` or `"sum"` over the batch; `"scaled"` by `num_items_in_batch`; `"constant"`, which does not depend
            on the batch; the `"router"` loss of a mixture of experts; `"total"`, a bare `.sum()` whose addends may
            have been divided before; or `"ratio"`, a sum divided by a number that may be a count.
        items (`torch.Tensor` or `float`):
            What a mean or ratio was divided by.
        sources (`frozenset[str]`):
            What decided which items count.
        ignore_index (`int`, *optional*):
            That of a cross-entropy.
        class_weights (`torch.Tensor`, *optional*):
            Those of a cross-entropy.
        is_users (`bool`, *optional*, defaults to `False`):
            Whether code outside the library has made or rescaled it.
    """

    kind: Literal["mean", "sum", "scaled", "constant", "router", "total", "ratio"]
    items: torch.Tensor | float = 0
    sources: frozenset[str] = frozenset()
    ignore_index: int | None = None
    class_weights: torch.Tensor | None = None
    is_users: bool = False


def is_library(module_name: str | None) -> bool:
    """Whether code in that module is known not to hide the size of a batch in the factors of a loss."""
    return (module_name or "").partition(".")[0] in ("transformers", "torch", "accelerate", "peft")


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)


def _caller() -> FrameType:
    """The code that asked torch for the running operation."""
    frame: Any = inspect.currentframe()
    while frame.f_back and (frame.f_globals is globals() or frame.f_globals.get("__name__", "").startswith("torch.")):
        frame = frame.f_back
    return frame


def _is_literal(number: Any, caller: FrameType) -> bool:
    return any(number is literal for literal in caller.f_code.co_consts)


def _marks(name: str, args: tuple, kwargs: dict, is_users: bool) -> set[str]:
    """What an operation does to the items of its first argument."""
    index = () if name != "getitem" else args[1] if isinstance(args[1], tuple) else (args[1],)
    if name in ("masked_select", "nonzero") or any(part.dtype == torch.bool for part in _tensors(index)):
        return {PICKED}
    marks = set()
    if len(index) > 1 and isinstance(index[-1], (int, slice)) and not args[0].is_floating_point():
        if getattr(index[-1], "start", None) == 1:
            marks.add(SHIFTED)
        if is_users and index[-1] not in (slice(1, None), slice(None)):
            marks.add(CUT)
    dim = kwargs.get("dim", args[1] if len(args) > 1 and name not in ("split", "chunk") else 0)
    cuts_rows = bool(index) and isinstance(index[0], (int, slice)) and index[0] != slice(None)
    joins_rows = name in _ALONG_A_DIMENSION | {"unbind", "split", "chunk", "narrow", "select"} and any(
        isinstance(each, int) and each in (0, -args[0].ndim) for each in (dim if isinstance(dim, tuple) else [dim])
    )
    return marks | {MIXED} if is_users and (cuts_rows or joins_rows) else marks


class LossTrace(TorchFunctionMode):
    """
    While active, notes what each tensor is computed from, and for each scalar the reductions that it adds up.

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
        self._rows = {len(tensor) for tensor in _tensors(inputs) if tensor.ndim}
        # A Python number cannot be followed. Once the count is one, any factor may be the count, and once the user's
        # code has read a number off the batch, any factor may depend on it. `_numbers` says what each was.
        self._count_is_number = isinstance(count, (int, float))
        self._lists = {key for key, value in inputs.items() if isinstance(value, (list, tuple))}
        self._numbers: dict[float, set[str]] = {len(inputs[key]): {"size"} for key in self._lists}
        self._numbers |= {value: {"value"} for value in inputs.values() if type(value) in (int, float)}
        self._widths: set[int] = set()  # Sizes other than the first, which do not depend on the number of rows.
        self.divisors: set[float] = set()
        self.has_gaps = self.has_branches = False

    def sources(self, value: Any) -> frozenset[str]:
        """What the tensors in `value` were computed from."""
        found: set[str] = set()
        for tensor in _tensors(value):
            found.update(self._sources.get(tensor, ()))
            if tensor.requires_grad or isinstance(tensor, torch.nn.Parameter):
                found.add(WEIGHTS)
            if tensor.grad_fn is not None and tensor not in self._sources:
                found.update([UNSEEN] if tensor.ndim > 1 else [UNSEEN, MIXED])  # A vector may hold several losses.
        return frozenset(found)

    def terms(self, value: Any) -> tuple[Term, ...] | None:
        """The reductions that the tensors in `value` add up, or `None` if one of them is anything else."""
        found: list[Term] = []
        for tensor in _tensors(value):
            sources = self.sources(tensor) - {SHIFTED, CUT, PICKED}
            if self._terms.get(tensor):
                found += self._terms[tensor]
            elif tensor.numel() != 1 or sources - {WEIGHTS}:
                return None
            elif sources:
                found.append(Term("constant"))
        return tuple(dict.fromkeys(found))

    def _kinds(self, value: Any) -> set[str]:
        return {term.kind for term in self.terms(value) or ()}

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
        caller = _caller()
        is_users = not is_library(caller.f_globals.get("__name__"))
        sources = self.sources((args, kwargs))
        outputs = list(_tensors(args[0] if name == "setitem" else result))
        if not outputs:
            if name in _READS | _SIZES or isinstance(result, torch.Size):
                self._note_number(name, args, result, sources, is_users)
            return

        terms: tuple[Term, ...] | None = None
        if not is_users and caller.f_code.co_name in _ROUTER_LOSSES:
            terms = (Term("router"),) if outputs[0].ndim == 0 else None
        elif sources - {WEIGHTS}:
            terms = self._reduce(name, args, kwargs, outputs[0], caller) or None
        if terms is None and COUNT in sources and WEIGHTS not in sources:
            terms = (Term("scaled"),)
        if terms is None:
            sources |= _marks(name, args, kwargs, is_users and bool(sources - {WEIGHTS} - self._lists))
            if is_users and self._mixes(name, args, kwargs, outputs[0], caller):
                sources |= {MIXED}
                self.has_branches |= name in ("lt", "le", "gt", "ge") and WEIGHTS in sources and outputs[0].ndim == 0
            if name == "linear" and outputs[0].ndim > 1 and len(outputs[0]) in self._rows:
                sources -= {MIXED, CUT, PICKED}  # That was inside the model, which goes on with all rows.
        elif is_users and name not in _COPIES:
            terms = tuple(replace(term, is_users=True) for term in terms)
        for tensor in outputs:
            self._sources[tensor], self._terms[tensor] = sources, terms

    def _note_number(self, name: str, args: tuple, result: Any, sources: frozenset[str], is_users: bool) -> None:
        if COUNT in sources:
            self._count_is_number |= WEIGHTS not in sources and not isinstance(result, torch.Size)
        elif is_users and sources - {WEIGHTS}:
            if isinstance(result, torch.Size):
                self._widths.update(result[1:])
                name, result = "len", result[0] if result else 1
            if name == "size" and args[1:] and args[1] % args[0].ndim:
                self._widths.add(result)
            elif name in _SIZES and PICKED not in sources:
                self._numbers.setdefault(result, set()).add("size")
            else:
                is_count = WEIGHTS not in sources and (name in _SIZES or self._kinds(args[0]) == {"total"})
                number = result if isinstance(result, (int, float)) else 0
                self._numbers.setdefault(number, set()).add("count" if is_count else "value")

    def _mixes(self, name: str, args: tuple, kwargs: dict, output: torch.Tensor, caller: FrameType) -> bool:
        """Whether an operation makes or applies a number that belongs to the whole batch, or picks items unforeseeably."""
        if PICKED in _marks(name, args, kwargs, False):
            mask = self.sources(list(_tensors(args))[-1])
            return not mask or WEIGHTS in mask
        if name in _PRODUCTS | _DIVISIONS and not all(self._is_constant(each, caller) for each in args):
            numbers = [each for each in args if isinstance(each, (int, float)) and each]
            if output.ndim == 0 or any({each, 1 / each} & self._numbers.keys() for each in numbers):
                return True
        of_batch = [tensor for tensor in _tensors(args) if self.sources(tensor) - {WEIGHTS} - self._lists]
        is_copy = name in _COPIES or name.endswith("_like") or name.startswith("new_")
        return not is_copy and any(0 in (tensor.ndim, output.ndim) for tensor in of_batch)

    def _is_constant(self, factor: Any, caller: FrameType) -> bool:
        """Whether `factor` is sure to be the same for a batch of another size."""
        if isinstance(factor, torch.Tensor):
            if factor.numel() != 1 or self.sources(factor):
                return factor.numel() == 1 and self.sources(factor) == {WEIGHTS}
        elif _is_literal(factor, caller):
            return type(factor) is not int or factor not in self._numbers  # Python shares its small integers.
        return not self._numbers and not self._count_is_number

    def _reduce(
        self, name: str, args: tuple, kwargs: dict, output: torch.Tensor, caller: FrameType
    ) -> tuple[Term, ...] | None:
        """The terms of `output`, if the operation is known."""
        operands = list(_tensors((args, kwargs)))
        first = self._terms.get(operands[0])
        sources = self.sources(operands)
        if isinstance(kwargs.get("reduction"), str) or (name in ("mean", "sum") and not first):
            if output.ndim > 0 or MIXED in sources:
                return None
            if COUNT in sources:
                return (Term("scaled"),)
            if "reduction" in kwargs:
                return self._loss_terms(name, args, kwargs)
            return (Term("mean" if name == "mean" else "total", operands[0].numel(), sources),)
        if name in _COPIES:
            return first if output.is_floating_point() or WEIGHTS not in sources else None
        if name in _ADDITIONS and not kwargs.get("alpha"):
            return self.terms(operands)
        if name == "mean":  # Of a stack, whose length may be the number of rows.
            return None if operands[0].numel() > 1 and self._kinds(operands[0]) & {"sum", "total"} else first
        if name in ("clamp", "clamp_min", "long", "int") and WEIGHTS not in sources:  # Of a count.
            return first
        if name in _DIVISIONS | _PRODUCTS and len(args) == 2 and not kwargs:
            left, right = args if first or name in _DIVISIONS else args[::-1]
            if name in _PRODUCTS and COUNT in self.sources(left) and WEIGHTS not in self.sources(left):
                left, right = (right, left) if WEIGHTS in sources else (left, right)
            return self._rescale(left, right, name in _DIVISIONS, caller)
        return None

    def _loss_terms(self, name: str, args: tuple, kwargs: dict) -> tuple[Term, ...] | None:
        """For the functions of `torch.nn.functional` that take a `reduction`."""
        weights = kwargs.get("weight")
        if kwargs["reduction"] == "sum" or kwargs.get("size_average") is False:
            return None if self.sources(weights) - {WEIGHTS} else (Term("sum"),)
        scores, target = args[:2]
        sources = self.sources(target) | (self.sources(scores) & {PICKED})
        if name == "ctc_loss":
            return (Term("mean", scores.shape[1]),)
        if kwargs["reduction"] == "batchmean":
            return (Term("mean", len(scores), sources),)
        if "ignore_index" not in kwargs or target.is_floating_point():
            return (Term("mean", target.numel(), sources),)
        if self.sources(weights) - {WEIGHTS}:
            return None
        kept = target[target != kwargs["ignore_index"]]
        items = kept.numel() if weights is None else weights[kept].double().sum()
        sources |= {PICKED} if kept.numel() < target.numel() else set()
        return (Term("mean", items, sources, kwargs["ignore_index"], weights),)

    def _rescale(self, left: Any, right: Any, divides: bool, caller: FrameType) -> tuple[Term, ...] | None:
        """The terms of `left`, when it is multiplied or divided by `right`."""
        terms, by, in_library = self.terms(left), self.sources(right), is_library(caller.f_globals.get("__name__"))
        kinds = self._kinds(left)
        is_constant = self._is_constant(right, caller)
        if (COUNT in by and WEIGHTS not in by) or (self._count_is_number and not by and not is_constant):
            is_first = terms is not None and ("scaled" not in kinds or WEIGHTS not in self.sources(left))
            return (Term("scaled"),) if is_first or (in_library and left.numel() == 1) else None
        if terms is None:
            return None
        if not by and right == 0 and (is_constant or in_library):
            return None if divides else (Term("constant"),)
        has_sums = any(term.kind == "sum" or (term.kind == "total" and WEIGHTS in term.sources) for term in terms)
        if not by and not in_library and not has_sums:
            if divides or not _is_literal(right, caller):
                self.divisors.add(float(right if divides else 1 / right))
        # The library multiplies a mean only by constants, but it may divide a sum by the size of the batch.
        if (not has_sums) if in_library and not by else is_constant:
            return terms
        if not divides or not kinds <= {"sum", "total"} or WEIGHTS in by:
            return None
        if not by:  # A Python number, such as the number of rows.
            number, sources = float(right), self.sources(left)
            if in_library:
                return (Term("ratio", number, sources),)
            is_ambiguous = number in self._widths or _is_literal(right, caller)
            if is_ambiguous or self._numbers.get(number) not in ({"size"}, {"count"}):
                return None
            sources = sources | {PICKED} if "count" in self._numbers[number] else sources - {PICKED}
            return (Term("mean", number, sources),)
        # A divisor that was itself added up here is a count of something in this batch.
        return (Term("mean", right.detach().clone(), by | {PICKED}),) if self._kinds(right) == {"total"} else None
