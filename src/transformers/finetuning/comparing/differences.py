"""Says what differs between contenders besides their scores, since any of it may be why one wins."""

from collections.abc import Callable, Iterator
from typing import Any

from ...pretraining.settings.flags import Flags, spell, without
from ..pretraining_facts import recipe_of
from ..tasks.base import FLAWS
from .contenders import Contender


# Budgets within this ratio count as equal.
_LEVEL = 1.05
# Words, and then the users' own text that they are about.
Note = tuple[str, list[str]]


def _budgets(contenders: list[Contender]) -> Iterator[Note]:
    sizes: dict[str, Callable[[Contender], Any]] = {
        "weights": lambda each: each.first.weights,
        "pretraining tokens": lambda each: each.mean_fact("tokens"),
    }
    for what, size in sizes.items():
        known = sorted((each for each in contenders if size(each)), key=size)
        if known and (ratio := size(known[-1]) / size(known[0])) > _LEVEL:
            yield (
                f"Budgets differ: the first has {ratio:.3g} times the {what} of the second",
                [known[-1].name, known[0].name],
            )


def _data(contenders: list[Contender]) -> Iterator[Note]:
    parts: dict[str, Callable[[Any], Any]] = {
        "tokenizers": lambda run: run.tokenizer,
        "pretraining texts": lambda run: run.pretraining.get("text"),
        "training rows": lambda run: run.record.contents.get("train rows"),
        "validation rows": lambda run: run.record.contents.get("validation rows"),
    }
    for what, part in parts.items():
        known = [each for each in contenders if part(each.first)]
        if others := [each.name for each in known if part(each.first) != part(known[0].first)]:
            yield f"The {what} differ, between the first of these and the others", [known[0].name, *others]


def _recipes(stage: str, recipes: list[tuple[str, Flags]]) -> Iterator[Note]:
    names = sorted({name for _, recipe in recipes for name in recipe})
    if differing := [name for name in names if any(each.get(name) != recipes[0][1].get(name) for _, each in recipes)]:
        spelled = (
            (name, spell({flag: own[flag] for flag in differing if own.get(flag) is not None}))
            for name, own in recipes
        )
        yield f"The {stage} recipes differ", [f"{name}: {flags or 'the defaults'}" for name, flags in spelled]


def _flaws(each: Contender) -> Iterator[Note]:
    run = each.first
    if untuned := run.pretraining.get("untuned"):
        yield (
            "The first of these lacked the tuned start in the others, which may count against it",
            [each.name, *untuned],
        )
    counts = {flaw.replace("_", " "): run.metrics.get(f"{run.split}_{flaw}_rows") for flaw in FLAWS}
    if found := ", ".join(f"{count:,} {flaw}" for flaw, count in counts.items() if count):
        yield f"Of its {run.split} rows, this one counted {found}", [each.name]


def differences(contenders: list[Contender]) -> list[Note]:
    pretrained = [(each.name, each.first.pretraining["recipe"]) for each in contenders if each.first.pretraining]
    finetuned = [
        (each.name, without(recipe_of(each.first.record), ["untrained"]))
        for each in contenders
        if each.first.is_finetuned
    ]
    return [
        *_budgets(contenders),
        *_data(contenders),
        *_recipes("pretraining", pretrained),
        *_recipes("fine-tuning", finetuned),
        *(note for each in contenders for note in _flaws(each)),
    ]
