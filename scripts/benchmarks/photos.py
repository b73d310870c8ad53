"""The share of a first training run that goes to decoding 6000×4000 photos, without tiles and with them."""

import argparse
import math
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image

from segcli.config.data import DataConfig
from segcli.data import Split, TiledImage, dataset, open_dataset
from segcli.training import job
from segcli.training.planning.request import Request
from segcli.training.sampling import tiles

HEIGHT, WIDTH = 4000, 6000
# None of these calls another, so their times add up.
PARTS = {
    "Scan": (dataset, "scanned"),
    "Decoding": (tiles.TiledSplit, "_open"),  # with the writing and the opening of tile files
    "Reading tiles": (TiledImage, "__getitem__"),
}
# Validation would lower the share, and the time of loader processes would be missed.
SETTINGS = ("device=cpu", "data.val_share=0", "train.workers=0")
MEGABYTES_PER_PHOTO = 40  # The memory cache then holds a third of them.


def write_photos(root: Path, source: Split, count: int) -> None:
    """Each photo is a mosaic of the source's images, so it has their detail and their rare classes."""
    random, (height, width) = np.random.default_rng(0), np.min(source.sizes, axis=0)
    for folder in ("images", "masks"):
        (root / folder).mkdir(parents=True)
    (root / "classes.txt").write_text("\n".join(source.spec.classes))
    for number in range(count):
        photo = np.empty((HEIGHT + height, WIDTH + width, 3), np.uint8)
        labels = np.empty(photo.shape[:2], np.uint8)
        for top, left in product(range(0, HEIGHT, height), range(0, WIDTH, width)):
            index = int(random.integers(len(source)))
            image, mask = (part[..., :height, :width] for part in source.load(index))
            place = slice(top, top + height), slice(left, left + width)
            photo[place], labels[place] = image.permute(1, 2, 0).numpy(), mask.numpy()
        Image.fromarray(photo[:HEIGHT, :WIDTH]).save(root / f"images/{number}.jpg", quality=90)
        Image.fromarray(labels[:HEIGHT, :WIDTH]).save(root / f"masks/{number}.png", compress_level=1)


def measure(root: Path, scratch: Path, settings: list[str]) -> list[str]:
    """A whole run from an empty cache, as the cells of its row."""
    spent: dict[str, float] = defaultdict(float)

    def timed(part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            began = time.perf_counter()
            try:
                return function(*arguments)
            finally:
                spent[part] += time.perf_counter() - began

        return call

    with ExitStack() as patches:
        patches.enter_context(mock.patch.dict(os.environ, SEGCLI_CACHE_DIR=str(scratch / "cache")))
        for part, (owner, name) in PARTS.items():
            patches.enter_context(mock.patch.object(owner, name, timed(part, getattr(owner, name))))
        began = time.perf_counter()
        outcome = job.train(Request(overrides=(*SETTINGS, *settings), data_dir=root, out=scratch / "run"))
        whole = time.perf_counter() - began
    seconds = [f"{value:.1f} s" for value in (whole, *(spent[part] for part in PARTS))]
    return [str(outcome.progress.step), *seconds, f"{sum(spent.values()) / whole:.1%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a set of small 8-bit images (default: the built-in one)")
    parser.add_argument("--photos", type=Path, help="keeps the photos here, and uses those that it finds")
    parser.add_argument("--count", type=int, default=9)
    parser.add_argument("--seconds", type=int, nargs=2, default=(17, 68), metavar=("WITHOUT", "WITH"))
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    options = parser.parse_args()
    rows = [["", "Steps", "Whole run", *PARTS, "Share"], ["---", *["--:"] * (len(PARTS) + 3)]]
    with tempfile.TemporaryDirectory(prefix="segcli-photos-") as scratch:
        root = options.photos or Path(scratch, "photos")
        if not root.exists():
            write_photos(root, open_dataset(DataConfig(root=options.data)).splits["train"], options.count)
        memory = f"data.cache_mb={MEGABYTES_PER_PHOTO * len(list(root.glob('images/*')))}"
        cases = {"Without tiles": math.inf, "With tiles": tiles.MIN_PIXELS}
        for (name, least), seconds in zip(cases.items(), options.seconds, strict=True):
            with mock.patch.object(tiles, "MIN_PIXELS", least):
                cells = measure(
                    root, Path(scratch, name), [f"train.time={seconds}s", memory, *options.settings]
                )
            rows.append([name, *cells])
    print(*(f"| {' | '.join(row)} |" for row in rows), sep="\n")


if __name__ == "__main__":
    main()
