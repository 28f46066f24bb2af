"""The commands `transformers pretrain` and `transformers fill`. They import torch only when they are run."""

import sys
from typing import Annotated, Any

import typer


# Its flags come from dataclasses, and have a parser of their own.
PRETRAIN_OPTIONS: dict[str, Any] = {"add_help_option": False, "context_settings": {"ignore_unknown_options": True}}


def pretrain(flags: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    """Pretrain a language model on your own text."""
    try:
        from ..pretraining.command_line import main
    except KeyboardInterrupt:
        print("\nInterrupted. Run the same command again to continue.", file=sys.stderr)
        sys.exit(130)
    main(flags or [], prog="transformers pretrain")


def fill(
    run: Annotated[str, typer.Argument(help="A run's folder, a checkpoint, or a model on the Hub.")],
    text: Annotated[str, typer.Argument(help="A prompt, or a text with blanks: <extra_id_0> and so on, or <mask>.")],
    model_class: Annotated[
        str | None, typer.Option("--model_class", "--model-class", help="The model's own class, as module:Class.")
    ] = None,
    transform: Annotated[str | None, typer.Option(help="Pass the text through this module:function first.")] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust_remote_code", "--trust-remote-code", help="Run the code that the model names.")
    ] = False,
    max_new_tokens: Annotated[
        int | None, typer.Option("--max_new_tokens", "--max-new-tokens", help="By default 20 for each blank.")
    ] = None,
    objective: Annotated[str | None, typer.Option(help="How the model was pretrained, if it is no run's.")] = None,
) -> None:
    """Let a pretrained model fill the blanks in a text, or continue it."""
    from ..pretraining.command_line import brief_errors
    from ..pretraining.fill import fill as fill_text

    with brief_errors():
        print(fill_text(run, text, model_class, transform, trust_remote_code, max_new_tokens, objective))
