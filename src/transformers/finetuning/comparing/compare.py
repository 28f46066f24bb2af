"""`compare`: sets runs beside each other, and says whether their differences are beyond noise."""

import os
import statistics
from collections.abc import Sequence

from ...pretraining.console import say, tolerant_console
from .comparison import Comparison, ComparisonRow, known_suffix
from .contenders import Contender, read_contenders
from .differences import Note, differences


def compare(
    *runs: "str | os.PathLike | Sequence[str | os.PathLike]",
    names: Sequence[str] | None = None,
    output: "str | os.PathLike | Sequence[str | os.PathLike]" = (),
) -> Comparison:
    """
    Print a table of runs: each one's score over its seeds, and whether its difference from the first is beyond noise.

    Runs that differ only in their seeds make one row. No model is loaded, and no code of a run's is run.

    Args:
        runs (`str`, [`PretrainingRun`] or [`FinetuningRun`]):
            Finished runs of one kind, or their folders. The first is the baseline.
        names (`list[str]`, *optional*):
            One for each row. By default the folders' names.
        output (`str` or `list[str]`, *optional*):
            Files to save: the table as `.md`, `.csv` or `.tex`, and the plot as `.png`, `.pdf` or `.svg`.

    Returns:
        [`Comparison`]: The table's rows, and notes on what else differs.
    """
    files = _paths(output)
    for file in files:
        known_suffix(file)
    groups: dict[str, list[Contender]] = {}
    for contender in read_contenders([folder for each in runs for folder in _paths(each)], names):
        groups.setdefault(contender.first.question, []).append(contender)

    rows: list[ComparisonRow] = []
    notes: list[Note] = []
    for number, group in enumerate(part for whole in groups.values() for part in _with_one_measure(whole)):
        rows += [_row(each, group[0], number, _measure(group)) for each in group]
    if len(baselines := [row.name for row in rows if row.difference is None]) > 1:
        notes.append(("These were not scored on the same data in the same way, so each is a baseline", baselines))
    contenders = [each for group in groups.values() for each in group]
    for group in groups.values() if contenders[0].first.is_finetuned else [contenders]:
        notes += [note for note in differences(group) if note not in notes]

    comparison = Comparison(rows, notes)
    with tolerant_console():
        say(str(comparison))
    for file in files:
        comparison.save(file)
    return comparison


def _paths(given: "str | os.PathLike | Sequence[str | os.PathLike]") -> list[str | os.PathLike]:
    return [given] if isinstance(given, str | os.PathLike) else list(given)


def _with_one_measure(group: list[Contender]) -> list[list[Contender]]:
    """Without bits per byte, as under BART's noise, a loss can be set only against that of the same tokenizer."""
    if all(run.is_finetuned or "eval_bits_per_byte" in run.metrics for each in group for run in each.runs):
        return [group]
    tokenizers = dict.fromkeys(each.first.tokenizer for each in group)
    return [[each for each in group if each.first.tokenizer == tokenizer] for tokenizer in tokenizers]


def _measure(group: list[Contender]) -> str:
    run = group[0].first
    if run.is_finetuned:
        return f"{run.split} {run.record.plan['metric']}"
    return "loss" if len({each.first.tokenizer for each in group}) == 1 else "bits per byte"


def paired_margin(*samples: Sequence[float]) -> float:
    """Half the 95% interval of a mean difference, given a sample of paired differences for each source of noise."""
    from scipy import stats

    parts = [(stats.sem(sample) ** 2, len(sample) - 1) for sample in samples if len(sample) > 1]
    if not (variance := sum(part for part, _ in parts)):
        return 0.0
    # Welch and Satterthwaite's degrees of freedom. For one source, this is the interval of the paired t-test.
    freedom = 1 / sum((part / variance) ** 2 / degrees for part, degrees in parts)
    return float(stats.t.ppf(0.975, freedom) * variance**0.5)


def _start(contender: Contender) -> str:
    facts = contender.first.pretraining
    if contender.first.record.plan.get("untrained"):
        return "untrained"
    if not facts or facts["recipe"].keys() & {"model_name_or_path", "pretrained_model"}:
        return "pretrained"
    if untuned := facts["untuned"]:
        return f"{len(untuned)} tensors untuned"
    return "tuned" if facts["recipe"].get("init", "tuned") == "tuned" else "class's own"


def _row(contender: Contender, baseline: Contender, group: int, measure: str) -> ComparisonRow:
    scores, others = contender.scores(measure), baseline.scores(measure)
    difference = low = high = None
    if contender is not baseline:
        difference = statistics.fmean(scores) - statistics.fmean(others)
        if len(by_seed := [own - other for own, other in zip(scores, others)]) > 1:
            by_rows = [own - other for own, other in zip(contender.part_scores, baseline.part_scores)]
            margin = paired_margin(by_seed, by_rows)
            low, high = difference - margin, difference + margin
    is_untrained = contender.first.record.plan.get("untrained")
    times = [run.metrics["runtime"] for run in contender.runs if run.is_finetuned]
    return ComparisonRow(
        name=contender.name,
        group=group,
        measure=measure,
        scores=scores,
        mean=statistics.fmean(scores),
        spread=statistics.stdev(scores) if len(scores) > 1 else None,
        difference=difference,
        low=low,
        high=high,
        beyond_noise=None if low is None or high is None else low > 0 or high < 0,
        weights=contender.first.weights,
        tokens=0 if is_untrained else contender.mean_fact("tokens"),
        seconds=0 if is_untrained else contender.mean_fact("seconds"),
        finetuning_seconds=statistics.fmean(times) if times else None,
        start=_start(contender),
    )
