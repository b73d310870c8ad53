"""Times the data scan against merely decoding the same files, and shows how it grows with the set."""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from PIL import Image

from segcli.config.data import DataConfig
from segcli.data import IMAGE_SUFFIXES, open_dataset, shapes


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def decode(path: Path) -> None:
    with Image.open(path) as image:
        image.load()


def time_scans(root: Path) -> tuple[float, float]:
    """With an empty cache, and then with a full one."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["SEGCLI_CACHE_DIR"] = cache
        config = DataConfig(root=str(root))
        return seconds(lambda: open_dataset(config)), seconds(lambda: open_dataset(config))


def compare(root: Path, repeats: int) -> None:
    files = [path for path in sorted(root.rglob("*")) if path.suffix.lower() in IMAGE_SUFFIXES]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        rounds = [
            (
                seconds(lambda: [*map(decode, files)]),
                seconds(lambda: [*pool.map(decode, files)]),
                *time_scans(root),
            )
            for _ in range(repeats)
        ]
    serial, parallel, first, again = map(statistics.median, zip(*rounds, strict=True))
    print(f"{len(files):,} files, {os.cpu_count()} cores, median of {repeats}")
    print(f"decode, one thread  {serial:7.3f} s")
    print(f"decode, every core  {parallel:7.3f} s")
    print(f"first scan          {first:7.3f} s  {first / serial:.2f}× and {first / parallel:.2f}× of those")
    print(f"cached scan         {again:7.3f} s  {again / first:.3f}× of the first")


def grow(counts: list[int], cache_mb: int) -> None:
    import torch  # noqa: F401 - so that its own memory is not counted below.

    print(f"images  first scan, ms/image  cached, ms/image  memory added by an epoch (cache {cache_mb} MiB)")
    with tempfile.TemporaryDirectory() as scratch:
        originals = shapes.write_folder(Path(scratch, "originals"), 100)
        for count in counts:
            root = Path(scratch, str(count))
            for kind in ("images", "masks"):
                (root / kind).mkdir(parents=True)
                for index in range(count):
                    (root / kind / f"{index}.png").hardlink_to(originals / kind / f"{index % 100:04d}.png")
            first, again = time_scans(root)
            os.environ["SEGCLI_CACHE_DIR"] = scratch
            split = open_dataset(DataConfig(root=str(root), cache_mb=cache_mb)).everything
            before = psutil.Process().memory_info().rss
            for index in range(count):
                split.load_scaled(index)
            added = (psutil.Process().memory_info().rss - before) / 2**20
            print(f"{count:6}  {1e3 * first / count:20.3f}  {1e3 * again / count:16.3f}  {added:6.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder of images and mask files; else generated sets")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--counts", type=int, nargs="+", default=[700, 7000])
    parser.add_argument("--cache-mb", type=int, default=16)
    arguments = parser.parse_args()
    if arguments.data:
        compare(arguments.data, arguments.repeats)
    else:
        grow(arguments.counts, arguments.cache_mb)


if __name__ == "__main__":
    main()
