"""Does what was still to follow the checkpoint's step, and keeps a run that had ended there from going on."""

from typing import Any

from ...trainer_callback import EarlyStoppingCallback


def _has_run_out_of_patience(trainer: Any) -> bool:
    """Any other callback may have stopped the run in order to resume it, as one that watches the clock does."""
    stoppers = [each for each in trainer.callback_handler.callbacks if isinstance(each, EarlyStoppingCallback)]
    is_out = any(each.early_stopping_patience_counter >= each.early_stopping_patience for each in stoppers)
    return is_out and trainer.state.best_metric is not None


def finish_last_step(
    trainer: Any, checkpoint: str, model: Any, trial: Any, ignore_keys: list[str] | None, start_time: float
) -> bool:
    """
    A checkpoint is saved before the end of its epoch has been logged and evaluated, and one that a signal brings may
    come before its step's own log and evaluation. Returns whether the run is over.
    """
    args, state, changes = trainer.args, trainer.state, trainer._resume_changes
    saved = state.stateful_callbacks.get("TrainerControl", {}).get("args", {})
    at_step = (entry for entry in state.log_history if entry.get("step") == state.global_step)
    is_evaluated = any(name.startswith("eval_") for entry in at_step for name in entry)
    is_epoch_open = bool(changes.before) and changes.before.get("epoch_ended_at") != state.global_step
    changes.now["epoch_ended_at"] = None if is_epoch_open else state.global_step

    def log_save_evaluate() -> None:
        (grad_norm, rate), epoch = trainer._running_losses.last_update, int(state.epoch or 0)
        trainer._maybe_log_save_evaluate(
            trainer._tr_loss, grad_norm, model, trial, epoch, ignore_keys, start_time, learning_rate=rate
        )

    control = trainer.control
    control.should_log = bool(saved.get("should_log"))
    control.should_evaluate = bool(saved.get("should_evaluate")) and not is_evaluated and args.eval_strategy != "no"
    control.should_save = False
    is_due = control.should_log or control.should_evaluate
    if is_due:
        trainer._load_rng_state(checkpoint)
        log_save_evaluate()

    was_stopping = bool(saved.get("should_training_stop") or is_due)
    if was_stopping and state.global_step < state.max_steps and _has_run_out_of_patience(trainer):
        changes.say(
            f"This run stopped early at step {state.global_step:,}, so there is nothing to train. To go on, raise "
            "`early_stopping_patience`, or set `restore_callback_states_from_checkpoint=False`."
        )
    elif state.global_step < state.max_steps:
        return False
    trainer.control.should_training_stop = True
    if is_epoch_open and was_stopping:
        if not is_due:
            trainer._load_rng_state(checkpoint)
        changes.now["epoch_ended_at"] = state.global_step
        trainer.control = trainer.callback_handler.on_epoch_end(args, state, trainer.control)
        log_save_evaluate()
    return True
