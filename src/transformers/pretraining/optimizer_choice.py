"""Chooses a new run's optimizer by what its steps would cost. benchmark/README.md has the measurements."""

from collections.abc import Iterable
from typing import Any

from ..optimization_muon import Muon
from ..training_args import OptimizerNames
from .families import family_of
from .flags import Flags, spell, without
from .objectives.base import Objective
from .operations import Operations
from .plan import Plan
from .recipes import (
    EMBEDDING_RATES,
    RECIPES,
    TUNED_SETTINGS,
    embedding_rate,
    optimizer_settings,
    rate_by_width,
    scales_its_steps,
)
from .record import RunRecord
from .report import say
from .tuned_init.t5 import has_t5_blocks


# Muon needs fewer steps than `adamw_rms`, but not few enough to pay for more than this share of the model's work.
_MOST_COST = 0.2
# A flag that is meant for one optimizer leaves no choice.
_DECISIVE = ("optim", "optim_args", "optim_target_modules", "learning_rate", "embedding_rate")


def muon_operations(shapes: Iterable[tuple[int, ...]], halley: bool) -> int:
    """Those of one step on matrices of these `shapes`. An inverse takes about as long as two products of its size."""
    sides = [sorted(shape) for shape in shapes]
    if halley:
        return sum(4 * short**2 * long + 4 * short**3 for short, long in sides)
    return sum(5 * (4 * short**2 * long + 2 * short**3) for short, long in sides)


def _choose(record: RunRecord, plan: Plan, model: Any, objective: Objective) -> Flags:
    """What to change in the record's plan."""
    flags, args = record.flags, plan.training
    if args.optim != "muon":
        return {"halley": False}
    halley = args.device.type == "cpu" and not optimizer_settings(args.optim_args).keys() & {"halley", "ns_steps"}
    if flags.keys() & _DECISIVE or not has_t5_blocks(model):
        return {"halley": halley}
    length = plan.objective.max_seq_length
    work = Operations.of(model).of_batch(plan.step_rows, length, objective.lengths(length)[1])
    if halley and args.bf16:
        # The model's products then take about half the time of Halley's, which are in float32.
        work //= 2
    matrices = Muon.hidden_matrices(model, args.optim_target_modules)
    if (cost := muon_operations((matrix.shape for matrix in matrices), halley) / work) <= _MOST_COST:
        say(f"Muon adds {cost:.0%} to the model's work, and is chosen over adamw_rms.")
        return {"halley": halley}
    say(f"With so few tokens a step, Muon would add {cost:.0%} to the model's work, so adamw_rms is chosen.")
    settings = without({"weight_decay": 0.0, **RECIPES["adamw_rms"]}, flags)
    return {"optim": "adamw_rms", "optim_args": None, "optim_target_modules": None, "halley": False, **settings}


def _by_initial_values(planned: Flags, model: Any, steps: float) -> Flags:
    """What goes with T5's tuned values. A class with other layers did not get them, and has the recipe of T5's own."""
    optim = planned["optim"]
    if not has_t5_blocks(model) or planned["init"] != "tuned":
        return {"embedding_rate": None} if planned.get("embedding_rate") else {}
    if optim not in EMBEDDING_RATES or not scales_its_steps(optim, planned["optim_args"]):
        return {}
    return {"embedding_rate": embedding_rate(optim, steps) * model.config.initializer_factor, **TUNED_SETTINGS}


def settle_optimizer(record: RunRecord, plan: Plan, model: Any, objective: Objective, steps: float) -> None:
    """Decides what the recipe left open for want of the model and the text. That is done once, and holds for all the run."""
    args, chosen = plan.training, {} if "halley" in record.plan else _choose(record, plan, model, objective)
    if chosen:
        chosen |= without(_by_initial_values(record.plan | chosen, model, steps), record.flags)
    if rate := rate_by_width(record.plan, family_of(record.model_type), model):
        chosen["learning_rate"] = rate
    record.plan |= chosen
    for name, value in without(chosen, ["halley"]).items():
        setattr(args if hasattr(args, name) else plan.run, name, OptimizerNames(value) if name == "optim" else value)
    if record.plan["halley"]:
        args.optim_args = ",".join(filter(None, [args.optim_args, "halley=True"]))


def told_recipe(plan: Plan) -> str:
    args = plan.training
    recipe = {
        "optim": OptimizerNames(args.optim).value,
        "optim_args": args.optim_args,
        "learning_rate": args.learning_rate,
    }
    recipe["embedding_rate"] = plan.run.embedding_rate
    return spell({name: value for name, value in recipe.items() if value is not None})
