"""Reads from a watched forward pass what its loss averages over, as a rule that counts the same in any batch."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal

import torch

from .loss_trace import CUT, PICKED, SHIFTED, WEIGHTS, LossTrace, Term


@dataclass(frozen=True)
class Counting:
    """
    Counts the rows, elements or labels of `batch[key]`, which has `ndim` dimensions or is a list.

    Labels are those other than `ignore_index`: without each row's first if `shifted`, only under the attention mask
    if `masked`, and each by its weight if there are `class_weights`. Positions are those that lie within the input.
    """

    unit: Literal["rows", "elements", "labels", "positions"]
    key: str
    ndim: int | None
    ignore_index: int = -100
    shifted: bool = False
    masked: bool = False
    class_weights: tuple[float, ...] | None = None

    def __call__(self, batch: Mapping[str, Any]) -> torch.Tensor | int | None:
        """The count, or `None` for a batch of another layout."""
        value: Any = batch.get(self.key) if isinstance(batch, Mapping) else None
        if not isinstance(value, (torch.Tensor, list, tuple)) or getattr(value, "ndim", None) != self.ndim:
            return None
        if self.unit == "rows":
            return len(value)
        assert isinstance(value, torch.Tensor)
        if self.unit == "elements":
            return value.numel()
        if self.unit == "positions":
            return value.lt(batch["input_ids"].shape[-1]).sum() if "input_ids" in batch else None
        kept = value.ne(self.ignore_index)
        if self.masked:
            if getattr(batch.get("attention_mask"), "shape", None) != value.shape:
                return None
            kept &= batch["attention_mask"].ne(0)
        if self.class_weights is not None:
            weights = torch.tensor(self.class_weights, device=value.device)
            kept = kept * weights[value.long().clamp(0, len(weights) - 1)]
        return (kept[..., 1:] if self.shifted else kept).sum()


@dataclass(frozen=True)
class Reduction:
    """
    How a loss is reduced: `"scaled"` by `num_items_in_batch`, a `"sum"`, a `"mean"` over what `counting` counts, or
    `"unknown"`. `doubt` says of the loss why accumulated batches may still differ from one large batch.
    `adds_router_loss` marks a scaled loss to which the library's model has added a router loss that is not scaled, and
    `is_users` a mean that code outside the library has made.
    """

    kind: Literal["scaled", "sum", "mean", "unknown"]
    counting: Counting | None = None
    doubt: str | None = None
    adds_router_loss: bool = False
    is_users: bool = False


def find_reduction(
    trace: LossTrace, loss: Any, inputs: Mapping[str, Any], others: Sequence[Mapping[str, Any]] = ()
) -> Reduction:
    """How `loss`, which was computed from `inputs` under `trace`, is reduced. `others` are the step's batches."""
    terms = () if trace.has_branches else trace.terms(loss) or ()
    kinds = {term.kind for term in terms}
    is_users = any(term.is_users for term in terms)
    if kinds == {"scaled"} or (kinds == {"scaled", "router"} and not is_users):
        return Reduction("scaled", adds_router_loss="router" in kinds)
    if "scaled" in kinds:
        return Reduction("unknown", doubt="is only in part divided by `num_items_in_batch`")
    if kinds == {"sum"}:
        return Reduction("sum")
    averages = [term for term in terms if term.kind not in ("constant", "router")]
    if not averages or kinds & {"sum", "total"}:
        return Reduction("unknown", doubt="is not clearly a sum or a mean over the batch")

    # A cross-entropy over labels is the main term, if there is one.
    averages.sort(key=lambda term: term.ignore_index is None)
    matches = [_match(term, inputs) for term in averages]
    countings = list(dict.fromkeys(filter(None, matches)))
    # Rows and elements may go together, and so do the starts and ends of answers.
    is_alike = all(PICKED not in term.sources for term in averages) or {c.unit for c in countings} == {"positions"}
    if None not in matches and (len(countings) == 1 or (is_alike and _are_proportional(countings, others))):
        return Reduction("mean", countings[0], is_users=is_users)
    doubt = (
        "has terms that average over different things" if countings else "averages over what the batch does not show"
    )
    # No weight is exact. Of the library's own models it is known all the same that they take means.
    if is_users or not (countings or "mean" in kinds):
        return Reduction("unknown", doubt=doubt)
    return Reduction("mean", countings[0] if countings else count_rows(inputs), doubt)


def count_rows(inputs: Mapping[str, Any]) -> Counting | None:
    """Counts the rows of batches like `inputs`."""
    for key in ("labels", "input_ids", *inputs):
        value = inputs.get(key)
        if isinstance(value, (list, tuple)) or (isinstance(value, torch.Tensor) and value.ndim > 0):
            return Counting("rows", key, getattr(value, "ndim", None))
    return None


def _match(term: Term, inputs: Mapping[str, Any]) -> Counting | None:
    counts = {each: n for each in _candidates(term, inputs) if (n := each(inputs)) is not None}
    # Items that were picked must be counted by what picked them, and others must not, whatever this batch allows.
    if term.sources & {PICKED, CUT} or (term.ignore_index is None and term.kind == "mean"):
        is_picked = PICKED in term.sources
        if is_picked and CUT in term.sources:
            return None
        counts = {each: n for each, n in counts.items() if (each.unit in ("labels", "positions")) == is_picked}
    for counting, count in counts.items():
        if math.isclose(term.items, count, rel_tol=1e-5, abs_tol=1e-3):
            return counting
    # Several predictions for each label, or several numbers for each row.
    fitting = [counting for counting, count in counts.items() if _is_multiple(term.items, count)]
    if term.ignore_index is None:
        fitting.sort(key=lambda counting: counting.unit != ("labels" if "mask" in counting.key else "elements"))
    return fitting[0] if fitting and term.kind == "mean" else None


def _are_proportional(countings: Sequence[Counting], batches: Sequence[Mapping[str, Any]]) -> bool:
    """Whether all `countings` give each of the batches the same share."""
    counts = torch.tensor([[float(counting(batch) or 0) for batch in batches] for counting in countings])
    shares = counts / counts.sum(1, keepdim=True)
    return torch.allclose(shares, shares[0])


def _candidates(term: Term, inputs: Mapping[str, Any]) -> Iterator[Counting]:
    """The likeliest first, going by what was done to the labels, since several may give one batch the same count."""
    # What has been through the model depends on all of its inputs, which says nothing.
    is_direct = WEIGHTS not in term.sources
    keys = [key for key in inputs if key in term.sources and (is_direct or "label" in key)]
    keys = [key for key in keys if isinstance(inputs[key], torch.Tensor) and inputs[key].ndim > 0]
    shifts = [SHIFTED in term.sources, SHIFTED not in term.sources][: 1 if term.is_users else 2]
    masks = (is_direct, not is_direct) if "attention_mask" in term.sources else (False,)
    weights = None if term.class_weights is None else tuple(term.class_weights.tolist())
    for key in sorted(keys, key=lambda key: ("label" not in key, "mask" in key)):
        ndim = inputs[key].ndim
        if key.endswith("_positions"):
            yield Counting("positions", key, ndim)
        # A model may turn -100 into its own `ignore_index`.
        ignored = [0] if "mask" in key else [-100] if term.ignore_index is None else [term.ignore_index, -100]
        for ignore_index, shifted, masked in product(ignored, shifts if ndim > 1 else [False], masks):
            yield Counting("labels", key, ndim, ignore_index, shifted, masked, weights)
        yield Counting("elements", key, ndim)
    yield from filter(None, [count_rows(inputs)])


def _is_multiple(items: torch.Tensor | float, count: torch.Tensor | int) -> bool:
    if count == 0:
        return float(items) <= 1  # A divisor is often clamped to one.
    times = float(items) / float(count)
    return math.isfinite(times) and round(times) >= 1 and abs(times - round(times)) < 1e-4
