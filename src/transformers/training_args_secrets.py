"""Keeps the access tokens of `TrainingArguments` out of files and logs."""

import re
import sys
import traceback
from typing import Any


# Subclasses add fields such as `token` and `wandb_token`, and some that name a tokenizer's special tokens.
_SECRET_NAME = re.compile(r"(.*_)?(?<!bos_)(?<!eos_)(?<!pad_)(?<!unk_)(?<!sep_)(?<!cls_)(?<!mask_)token")


def without_secrets(values: Any) -> Any:
    """A copy of a dict with `None` for each access token, also in the dicts within it, such as loading options."""
    if type(values) is not dict:
        return values
    secrets = {name for name, value in values.items() if isinstance(value, str) and _SECRET_NAME.fullmatch(str(name))}
    return {name: None if name in secrets else without_secrets(value) for name, value in values.items()}


def state_to_pickle(arguments: object) -> dict[str, Any]:
    """
    The attributes of `arguments`, without the secrets if `torch.save` is asking.

    Many subclasses of `Trainer` write training_args.bin by themselves, so this cannot be left to the places that save.
    Any other pickle makes a copy or goes to another process, which may have to push.
    """
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
    return without_secrets(vars(arguments)) if "torch.serialization" in callers else vars(arguments)
