"""Decides what a call of `Trainer.train` resumes from, given its own argument and that of `TrainingArguments`."""

import os
from pathlib import Path

from ..trainer_utils import PREFIX_CHECKPOINT_DIR
from ..training_args import TrainingArguments
from ..utils import logging


logger = logging.get_logger(__name__)

Choice = str | bool | None

_WORDS = {"true": True, "false": False, "none": False}


def _parsed(choice: Choice) -> Choice:
    """A command line gives text for `True` and `False`."""
    return _WORDS.get(choice.lower(), choice) if isinstance(choice, str) and not os.path.isdir(choice) else choice


def choose_checkpoint(given: Choice, args: TrainingArguments, finished_with: Choice, is_search: bool) -> Choice:
    """
    Args:
        given (`str` or `bool`, *optional*):
            The argument of `train`, which wins unless it is `None`.
        args (`TrainingArguments`):
            The run's arguments.
        finished_with (`str` or `bool`, *optional*):
            What `args.resume_from_checkpoint` was when this Trainer last finished a run.
        is_search (`bool`):
            Whether the call is a trial of a hyperparameter search.
    """
    if given is not None:
        return _parsed(given)
    if not (choice := _parsed(args.resume_from_checkpoint)):
        return None

    has_checkpoints = any(path.is_dir() for path in Path(args.output_dir or "").glob(f"{PREFIX_CHECKPOINT_DIR}-*"))
    if is_search:
        reason = "each trial of a search is a run of its own"
    elif args.resume_from_checkpoint == finished_with:
        reason = "this Trainer has finished that run. Pass it to `train` to go back there"
    elif choice is True:
        if has_checkpoints:
            return True
        reason = f"{args.output_dir} holds no checkpoint yet"
    elif Path(choice, "trainer_state.json").is_file():
        return os.fspath(choice)
    elif has_checkpoints:
        raise ValueError(
            f"`resume_from_checkpoint` is {choice}, which has no trainer_state.json, and a new run would overwrite the "
            f"checkpoints in {args.output_dir}. Name a checkpoint, or `True` for the last one. To start afresh, call "
            "`train(resume_from_checkpoint=False)`."
        )
    else:
        # Some scripts give the argument a meaning of their own, such as a folder of weights that they load themselves.
        reason = "there is no trainer_state.json there"
    if args.should_log:
        logger.warning(f"Training starts at step 0 despite `resume_from_checkpoint={choice}`, because {reason}.")
    return None
