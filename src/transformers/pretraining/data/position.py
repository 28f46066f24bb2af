"""Saves the place of a `StepLoader` in rows, and brings it back on any number of processes."""

from collections.abc import Iterable
from typing import Any

from ...trainer_callback import TrainerControl, TrainerState
from ...trainer_resume.data.position import Position
from ...trainer_resume.data.position_recorder import PositionRecorder
from ...trainer_resume.data.serialization import Unsaveable, encode
from ..console import say, warn
from .loader import StepLoader


class OrderPosition(PositionRecorder):
    """
    What [`Trainer`] asks of its `_data_position`. The first process's file has the place of all.

    Attributes:
        is_shifted (`bool`): Whether the steps have changed their size, so that their count no longer tells the epoch.
    """

    def __init__(self, loader: StepLoader) -> None:
        super().__init__(loader, loader.args, loader.batch_size)
        self.loader, self.processes = loader, loader.processes
        order = loader.order
        self.position.settings["length"] = None if order.is_stream else len(order.rows)
        self.is_shifted = self.resumes_between_epochs = False
        self._saved: Position | None = None
        self._state: dict[str, Any] = {}

    def restore(self, checkpoint: str, step: int) -> None:
        """Moves the loader to where `checkpoint` was saved, at `step`."""
        loader, order = self.loader, self.loader.order
        saved, problem = self.processes.share(self._load(checkpoint, step) if self.processes.rank == 0 else None)
        if saved is None or self.args.ignore_data_skip:
            loader.epoch, steps = (0, step) if order.is_stream else divmod(step, int(order.steps_left(0)))
            loader.place = steps * order.step_rows
            if self.args.ignore_data_skip:
                order.salt, loader.place, steps = step, loader.place if order.is_stream else 0, 0
            else:
                warn(f"The position in the data is taken from the step count, because {problem}.")
                loader.must_replay = order.is_stream
            self._saved = Position(loader.epoch, steps * self.args.gradient_accumulation_steps)
            return

        state, self._saved = saved.loader, saved
        loader.place, order.salt = state["rows"], state["salt"]
        now = self.position.settings
        changes = saved.changed_settings({"data_seed": now["data_seed"], "length": now["length"]})
        self.is_shifted = state["is_shifted"] or state["step_rows"] != order.step_rows or bool(changes)
        steps = saved.batches // saved.settings["accumulation"]
        if order.is_stream:
            saved.status = saved.status if "sources" in state else "running"
            if fresh := order.rows.restore(state.get("sources", {})):
                warn(
                    f"The checkpoint has no place in {', '.join(fresh)} with these files and flags, so that starts afresh."
                )
        else:
            loader.epoch, steps = saved.epoch, loader.place // order.step_rows
            if saved.status != "running":
                loader.place = max(loader.place, len(order.rows))
            elif changes:
                changed = "; ".join(changes.values())
                warn(f"Since the checkpoint was saved, {changed}. Rows of this epoch may be repeated or missed.")
            elif state["step_rows"] != order.step_rows:
                say(
                    f"A step had {state['step_rows']:,} rows and now has {order.step_rows:,}. It starts at the next unseen row."
                )
            if loader.end_of_dataloader:
                saved.status, steps = "closed" if saved.status == "closed" else "drained", max(steps, 1)
        saved.batches = steps * self.args.gradient_accumulation_steps

    @staticmethod
    def _load(checkpoint: str, step: int) -> tuple[Position | None, str | None]:
        try:
            saved = Position.load(checkpoint, 0, step)
        except Unsaveable as problem:
            return None, str(problem)
        return (saved, None) if "rows" in saved.loader else (None, "it was saved under --data_order trainer")

    def resume(self, checkpoint: str, state: TrainerState, epoch: int, batches: int) -> tuple[int, int]:
        if state.global_step >= state.max_steps:
            say(f"{checkpoint} has done all {state.max_steps:,} steps, so there is nothing to train.")
            return state.num_train_epochs, 0
        saved = self._saved or Position()
        self.resumes_between_epochs = saved.status != "running"
        return (saved.epoch + 1, 0) if saved.status == "closed" else (saved.epoch, saved.batches)

    def begin_epoch(self, epoch: int) -> StepLoader:
        super().begin_epoch(epoch)
        if self._saved is not None and self._saved.epoch == epoch:
            self.skipped(self._saved.batches)
            self.position.status = self._saved.status
        elif not self.loader.order.is_stream:
            self.loader.epoch, self.loader.place = epoch, 0
        return self.loader

    def seek(self, dataloader: Any) -> Any:
        return dataloader

    def end_step(self) -> None:
        self.loader.commit()
        super().end_step()

    def save(self, folder: str, step: int, control: TrainerControl, evaluated: Iterable[str]) -> None:
        loader, order, processes = self.loader, self.loader.order, self.processes
        self._state = {"rows": loader.place, "step_rows": order.step_rows, "salt": order.salt}
        self._state["is_shifted"] = self.is_shifted
        if order.is_stream:
            lanes = order.lanes_of(processes.rank, processes.size)
            shares = processes.gather({key: each for key, each in order.rows.cursors.items() if key[1] in lanes})
            cursors = {key: each for share in shares for key, each in share.items()}
            self._state["sources"] = encode(order.rows.state(cursors)) if processes.rank == 0 else None
        super().save(folder, step, control, evaluated)

    def _loader_state(self) -> dict[str, Any]:
        return self._state

    def adopt_eval_loader(self, key: str | None, dataloader: Any) -> None:
        """The loaders for evaluation have no workers."""

    def close(self) -> None:
        self.loader.close()
