"""Turns Ctrl-C, SIGTERM and a lost terminal into a request, so that training can stop and save."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic
from typing import Any

# Wrappers pass on a Ctrl-C that the process has already had from the terminal.
ECHO_SECONDS = 1.0


class Interrupted(KeyboardInterrupt):
    """A stop that does not wait for a save."""

    def __init__(self, number: int, message: str) -> None:
        super().__init__(message)
        self.signal = number


@dataclass
class StopRequest:
    patient: bool = False  # until there is something to save, a signal ends the work at once
    launcher: int | None = None  # the parent process whose death counts as SIGTERM
    signal: int = 0
    acknowledge: Callable[[], None] | None = None  # called from the handler, at the first patient signal
    _first_ctrl_c: float | None = None

    def pending(self) -> int:
        """The signal that asks to stop, or 0."""
        orphaned = self.launcher is not None and os.getppid() != self.launcher
        return self.signal or (signal.SIGTERM if orphaned else 0)

    def handle(self, number: int, _: Any) -> None:
        if number == signal.SIGINT:
            if self._first_ctrl_c is None:
                self._first_ctrl_c = monotonic()
            elif monotonic() - self._first_ctrl_c > ECHO_SECONDS:
                raise Interrupted(
                    number, "Stopped without saving. --resume goes on from the last checkpoint."
                )
        if not self.signal:
            self.signal = number
            if not self.patient:
                raise Interrupted(number, "Stopped before the first step. Nothing is lost.")
            if self.acknowledge is not None:
                self.acknowledge()


def exit_status(number: int) -> int:
    return 130 if number == signal.SIGINT else 1


@contextmanager
def stop_requests(*, patient: bool = False, watch_parent: bool = False) -> Iterator[StopRequest]:
    request = StopRequest(patient, os.getppid() if watch_parent else None)
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as nohup leaves it
        numbers.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    previous = {number: signal.signal(number, request.handle) for number in numbers}
    try:
        yield request
    finally:
        # A launcher passes signals on late, and that must not kill a process that is about to end anyway.
        if not (watch_parent and request.patient):
            for number, handler in previous.items():
                signal.signal(number, handler)
