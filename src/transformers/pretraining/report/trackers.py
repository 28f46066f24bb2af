"""Makes a run of ours one run in TensorBoard, wandb and trackio, from its first command to its last."""

import json
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import copy
from pathlib import Path
from typing import Any
from uuid import uuid4

from ...integrations.integration_utils import TensorBoardCallback, TrackioCallback, WandbCallback
from ...training_args import TrainingArguments
from ..folder.record import RunRecord
from ..settings.flags import SECRETS, Flags


class _TensorBoard(TensorBoardCallback):
    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        """The final scores are still to come."""


class _Trackio(TrackioCallback):
    name: str
    flags: Flags

    def setup(self, args: TrainingArguments, *others: Any, **kwargs: Any) -> None:
        # trackio continues the run of the same name.
        args = copy(args)
        args.run_name = self.name
        super().setup(args, *others, **kwargs)
        self._trackio.config.update(self.flags)

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        """The final scores are still to come."""


class _Trackers(ExitStack):
    """Each method opens one tracker until the stack closes, and returns the callback for it."""

    def __init__(self, trainer: Any, record: RunRecord, folder: Path, step: int, values: Mapping[str, Any]) -> None:
        super().__init__()
        self.trainer, self.args, self.known_as = trainer, trainer.args, record.tracked_as
        self.flags, self.folder, self.step = record.plan | record.objects, folder, step
        self.secrets = [values[name] for name in SECRETS if values.get(name)]

    def tensorboard(self, _: Any) -> Any:
        # What was logged after the checkpoint is trained again, so TensorBoard is to forget it.
        forgotten = self.step + 1 if "tensorboard" in self.known_as else None
        name = self.known_as.setdefault("tensorboard", f"{time.strftime('%b%d_%H-%M-%S')}_{uuid4().hex[:4]}")
        own = _TensorBoard()
        own.logging_dir = own.logging_dir or str(self.folder / "runs" / name)
        own.tb_writer = self.enter_context(own._SummaryWriter(own.logging_dir, purge_step=forgotten))
        own.tb_writer.add_text("flags", json.dumps(self.flags, indent=2), self.step)
        return own

    def wandb(self, callback: Any) -> Any:
        wandb, env = callback._wandb, os.environ
        # A run that the user has opened is theirs to finish.
        if wandb.run is None:
            # wandb would send the command line, and the held-out text that is printed.
            self.callback(setattr, sys, "argv", sys.argv)
            sys.argv = ["<secret>" if any(each in word for each in self.secrets) else word for word in sys.argv]
            run = wandb.init(
                project=env.get("WANDB_PROJECT", "huggingface"),
                id=self.known_as.setdefault("wandb", env.get("WANDB_RUN_ID") or uuid4().hex[:8]),
                name=self.args.run_name or env.get("WANDB_NAME") or self.folder.name,
                resume=env.get("WANDB_RESUME", "allow"),
                settings={"console": env.get("WANDB_CONSOLE", "off")},
            )
            self.push(lambda error, *_: run.finish(int(error is not None)))
        wandb.config.update(self.flags, allow_val_change=True)
        return callback

    def trackio(self, _: Any) -> Any:
        own, name = _Trackio(), self.args.run_name
        if not name or name in own._trackio.SQLiteStorage.get_runs(self.args.project):
            name = f"{name or self.folder.name}-{uuid4().hex[:4]}"
        own.name, own.flags = self.known_as.setdefault("trackio", name), self.flags
        trainer = self.trainer
        self.callback(
            lambda: TrackioCallback.on_train_end(own, self.args, trainer.state, trainer.control, trainer.model)
        )
        return own


@contextmanager
def tracked(trainer: Any, record: RunRecord, folder: Path, step: int, values: Mapping[str, Any]) -> Iterator[None]:
    """
    For the trackers in `--report_to`, and a run in `folder` that is at `step`. Notes in `record` what each knows it by.
    The secrets among the flags' `values` are kept from them.
    """
    callbacks = trainer.callback_handler.callbacks
    kinds = {TensorBoardCallback: "tensorboard", WandbCallback: "wandb", TrackioCallback: "trackio"}
    with _Trackers(trainer, record, folder, step, values) as trackers:
        for index, callback in enumerate(callbacks if trainer.is_world_process_zero() else ()):
            if (name := kinds.pop(type(callback), "")) in trainer.args.report_to:
                callbacks[index] = getattr(trackers, name)(callback)
        yield
