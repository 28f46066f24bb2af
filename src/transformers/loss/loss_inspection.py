"""
Guesses from its source whether a model's loss can depend on `num_items_in_batch`.

Kept for programs that call `returns_mean_loss`, which has no batch to run. Trainer watches a forward pass instead.
"""

import ast
import inspect
import textwrap
from typing import Any

from torch import nn

from ..modeling_utils import PreTrainedModel
from ..trainer_loss_watch import declared_mean_loss


def returns_mean_loss(model: nn.Module) -> bool:
    """
    Whether `model` ignores `num_items_in_batch` and averages its loss over the batch that it is given.

    A model can say so itself with a `returns_mean_loss` attribute. Otherwise the answer is `True` only if no call that
    passes on the keyword arguments of `forward` leads to code that mentions the count, or to code that cannot be read.
    """
    model = getattr(model, "_orig_mod", model)
    declared = declared_mean_loss(model)
    if declared is not None:
        return declared
    return not hasattr(model, "accepts_loss_kwargs") and _ignores_count(model.forward, set())


def _ignores_count(callee: Any, seen: set[tuple[int, int]]) -> bool:
    if isinstance(callee, nn.Module):
        declared = declared_mean_loss(callee)
        if declared is not None:
            return declared
        if isinstance(callee, PreTrainedModel) and _is_backbone(callee):
            return True
        callee = callee.forward
    # Decorators sit inside the bound method, while Accelerate's hooks and autocast sit around it.
    method = inspect.unwrap(callee, stop=inspect.ismethod)
    owner = getattr(method, "__self__", None)
    function = inspect.unwrap(getattr(method, "__func__", method))
    if (id(function), id(owner)) in seen:
        return True
    seen.add((id(function), id(owner)))

    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError, SyntaxError):
        return False
    if not isinstance(tree, ast.FunctionDef):
        return False
    function = getattr(function, "__func__", function)
    nodes = list(ast.walk(tree))
    if any(getattr(node, field, None) == "num_items_in_batch" for node in nodes for field in ("id", "arg", "value")):
        return False

    scope = dict(function.__globals__)
    if owner is not None and tree.args.args:
        scope[tree.args.args[0].arg] = owner
    if "__class__" in function.__code__.co_freevars and owner is not None:
        cell = function.__closure__[function.__code__.co_freevars.index("__class__")]
        scope["super()"] = super(cell.cell_contents, owner)

    kwargs = tree.args.kwarg.arg if tree.args.kwarg else None
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        # A summed loss already adds up over micro-batches.
        if any(keyword.arg == "reduction" and _resolve(keyword.value, scope) == "sum" for keyword in call.keywords):
            return False
        if kwargs and _passes_on(call, kwargs) and not _ignores_count(_resolve(call.func, scope), seen):
            return False
    return True


def _is_backbone(model: PreTrainedModel) -> bool:
    """A library model that takes no labels computes no loss, so what it does with its keywords does not matter."""
    takes_labels = "labels" in inspect.signature(model.forward).parameters
    return not takes_labels and type(model).forward.__module__.startswith("transformers.")


def _passes_on(call: ast.Call, kwargs: str) -> bool:
    """Whether `call` unpacks any mapping, which may be a copy of `kwargs`, or is handed `kwargs` whole."""
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    return any(keyword.arg is None for keyword in call.keywords) or any(
        isinstance(argument, ast.Name) and argument.id == kwargs for argument in arguments
    )


def _resolve(node: ast.expr, scope: dict[str, Any]) -> Any:
    """The value of a constant or a dotted name, or `None` for anything that is only known while the code runs."""
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Attribute):
        return getattr(_resolve(node.value, scope), node.attr, None)
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "getattr":
        return getattr(_resolve(node.args[0], scope), str(_resolve(node.args[1], scope)), None)
    return scope.get(ast.unparse(node))
