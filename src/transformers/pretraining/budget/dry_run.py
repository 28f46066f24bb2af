"""`--dry_run`: what a run would take."""

import math
import shutil
from typing import Any

from ..console import clock, say, warn
from ..job import Job
from ..settings.plan import Settings
from ..settings.schedule import is_steady
from .forecast import Forecast


def _amount(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.0f} MB"


def _figures(settings: Settings, ahead: Forecast) -> dict[str, Any]:
    args, timing, rows = settings.training, ahead.timing, ahead.text.rows
    steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * ahead.steps_per_epoch)
    kept = min(ahead.saves(steps) + 1, args.save_total_limit or math.inf) + is_steady(settings.values)
    kept = kept if args.save_strategy != "no" or settings.run.save_minutes else 0
    return {
        "size": settings.model.size,
        "weights": timing.weights,
        "embedding_share": timing.embeddings / timing.weights,
        "steps": steps,
        "tokens": (tokens := steps * settings.step_rows * rows.length),
        "tokens_per_weight": tokens / timing.weights,
        "passes": steps / ahead.steps_per_epoch or None,
        "peak_bytes": timing.peak_bytes,
        "checkpoints": kept,
        "checkpoint_bytes": kept * timing.checkpoint_bytes,
        "training_seconds": ahead.seconds(steps) + bool(kept) * timing.save,
        "scoring_seconds": len(rows.validation) * timing.scored_row * args.do_eval,
    }


def describe_dry_run(job: Job, settings: Settings, ahead: Forecast) -> dict[str, Any]:
    """Prints the figures, and returns them."""
    found, holder = _figures(settings, ahead), "GPU" if settings.training.device.type == "cuda" else "process"
    done = f", of which {ahead.step:,} are done" if ahead.step else ""
    lines = {
        "Weights": f"{found['weights']:,}, of which {found['embedding_share']:.0%} are embeddings",
        "Steps": f"{found['steps']:,} with {settings.step_rows:,} sequences each{done}",
        "Tokens": f"{found['tokens']:,}, or {found['tokens_per_weight']:,.2f} for each weight",
        "Passes over the text": f"{found['passes']:,.2f}" if found["passes"] else "not known for this stream",
        "Peak memory": f"{_amount(found['peak_bytes'])} for each {holder}",
        "Disk": f"{_amount(found['checkpoint_bytes'])} for {found['checkpoints']:,} checkpoint(s)",
        "Duration": f"{clock(found['training_seconds'])}, and {clock(found['scoring_seconds'])} for the final scores",
    }
    say("\n".join(["", *(f"{name:<22}{line}" for name, line in lines.items()), ""]))
    if job.folder.is_locked and found["checkpoint_bytes"] > (free := shutil.disk_usage(job.folder.path).free):
        warn(f"The disk has only {_amount(free)} free. Keep fewer checkpoints, with --save_total_limit.")
    say(f"Nothing was trained. The same command without --dry_run trains in {job.start.path}")
    return found
