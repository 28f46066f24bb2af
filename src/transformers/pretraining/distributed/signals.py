"""The end of a job: the signals with which a scheduler or a person announces it, and the workers that must not outlast it."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


_ENDINGS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]
_SIGNALS = [*_ENDINGS, signal.SIGINT]


class Preempted(SystemExit):
    """A signal has stopped the run, and all that it had done is saved. The status is that of death by SIGTERM."""

    def __init__(self) -> None:
        super().__init__(143)


class Signals(ExitStack):
    """
    As a context, notes a signal in `has_come` and lets the process go on. Python allows that in the main thread only.

    While the run `has_work_to_lose`, the first Ctrl-C is such a signal too, and then it `was_interrupted`.
    """

    has_come = has_work_to_lose = was_interrupted = False

    def __enter__(self) -> "Signals":
        handlers = dict.fromkeys(_ENDINGS, self._note)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            handlers[signal.SIGINT] = self._interrupt
        for number, handler in handlers.items() if threading.current_thread() is threading.main_thread() else ():
            self.callback(signal.signal, number, signal.signal(number, handler) or signal.SIG_DFL)
        return self

    def _interrupt(self, *_: Any) -> None:
        if self.was_interrupted or not self.has_work_to_lose:
            raise KeyboardInterrupt
        self.has_come = self.was_interrupted = True
        # `print` may be what was interrupted.
        os.write(2, b"\nSaving after this step. Press Ctrl-C again to leave at once.\n")

    def _note(self, *_: Any) -> None:
        self.has_come = True


def _end_with(parent: int, is_alive: Callable[[], bool] = lambda: True) -> None:
    """Ends this process once its `parent` is gone. A worker that waits to hand over a batch would never notice."""

    def watch() -> None:
        while os.getppid() == parent and is_alive():
            time.sleep(1)
        os._exit(1)

    if not hasattr(signal, "pthread_sigmask"):
        return threading.Thread(target=watch, daemon=True).start()
    # The thread must take no signal that the process may go on to block.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    threading.Thread(target=watch, daemon=True).start()
    signal.pthread_sigmask(signal.SIG_SETMASK, before)


# The processes in which a run is going on.
_running: list[int] = []


def _after_fork() -> None:
    if _running:
        _end_with(_running[-1])
        _running.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@contextmanager
def children_ending_with_parent() -> Iterator[None]:
    """Processes that are forked meanwhile, such as those that tokenize, end with this one, even if it is killed."""
    _running.append(os.getpid())
    try:
        yield
    finally:
        del _running[-1:]


def outlive_signals(worker: int = 0, then: Callable[[int], None] | None = None) -> None:
    """
    For a data loader's worker. Schedulers and Ctrl-C signal all processes of a job, and a dead worker would end its
    parent before the save. The parent itself can still stop it.
    """

    def await_parent(parent: int) -> None:
        while signal.sigwaitinfo(_SIGNALS).si_pid != parent:
            pass
        os._exit(0)

    if parent := multiprocessing.parent_process():
        # It may not have been forked.
        _end_with(os.getppid(), parent.is_alive)
    if hasattr(signal, "sigwaitinfo") and parent:
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        threading.Thread(target=await_parent, args=(parent.pid,), daemon=True).start()
    if then is not None:
        then(worker)
