"""Real processes that start in milliseconds: each is forked from a server that has only done the imports."""

import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

PATIENCE_SECONDS = 300
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["segcli.cli", "segcli.training.job", "torch._dynamo", "hydra", "psutil"])


class Child:
    """Runs `function(*arguments)` in a session of its own, with stdout and stderr caught."""

    def __init__(self, function: Callable[..., object], *arguments: Any, env: Mapping[str, str] = {}) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="segcli-child-")
        self._output = Path(self._folder.name, "output")
        self._output.touch()
        environment = {**os.environ, **env}
        self._process = _CONTEXT.Process(target=_run, args=(function, arguments, environment, self._output))
        self._process.start()
        assert self._process.pid is not None
        self.pid = self._process.pid

    @property
    def output(self) -> str:
        return self._output.read_text(encoding="utf-8", errors="replace")

    def running(self) -> bool:
        return self._process.is_alive()

    def wait(self) -> int:
        """The exit status, or minus the signal that ended it."""
        wait_until(lambda: not self.running(), f"the process to end, after:\n{self.output}")
        assert self._process.exitcode is not None
        return self._process.exitcode

    def session(self) -> list[int]:
        """The live processes that it is or has started."""
        found = []
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                if os.getsid(pid) == self.pid and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                    found.append(pid)
        return found

    def kill(self) -> None:
        """SIGKILL for this process alone, so that its loaders have to notice by themselves."""
        self._process.kill()

    def signal_group(self, number: int) -> None:
        """As a terminal or a job scheduler does."""
        os.killpg(self.pid, number)

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: object) -> None:
        family = self.session()
        if self.running():
            with suppress(psutil.Error):
                family += [process.pid for process in psutil.Process(self.pid).children(recursive=True)]
        self.kill()
        for pid in family:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self._process.join()
        self._folder.cleanup()


def wait_until(condition: Callable[[], object], what: str, interval: float = 0.02) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {PATIENCE_SECONDS} s for {what}")
        time.sleep(interval)


def _run(function: Callable[..., object], arguments: Any, environment: dict[str, str], output: Path) -> None:
    os.setsid()
    # nohup and background jobs hand these down ignored, and the child would sit them out.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.clear()
    os.environ.update(environment)
    if threads := environment.get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(threads))  # the server read the variable when it imported torch
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(descriptor, stream.fileno())
    function(*arguments)
