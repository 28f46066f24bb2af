"""Carries the sums behind the logged losses and `train_loss` over a resume."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from ...training_args import ParallelMode
from ...utils import logging


logger = logging.get_logger(__name__)

FORMAT_VERSION = 1
LOSS_STATE_NAME = "loss_state"


@dataclass
class _Sums:
    """
    One process's sums at the end of a step.

    Attributes:
        step (`int`): That step.
        logged_step (`int`): The step of the last log.
        logged (`float`): The losses up to that log, averaged over the processes.
        unlogged (`float`): This process's losses since then.
        uncounted_steps (`int`): The steps that are in neither sum, because a checkpoint did not have them.
        tokens (`int`): The state's `num_input_tokens_seen`.
        flos (`float`): The state's `total_flos`.
        own_flos (`float`): This process's operations that are not in `flos` yet.
        grad_norm (`float`, *optional*): The step's, for a log at the end of its epoch.
        learning_rate (`float`, *optional*): Likewise.
    """

    step: int
    logged_step: int
    logged: float
    unlogged: Any
    uncounted_steps: int
    tokens: int
    flos: float
    own_flos: float = 0.0
    grad_norm: Any = None
    learning_rate: float | None = None


def _read(checkpoint: str, step: int) -> dict[int, _Sums]:
    """The sums of each process whose file is there."""
    found = {}
    for path in Path(checkpoint).glob(f"{LOSS_STATE_NAME}_*.json"):
        try:
            content = json.loads(path.read_bytes())
            if (content["version"], content["sums"]["step"]) != (FORMAT_VERSION, step):
                raise ValueError(f"it has format {content['version']} and is of step {content['sums']['step']}")
            found[content["rank"]] = _Sums(**content["sums"])
        except (KeyError, TypeError, ValueError) as error:
            logger.warning(f"{path} cannot be used ({error}), so the losses may differ from an unbroken run's.")
    return found


class RunningLosses:
    """
    Saves and restores the sums that a [`Trainer`] keeps in its own attributes.

    Attributes:
        last_update (`tuple`): The gradient norm and the learning rate of the last step.
    """

    def __init__(self) -> None:
        self._uncounted_steps = 0
        self.last_update: tuple[Any, float | None] = (None, None)
        self._before_step: _Sums | None = None
        self._has_begun = False

    def begin(self, trainer: Any, checkpoint: str | None) -> None:
        """Comes after the Trainer has taken its sums from the log. Those stay if the checkpoint has no others."""
        self._uncounted_steps = 0
        self.last_update, self._before_step, self._has_begun = (None, None), None, True
        if checkpoint is None:
            return
        args, state = trainer.args, trainer.state
        found = _read(checkpoint, state.global_step)
        if args.parallel_mode == ParallelMode.DISTRIBUTED:
            # A node may see only its own files, and all must agree on when the next log is due.
            shares: list[Any] = [None] * torch.distributed.get_world_size()
            torch.distributed.all_gather_object(shares, found)
            found = {rank: sums for share in shares for rank, sums in share.items()}
        if found.keys() == set(range(args.world_size)):
            sums = found[args.process_index]
        elif found:
            unlogged = fmean(each.unlogged for each in found.values())
            own_flos = sum(each.own_flos for each in found.values()) / args.world_size
            sums = replace(found[min(found)], unlogged=unlogged, own_flos=own_flos)
        else:
            uncounted_steps = state.global_step - trainer._earlier_loss_steps
            sums = replace(self._sums(trainer), uncounted_steps=uncounted_steps, own_flos=0.0)

        trainer._tr_loss += sums.unlogged
        trainer._total_loss_scalar, trainer._globalstep_last_logged = sums.logged, sums.logged_step
        trainer._initial_num_input_tokens_seen = state.num_input_tokens_seen = sums.tokens
        state.total_flos, trainer.current_flos = sums.flos, sums.own_flos
        trainer._earlier_loss_steps, self._uncounted_steps = sums.step - sums.uncounted_steps, sums.uncounted_steps
        self.last_update = (sums.grad_norm, sums.learning_rate)

    def _sums(self, trainer: Any) -> _Sums:
        return _Sums(
            trainer.state.global_step,
            trainer._globalstep_last_logged,
            trainer._total_loss_scalar,
            trainer._tr_loss.clone(),
            self._uncounted_steps,
            trainer.state.num_input_tokens_seen,
            trainer.state.total_flos,
            trainer.current_flos,
            *self.last_update,
        )

    def begin_step(self, trainer: Any) -> None:
        """A signal can bring a save in the middle of a step. A resume repeats that step, so it must not count."""
        self._before_step = self._sums(trainer)

    def save(self, trainer: Any, folder: str) -> None:
        if not self._has_begun:
            return  # A subclass runs its own loop.
        sums, before = self._sums(trainer), self._before_step
        if before is not None and (before.step, before.logged_step) == (sums.step, sums.logged_step):
            sums = before
        sums = replace(sums, unlogged=sums.unlogged.item(), grad_norm=_number(sums.grad_norm))
        rank = trainer.args.process_index
        content = {"version": FORMAT_VERSION, "rank": rank, "sums": asdict(sums)}
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, f"{LOSS_STATE_NAME}_{rank}.json").write_text(json.dumps(content, default=float), encoding="utf-8")


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor) else value
