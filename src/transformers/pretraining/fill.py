"""Lets a pretrained model fill the blanks in a text of the user's own."""

import re
from pathlib import Path

from ..data.corpus.transforms import transform_documents
from ..models.auto.tokenization_auto import AutoTokenizer
from ..trainer_resume.checkpoints import find_whole_checkpoint
from .console import warn
from .families import family_of_config
from .folder.migrations import stored_sentinels
from .folder.record import RunRecord
from .folder.run_folder import require_sound_weights
from .model.build import ModelBuilder
from .objectives.catalog import build_objective, check_objective
from .settings.arguments import ModelArguments
from .settings.flags import Flags
from .settings.user_code import code_flags, import_named, without_unasked_code


_BLANK = re.compile(r"<extra_id_\d+>|<mask>")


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
    `text` with the model's guess, in brackets, in place of each `<extra_id_n>` or `<mask>`. A prefix language model
    continues the text, and one that was trained as BART writes all of it again.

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
    if max_new_tokens is not None and max_new_tokens < 1:
        raise ValueError(f"--max_new_tokens must be at least 1, not {max_new_tokens}.")
    folder = Path(run).expanduser()
    source = str(folder) if folder.exists() else run
    given = {"model_class": model_class, "transform": transform, "trust_remote_code": trust_remote_code}
    flags: Flags = {name: value for name, value in given.items() if value}
    flags |= {"objective": objective} if objective else {}
    check_objective(flags)
    if record := RunRecord.load(folder):
        flags = without_unasked_code(record.plan, folder.resolve()) | flags
        if not flags.get("objective"):
            own = record.plan["objective"] or record.objects["objective"]
            raise ValueError(
                f"The model was pretrained with the objective {own}. Name it in --objective module:Class."
            )
        if "transform" not in flags and (name := record.flags.get("transform") or record.objects.get("transform")):
            warn(f"The model was pretrained under the transform {name}. If this text needs it, pass --transform.")
        if record.stage == "training":
            if (newest := find_whole_checkpoint(folder)) is None:
                raise ValueError(f"The run in {folder} has not saved a checkpoint yet.")
            source = newest
            warn(f"The run is not finished, so this is {source}.")
        else:
            require_sound_weights(folder, record)

    args = ModelArguments(trust_remote_code=bool(flags.get("trust_remote_code")))
    own = {name: import_named(name, value) for name, value in code_flags(flags).items() if name != "trust_remote_code"}
    model = ModelBuilder(args, own.get("model_class")).load(source).eval()
    flags.setdefault("objective", family_of_config(model.config).objective)
    tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=args.trust_remote_code)
    task, text = build_objective(flags, own.get("objective"), tokenizer, stored_sentinels(flags, tokenizer)).task_for(
        text
    )
    parts = _BLANK.split(text)
    if "transform" in own:
        parts = [" ".join(transform_documents([part], own["transform"])) if part.strip() else "" for part in parts]
    return task.fill(model, parts, max_new_tokens)
