"""The signals with which a scheduler announces the end of a job."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any


_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class Preempted(SystemExit):
    """A signal has stopped the run, and all that it had done is saved. The status is that of death by SIGTERM."""

    def __init__(self) -> None:
        super().__init__(143)


class Signals(ExitStack):
    """As a context, notes a signal in `has_come` and lets the process go on. Python allows that in the main thread only."""

    has_come = False

    def __enter__(self) -> "Signals":
        for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
            self.callback(signal.signal, number, signal.signal(number, self._note) or signal.SIG_DFL)
        return self

    def _note(self, *_: Any) -> None:
        self.has_come = True


def outlive_signals(worker: int = 0, then: Callable[[int], None] | None = None) -> None:
    """
    For a data loader's worker. Schedulers signal all processes of a job, and a dead worker would end its parent before
    the save. The parent itself can still stop it.
    """

    def await_parent(parent: int) -> None:
        while signal.sigwaitinfo(_SIGNALS).si_pid != parent:
            pass
        os._exit(0)

    if hasattr(signal, "sigwaitinfo") and (parent := multiprocessing.parent_process()):
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        threading.Thread(target=await_parent, args=(parent.pid,), daemon=True).start()
    if then is not None:
        then(worker)
