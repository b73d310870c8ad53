"""Turns Ctrl-C and SIGTERM into a request, so that training can stop between steps and save."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic
from typing import Any

# Launchers pass on a Ctrl-C that the process has already had from the terminal.
ECHO_SECONDS = 1.0


@dataclass
class StopRequest:
    signal: int = 0
    received: float = 0.0

    def handle(self, number: int, _: Any) -> None:
        if not self.signal:
            self.signal, self.received = number, monotonic()
        elif number == signal.SIGINT and monotonic() - self.received > ECHO_SECONDS:
            raise KeyboardInterrupt


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    request = StopRequest()
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, request.handle) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
