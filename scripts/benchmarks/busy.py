"""Times a whole training run on a quiet machine, and beside another program that takes a core."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path

from scripts.benchmarks.contenders import STOCK_WAITING
from scripts.benchmarks.steps import print_table
from scripts.generated_data import write_data

WAITING = {"OpenMP's default": STOCK_WAITING, "segcli": {}}


@contextmanager
def cores_taken(count: int) -> Iterator[None]:
    hogs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()


def time_run(data: Path, settings: list[str], variables: dict[str, str]) -> float:
    """From the command's start to its end, with an empty cache."""
    inherited = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    with tempfile.TemporaryDirectory() as scratch:
        environment = inherited | variables | {"SEGCLI_CACHE_DIR": f"{scratch}/cache"}
        command = [sys.executable, "-m", "segcli", "train", "--data", str(data), "--out", f"{scratch}/run"]
        began = time.perf_counter()
        done = subprocess.run([*command, *settings], env=environment, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stderr)
        return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark busy", description=__doc__)
    parser.add_argument("--model", default="resnet18")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--turns", type=int, default=2, help="how often each run is timed (default: 2)")
    options = parser.parse_args()
    settings = [f"model={options.model}", f"train.max_steps={options.steps}", "device=cpu"]
    seconds = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        write_data(Path(scratch), train_images=40, val_images=4)
        for _, taken, name in product(range(options.turns), (0, 1), WAITING):
            with cores_taken(taken):
                seconds[name, taken].append(time_run(Path(scratch), settings, WAITING[name]))
    rows = []
    for name in WAITING:
        quiet, busy = (statistics.median(seconds[name, taken]) for taken in (0, 1))
        rows.append([name, f"{quiet:.1f}", f"{busy:.1f}", f"{busy / quiet:.2f}×"])
    title = f"{options.steps} steps of `{options.model}` (s)"
    print_table(title, ["Threads wait as in", "quiet", "one core taken", "ratio"], rows)


if __name__ == "__main__":
    main()
