"""Runs the parts of the check on a real GPU, each in a process of its own.

A CUDA fault poisons its process, and a hang would stall it. This way the other parts still report.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time

import torch

PART_SECONDS = 540  # With start-up, any one part fits a call of ten minutes.
SKIPPED = 77  # a part's exit code
# Each is a function in parts.py.
PARTS = (
    "first_use",
    "parity",
    "large",
    "side_stream",
    "other_thread",
    "graph_capture",
    "compiled",
    "prediction",
    "training",
    "default_model",
    "touching_objects",
    "paper_basic",
    "same_steps",
    "benchmarks",
    "sanitizer",
)


def run(names: list[str]) -> int:
    if not torch.cuda.is_available():
        print(
            f"error: torch {torch.__version__} finds no CUDA GPU, so nothing was checked. "
            "scripts/gpu-check --emulate needs none.",
            file=sys.stderr,
        )
        return 1
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, CUDA {torch.version.cuda}")
    outcomes = {}
    for name in names:
        print(f"\n== {name}", flush=True)
        started = time.monotonic()
        command = [sys.executable, "-P", "-m", "scripts.gpu.parts", name]
        outcome = run_within(command, PART_SECONDS)
        outcomes[name] = outcome, time.monotonic() - started
    print()
    for name, (outcome, seconds) in outcomes.items():
        print(f"{name:18}{seconds:4.0f} s  {outcome}")
    return int(any(outcome.startswith("FAILED") for outcome, _ in outcomes.values()))


def run_within(command: list[str], seconds: float) -> str:
    """The outcome in words. The command's own children end with it."""
    process = subprocess.Popen(command, start_new_session=True)
    try:
        code = process.wait(seconds)
    except subprocess.TimeoutExpired:
        return "FAILED: it ran out of time"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    return {0: "passed", SKIPPED: "skipped"}.get(code, f"FAILED with exit code {code}")
