"""Time and peak memory of measuring a large mask's objects and writing their table, beside scikit-image.

scripts/benchmark objects --megapixels 48 --objects 100000
"""

import argparse
import math
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from skimage.measure import label, regionprops_table

from scripts.benchmarks.tiling import peak_gigabytes
from segcli.data import DataSpec
from segcli.data.io.pixel_size import PixelSize
from segcli.objects import Finder, ObjectMaps, find_objects, flows, measuring
from segcli.prediction.tables import write_csv

SPEC = DataSpec(("background", "pore"), ((0, 0, 0), (255, 0, 0)), 1, (0.0,), (1.0,))
PROPERTIES = (
    "area",
    "centroid",
    "bbox",
    "axis_major_length",
    "axis_minor_length",
    "perimeter_crofton",
    "intensity_mean",
)


def discs(megapixels: float, objects: int) -> np.ndarray:
    """One disc of a random size in each cell of a grid."""
    cell, across = math.isqrt(int(megapixels * 1e6 / objects)), math.ceil(math.sqrt(objects))
    radii = np.random.default_rng(0).uniform(1, cell / 2 - 1, across**2) * (np.arange(across**2) < objects)
    distance = np.hypot(*np.indices((cell, cell)) - cell // 2)
    grid = distance[None, :, None, :] < radii.reshape(across, 1, across, 1)
    margin = max(0, math.ceil(math.sqrt(megapixels * 1e6)) - across * cell)
    return np.pad(grid.reshape(across * cell, -1), (0, margin)).view(np.uint8)


def maps_of(mask: np.ndarray, megapixels: float, objects: int) -> ObjectMaps:
    """What a model of objects would say of the `discs`: each pixel points to the middle of its cell."""
    cell, values = math.isqrt(int(megapixels * 1e6 / objects)), np.empty((4, *mask.shape), np.float16)
    offsets = cell // 2 - np.arange(len(mask)) % cell
    values[flows.DOWN], values[flows.RIGHT] = offsets[:, None], offsets
    values[flows.CONTACT], values[flows.CENTRE] = -5, 5
    return ObjectMaps(values, flows.Thresholds())


def measure(contender: str, megapixels: float, objects: int) -> tuple[int, float, float]:
    mask = discs(megapixels, objects)
    maps = maps_of(mask, megapixels, objects) if "maps" in contender else None
    confidence, started = np.full(mask.shape, 200, np.uint8), time.perf_counter()
    if contender == "scikit-image":
        header, columns = zip(*regionprops_table(label(mask), confidence, PROPERTIES).items(), strict=True)
        rows = np.stack(columns, 1).tolist()
    else:
        numbered = find_objects(mask, SPEC, Finder(PixelSize(), 0, "split" in contender), maps)
        found = measuring.measure(numbered, SPEC, PixelSize(), confidence)
        header, rows = measuring.FIELDS, [record.values() for record in found.records()]
    with tempfile.TemporaryDirectory() as folder:
        write_csv(Path(folder, "objects.csv"), header, rows)
    return len(rows), time.perf_counter() - started, peak_gigabytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--megapixels", type=float, default=48)
    parser.add_argument("--objects", type=int, default=100_000)
    arguments = parser.parse_args()
    print("| | Objects | Seconds | Peak GB |\n|---|--:|--:|--:|")
    for contender in ("segcli", "segcli, decoding a model's maps", "segcli --split-touching", "scikit-image"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            count, seconds, peak = process.submit(
                measure, contender, arguments.megapixels, arguments.objects
            ).result()
        print(f"| {contender} | {count:,} | {seconds:.1f} | {peak:.2f} |", flush=True)


if __name__ == "__main__":
    main()
