"""Lets a pretrained model fill the blanks in a text of the user's own."""

import re
from pathlib import Path

from ..data.corpus.transforms import transform_documents
from ..data.denoising.collator_t5 import DataCollatorForT5MLM
from ..models.auto.tokenization_auto import AutoTokenizer
from ..trainer_resume.checkpoints import find_whole_checkpoint
from .arguments import ModelArguments
from .flags import Flags
from .models import ModelBuilder
from .objectives.blanks import guess_blanks
from .own_code import import_named, without_unasked_code
from .record import RunRecord
from .report import warn


_BLANK = re.compile(r"<extra_id_\d+>")


def fill(
    run: str,
    text: str,
    model_class: str | None = None,
    transform: str | None = None,
    trust_remote_code: bool = False,
    max_new_tokens: int | None = None,
) -> str:
    """
    `text` with the model's guess, in brackets, in place of each `<extra_id_n>`.

    Args:
        run (`str`):
            A run's folder, a checkpoint, or a model on the Hub. An unfinished run is taken at its newest checkpoint.
        text (`str`):
            The text, with at least one blank.
        model_class, transform, trust_remote_code (*optional*):
            As for [`pretrain`]. By default those that this user gave to the run.
        max_new_tokens (`int`, *optional*):
            The most tokens to generate. By default 20 for each blank.
    """
    parts = _BLANK.split(text)
    if len(parts) == 1:
        raise ValueError('The text has no blank. Mark each with a sentinel, as in "The <extra_id_0> sat on the mat."')
    if max_new_tokens is not None and max_new_tokens < 1:
        raise ValueError(f"--max_new_tokens must be at least 1, not {max_new_tokens}.")
    folder = Path(run).expanduser()
    source = str(folder) if folder.exists() else run
    given = {"model_class": model_class, "transform": transform, "trust_remote_code": trust_remote_code}
    flags: Flags = {name: value for name, value in given.items() if value}
    if record := RunRecord.load(folder):
        flags = without_unasked_code(record.flags, folder.resolve()) | flags
        if "transform" not in flags and (name := record.flags.get("transform") or record.objects.get("transform")):
            warn(f"The model was pretrained under the transform {name}. If this text needs it, pass --transform.")
        if record.stage == "training":
            if (newest := find_whole_checkpoint(folder)) is None:
                raise ValueError(f"The run in {folder} has not saved a checkpoint yet.")
            source = newest
            warn(f"The run is not finished, so this is {source}.")
    if flags.get("transform"):
        function = import_named("transform", flags["transform"])
        parts = [" ".join(transform_documents([part], function)) if part.strip() else "" for part in parts]

    args = ModelArguments(trust_remote_code=bool(flags.get("trust_remote_code")))
    own_class = import_named("model_class", flags["model_class"]) if flags.get("model_class") else None
    model = ModelBuilder(args, own_class).load(source).eval()
    collator = DataCollatorForT5MLM(AutoTokenizer.from_pretrained(source, trust_remote_code=args.trust_remote_code))
    guesses = guess_blanks(model, collator, parts, max_new_tokens or 20 * (len(parts) - 1))
    return parts[0] + "".join(f"[{guess}]{part}" for guess, part in zip(guesses, parts[1:]))
