"""Lets a pretrained model fill the blanks in a text of the user's own."""

import re
from collections.abc import Callable
from typing import Any

from ..data.corpus.transforms import transform_documents
from .console import warn
from .families import ENCODER, family_of_config, type_of
from .folder.migrations import stored_sentinels
from .model.positions import most_positions
from .model.saved import SavedModel
from .objectives.catalog import build_objective, check_objective
from .settings.flags import Flags
from .settings.user_code import code_flags


_BLANK = r"<extra_id_\d+>|<mask>"


def fill(
    run: str,
    text: str,
    model_class: str | None = None,
    transform: str | None = None,
    trust_remote_code: bool = False,
    max_new_tokens: int | None = None,
    objective: str | None = None,
) -> str:
    """
    `text` with the model's guess, in brackets, in place of each `<extra_id_n>`, `<mask>` or mask token of its own. A
    causal or a prefix language model continues the text, and one that was trained as BART writes all of it again.

    Args:
        run (`str`):
            A run's folder, a checkpoint, or a model on the Hub. An unfinished run is taken at its newest checkpoint.
        text (`str`):
            The text. For UL2 it may start with a denoiser's prefix; by default it gets the first.
        model_class, transform, trust_remote_code, objective (*optional*):
            As for [`pretrain`]. By default those that this user gave to the run.
        max_new_tokens (`int`, *optional*):
            The most tokens to generate. By default 20 for each blank.
    """
    given = {"model_class": model_class, "transform": transform, "trust_remote_code": trust_remote_code}
    flags: Flags = {name: value for name, value in (given | {"objective": objective}).items() if value}
    saved = SavedModel.open(run, flags)
    return fill_with(saved, lambda: (saved.builder.load(saved.source), saved.tokenizer()), text, max_new_tokens)


def fill_with(saved: SavedModel, load: Callable[[], tuple[Any, Any]], text: str, max_new_tokens: int | None) -> str:
    """Like `fill`. `load` gives the model that is `saved`, and its tokenizer."""
    if max_new_tokens is not None and max_new_tokens < 1:
        raise ValueError(f"--max_new_tokens must be at least 1, not {max_new_tokens}.")
    if (record := saved.record) and record.kind == "finetuning":
        raise ValueError(f"{saved.source} is fine-tuned, so it fills no blanks. Its README.md shows how to use it.")
    if record and not (saved.flags.get("objective") or saved.objects.get("objective")):
        own = record.plan["objective"] or record.objects["objective"]
        raise ValueError(f"The model was pretrained with the objective {own}. Name it in --objective module:Class.")
    if name := saved.lacking_transform:
        warn(f"The model was pretrained under the transform {name}. If this text needs it, pass --transform.")

    model, tokenizer = load()
    check_objective({"objective": saved.flags.get("objective")}, type_of(model.config))
    flags = {"objective": family_of_config(model.config).objective} | saved.flags
    own = saved.code("objective") if "objective" in code_flags(flags) else saved.objects.get("objective")
    task, text = build_objective(flags, own, tokenizer, stored_sentinels(flags, tokenizer)).task_for(text)
    parts = re.split(f"{_BLANK}|{re.escape(tokenizer.mask_token or '<mask>')}", text)
    if change := saved.code("transform"):
        parts = [" ".join(transform_documents([part], change)) if part.strip() else "" for part in parts]
    if family_of_config(model.config).architecture is ENCODER:
        # The others are checked as they generate.
        length = len(tokenizer.encode((tokenizer.mask_token or " ").join(parts), verbose=False))
        if length > (most := most_positions(model.config)):
            raise ValueError(f"The text has {length:,} tokens, and the model takes {most:,}. Shorten it.")
    return task.fill(model.eval(), parts, max_new_tokens)
