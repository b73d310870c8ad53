"""Train on a generated set ten times CamVid's size, and fail unless memory stays flat.

The first third of the run fills the image cache. The last third must then stay level with the second.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

from scripts.generated_data import write_data

VAL_IMAGES = 101  # few enough for many validations, with their saves and reports, to fall into the run
FEWEST_VALIDATIONS = 3  # as many as the parts that are compared
ALLOWED_GROWTH = 0.02
ALLOWED_EXTRA_FILES = 2


class Sample(NamedTuple):
    minute: float
    mib: float
    files: int


def watch(trainer: psutil.Popen) -> list[Sample]:
    """A sample each second, over the trainer and its loaders, until it ends."""
    samples, started = [], time.monotonic()
    while trainer.poll() is None:
        with suppress(psutil.Error):
            family = [trainer, *trainer.children(recursive=True)]
            mib = sum(process.memory_info().rss for process in family) / 2**20
            files = sum(process.num_fds() for process in family)
            samples.append(Sample((time.monotonic() - started) / 60, mib, files))
        time.sleep(1)
    return samples


def periods(samples: Sequence[Sample], count: int) -> list[Sequence[Sample]]:
    return [
        samples[len(samples) * part // count : len(samples) * (part + 1) // count] for part in range(count)
    ]


def growth(samples: Sequence[Sample]) -> tuple[float, float]:
    """From the second third to the last: the relative rise of median memory, and that of open files."""
    _, before, after = periods(samples, 3)
    memory = median(sample.mib for sample in after) / median(sample.mib for sample in before) - 1
    return memory, median(sample.files for sample in after) - median(sample.files for sample in before)


def is_flat(samples: Sequence[Sample]) -> bool:
    memory, files = growth(samples)
    return memory <= ALLOWED_GROWTH and files <= ALLOWED_EXTRA_FILES


def print_table(samples: Sequence[Sample]) -> None:
    print("| Minutes | Median MiB | Peak MiB | Open files |\n|---|---|---|---|")
    for period in filter(None, periods(samples, 10)):
        minutes, mib, files = zip(*period, strict=True)
        cells = (f"{figure:.0f}" for figure in (median(mib), max(mib), median(files)))
        print(f"| {minutes[0]:.0f}–{minutes[-1]:.0f} | {' | '.join(cells)} |")


def main() -> int:
    parser = argparse.ArgumentParser("scripts/soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--images", type=int, default=3670, help="training images of 480×360")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="passed to `segcli train`")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="segcli-soak-") as scratch:
        data, run = Path(scratch, "data"), Path(scratch, "run")
        write_data(data, options.images, VAL_IMAGES)
        command = [sys.executable, "-P", "-m", "segcli", "train", f"--data={data}", f"--out={run}"]
        settings = ["model.pretrained=false", "train.val_every=200", f"train.time={options.minutes}m"]
        with psutil.Popen([*command, *settings, *options.settings], stdout=subprocess.DEVNULL) as trainer:
            samples = watch(trainer)
        if trainer.returncode:
            print(f"FAILED: the training ended with status {trainer.returncode}.")
            return 1
        history = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    print_table(samples)
    memory, files = growth(samples)
    print(f"\n{history[-1]['step']} steps, {history[-1]['epoch']:.1f} epochs, {len(history)} validations.")
    if len(history) < FEWEST_VALIDATIONS:
        print("FAILED: the run was too short to judge. Give more --minutes.")
        return 1
    print(f"Last third against the second: memory {memory:+.2%}, open files {files:+.0f}.")
    print(
        "Flat."
        if is_flat(samples)
        else f"FAILED: {ALLOWED_GROWTH:.0%} and {ALLOWED_EXTRA_FILES} are allowed."
    )
    return 0 if is_flat(samples) else 1


if __name__ == "__main__":
    sys.exit(main())
