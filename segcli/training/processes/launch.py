"""`--devices N`: one training process per device on this machine, without torchrun. Imports no torch."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from segcli import console, machine
from segcli.training.processes.stopping import StopRequest, exit_status, stop_requests

STORE_VARIABLE = "SEGCLI_RENDEZVOUS_FILE"
GRACE_SECONDS = 20.0  # for the others to notice that one process has failed


def process_count() -> int:
    """How many processes share this job, on all machines."""
    return int(os.environ.get("WORLD_SIZE") or 1)


def by_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def by_launcher() -> bool:
    return by_torchrun() or STORE_VARIABLE in os.environ


def launch(arguments: Sequence[str], count: int) -> int:
    """Run `segcli ARGUMENTS` `count` times as one job, and return its exit status."""
    loopback = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)
    command = [sys.executable, "-P", "-m", "segcli", *arguments]
    processes: list[subprocess.Popen[bytes]] = []
    # The processes meet through a private file, so that no port is open to other machines.
    with tempfile.TemporaryDirectory(prefix="segcli-") as folder, stop_requests(patient=True) as stop:
        shared = {
            **({"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback} if loopback else {}),
            **os.environ,
            **machine.thread_setting(count),
            STORE_VARIABLE: str(Path(folder, "store")),
            "WORLD_SIZE": str(count),
            "LOCAL_WORLD_SIZE": str(count),
        }
        try:
            for rank in map(str, range(count)):
                processes.append(subprocess.Popen(command, env=shared | {"RANK": rank, "LOCAL_RANK": rank}))
            return _wait(processes, stop)
        finally:
            for process in processes:
                process.kill()
                process.wait()


def _wait(processes: Sequence[subprocess.Popen[bytes]], stop: StopRequest) -> int:
    """The status of the process that failed first, or 0."""
    status, deadline, passed_on = 0, float("inf"), False
    while time.monotonic() < deadline:
        codes = [process.poll() for process in processes]
        if stop.signal and not passed_on:
            passed_on = True
            for process in processes:
                # Not SIGINT: after the terminal's own, that would count as a second Ctrl-C.
                process.terminate()
        if not status and any(codes):
            status, deadline = next(filter(None, codes)), time.monotonic() + GRACE_SECONDS
            if status < 0 and not stop.signal:
                cause = ", most often for lack of memory" if signal.Signals(-status).name == "SIGKILL" else ""
                console.error(
                    f"Process {codes.index(status)} was ended by {signal.Signals(-status).name}{cause}. "
                    "Continue with --resume."
                )
        if None not in codes:
            break
        time.sleep(0.1)
    if status and stop.signal:
        return exit_status(stop.signal)
    return 1 if status < 0 else status
