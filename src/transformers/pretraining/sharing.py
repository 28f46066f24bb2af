"""The parts of `--push_to_hub` that need no Trainer: the look at the login, and the upload of a finished run."""

import json
from pathlib import Path

from ..utils import CONFIG_NAME
from .console import say, warn
from .families import LIBRARY_TYPE_KEY
from .folder.uploads import Uploads, open_repository
from .job import Job
from .model.carried_code import carry_code
from .result import PretrainingRun
from .settings.inputs import MODEL_OBJECTS


def check_login(job: Job) -> None:
    values = job.start.values
    if values.get("push_to_hub") and job.start.record.trains and not values.get("prepare_only"):
        job.processes.first(lambda: open_repository(values, job.start.path))


def upload_finished(job: Job, run: PretrainingRun) -> PretrainingRun:
    """If the command asks for it, and is not the one that finished the run and uploaded it then."""
    inputs, record, folder = job.inputs, job.start.record, job.folder
    is_asked = inputs.flags.get("push_to_hub") and not any(map(inputs.flags.get, ("dry_run", "prepare_only")))
    if not is_asked or inputs.command == record.command:
        return run

    def carry(outbox: Path) -> None:
        config = json.loads((outbox / CONFIG_NAME).read_bytes())
        if LIBRARY_TYPE_KEY not in config and (record.flags | record.objects).keys() & {"model_class", *MODEL_OBJECTS}:
            # A class that was saved without its code would load as a plain model.
            carry_code(run.model, outbox)
        elif LIBRARY_TYPE_KEY in config and "auto_map" not in config:
            warn("The model's code is not in its folder. Whoever loads it will need its class from you.")

    def upload() -> None:
        name = open_repository(job.start.values, folder.path)
        if not folder.is_locked and not folder.lock():
            raise ValueError(f"{folder.path} is in use by another command. Try again when that has ended.")
        Uploads(folder, name, job.start.values).send_result(record, carry)
        say(f"It is now on the Hub, as {name}.")

    job.processes.first(upload)
    return run
