"""Times a whole training run on a quiet machine, and beside another program that takes a core."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from scripts.benchmarks.steps import print_table
from scripts.generated_data import write_data
from segcli.machine import SPIN_COUNT, SPIN_VARIABLE

RUNS = {
    "mini": ["model=mini", "train.max_steps=200"],
    # Random weights cost what published ones do, and need no download.
    "dinov2": [
        "model=dinov2",
        "model.pretrained=false",
        "train.freeze=[embedding,stage1,stage2,stage3,stage4]",
        "train.max_steps=100",
    ],
}
# segcli leaves a count of the user's own alone, and this one is as good as its own.
FIXED_WAITING = {SPIN_VARIABLE: str(int(SPIN_COUNT) + 1)}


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
    parser.add_argument("--model", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--turns", type=int, default=1, help="how often each run is timed (default: 1)")
    options = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        write_data(data := Path(scratch), train_images=12, val_images=2)

        def seconds(model: str, taken: int, variables: dict[str, str]) -> float:
            with cores_taken(taken):
                return time_run(data, [*RUNS[model], "device=cpu"], variables)

        for model in options.model:
            cases: list[tuple[int, dict[str, str]]] = [(0, FIXED_WAITING), (0, {}), (1, {})]
            turns = [[seconds(model, *case) for case in cases] for _ in range(options.turns)]
            fixed, quiet, busy = map(statistics.median, zip(*turns, strict=True))
            rows.append(
                [f"`{model}`", *(f"{one:.1f}" for one in (fixed, quiet, busy)), f"{busy / quiet:.2f}×"]
            )
    print_table("A whole run (s)", ["", "quiet, load not watched", "quiet", "one core taken", "ratio"], rows)


if __name__ == "__main__":
    main()
