"""The commands `transformers finetune` and `transformers compare`. They import torch only when they are run."""

from typing import Annotated

import typer


def finetune(flags: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    """Fine-tune a model on your own task, and score it."""
    from ..finetuning.command_line import run_finetune

    run_finetune(flags or [])


def compare(flags: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    """Compare runs of pretrain or of finetune, over their seeds."""
    from ..finetuning.command_line import run_compare

    run_compare(flags or [])
